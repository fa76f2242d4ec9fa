"""Finding scenario files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from ...core.errors import UsageError, unknown

BUILT_IN = Path(str(files("harness.conf"))) / "scenario"
NAME = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class Catalog:
    """The built-in scenarios, and those in scenario/ of the config and working folders."""

    files: dict[str, list[Path]]
    import_roots: tuple[str, ...]

    @staticmethod
    def discover(*config_dirs: Path | None) -> "Catalog":
        roots = []
        for folder in filter(None, config_dirs):
            roots.append(folder.expanduser().resolve())
            if not (roots[-1] / "scenario").is_dir():
                raise UsageError(
                    f"there is no folder {folder / 'scenario'}. "
                    "--config-dir DIR reads scenarios from DIR/scenario/NAME.yaml."
                )
        return Catalog.of([*roots, Path.cwd()])

    @staticmethod
    def of(roots: Sequence[str | Path]) -> "Catalog":
        found: dict[str, list[Path]] = {}
        for folder in dict.fromkeys([BUILT_IN, *(Path(root, "scenario") for root in roots)]):
            for file in sorted(folder.iterdir()) if folder.is_dir() else []:
                if file.suffix.lower() in (".yaml", ".yml") and not file.name.startswith("."):
                    found.setdefault(file.stem, []).append(file)
        return Catalog(found, tuple(dict.fromkeys(map(str, roots))))

    def file_of(self, name: str) -> Path:
        if name not in self.files:
            hint = "" if len(self.import_roots) > 1 else " For your own, see --config-dir."
            raise UsageError(unknown("scenario", name, self.files) + hint)
        first, *others = self.files[name]
        if others:
            rival = "a built-in scenario" if first.parent == BUILT_IN else first
            raise UsageError(f"{others[0]} has the same name as {rival}. Rename it.")
        if not NAME.fullmatch(name):
            raise UsageError(f"{first}: name it with letters, digits, '_', '-' and '.' only.")
        return first
