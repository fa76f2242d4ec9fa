"""Image sets, all as normalised three-channel squares."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import Dataset, TensorDataset
from torchvision import datasets, transforms

from .. import digits as handwritten


@dataclass(frozen=True)
class Images:
    training: Dataset[tuple[Tensor, ...]]
    held_out: Dataset[tuple[Tensor, ...]]
    classes: int


def load(name: str, root: str, size: int) -> Images:
    """Load `digits`, or from `root`: `cifar10`, `imagenette` or a `folder` with train/ and val/."""
    if name == "digits":
        training, held_out = (
            TensorDataset(_enlarge(images, size), labels) for images, labels in handwritten.split()
        )
        return Images(training, held_out, classes=10)
    if name == "folder":
        return _folder(Path(root), size)
    if name == "cifar10":
        return _published("CIFAR10", root, size, {"train": True}, {"train": False})
    if name == "imagenette":
        return _published("Imagenette", root, size, {"split": "train"}, {"split": "val"})
    raise ValueError(f"unknown dataset {name!r}: use digits, cifar10, imagenette or folder")


def _enlarge(images: Tensor, size: int) -> Tensor:
    large = interpolate(images, size=size, mode="bilinear")
    return ((large - 0.3) / 0.3).expand(-1, 3, -1, -1)


def _published(name: str, root: str, size: int, *splits: dict[str, object]) -> Images:
    dataset = getattr(datasets, name)
    try:
        training, held_out = (dataset(root, transform=_prepare(size), **s) for s in splits)
    except RuntimeError as error:
        raise FileNotFoundError(
            f"{name} is not in {root}. Download it once with: python -c "
            f'"import torchvision; torchvision.datasets.{name}({root!r}, download=True)"'
        ) from error
    return Images(training, held_out, len(training.classes))


def _folder(root: Path, size: int) -> Images:
    if not ((root / "train").is_dir() and (root / "val").is_dir()):
        raise FileNotFoundError(
            f"{root} needs images in train/CLASS/ and val/CLASS/. "
            "Point scenario.task.root at such a folder."
        )
    training, held_out = (
        datasets.ImageFolder(root / part, _prepare(size)) for part in ("train", "val")
    )
    if training.classes != held_out.classes:
        raise ValueError(f"{root}: train/ and val/ must hold the same class folders")
    return Images(training, held_out, len(training.classes))


def _prepare(size: int) -> transforms.Compose:
    return transforms.Compose(
        [
            transforms.Resize(size),
            transforms.CenterCrop(size),
            transforms.PILToTensor(),
            transforms.ConvertImageDtype(torch.float32),
            transforms.Normalize(0.45, 0.25),
        ]
    )
