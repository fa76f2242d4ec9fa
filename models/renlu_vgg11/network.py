"""VGG11 from torchvision's layers, with another activation."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchvision.models import vgg

Activation = Callable[[Tensor], Tensor]

_POOLINGS = 5


class Renlu(nn.Module):
    """An activation function as a layer."""

    def __init__(self, function: Activation) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def vgg11(
    activation: Activation, width: float, head: int, image_size: int, classes: int
) -> nn.Sequential:
    """VGG11 with `width` times the channels and no dropout.

    It also lacks torchvision's adaptive pooling, which has no deterministic backward on CUDA.
    """
    plan = [size if size == "M" else max(1, round(size * width)) for size in vgg.cfgs["A"]]
    features = [
        Renlu(activation) if isinstance(layer, nn.ReLU) else layer
        for layer in vgg.make_layers(plan)
    ]
    classifier = [
        nn.Flatten(),
        nn.Linear(plan[-2] * (image_size >> _POOLINGS) ** 2, head),
        Renlu(activation),
        nn.Linear(head, head),
        Renlu(activation),
        nn.Linear(head, classes),
    ]
    return nn.Sequential(
        OrderedDict(features=nn.Sequential(*features), classifier=nn.Sequential(*classifier))
    )


@torch.no_grad()
def rescale(network: nn.Sequential, images: Tensor, through: Activation, deviation: float) -> None:
    """Scale each layer in turn, so that its output on `images` has the given deviation."""
    x = images
    for layer in (layer for part in network.children() for layer in part.children()):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            assert layer.bias is not None
            layer.bias.zero_()
            layer.weight.mul_(deviation / layer(x).std())
        x = through(x) if isinstance(layer, Renlu) else layer(x)
