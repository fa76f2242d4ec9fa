"""Whose code a file holds."""

from pathlib import Path

ENGINE = Path(__file__).parent


def is_engine(file: str) -> bool:
    return Path(file).is_relative_to(ENGINE)


def is_installed(file: str | Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
