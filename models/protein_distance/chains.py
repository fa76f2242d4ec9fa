"""Protein chains as sequences with alpha-carbon coordinates, and the table of them that ships."""

import csv
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

Point = tuple[float, float, float]


@dataclass(frozen=True)
class Chain:
    """One letter and one point a residue. A residue that was not resolved has no point."""

    name: str
    sequence: str
    points: tuple[Point | None, ...]


@cache
def shipped() -> tuple[Chain, ...]:
    """The chains of chains.csv, which CREDITS.md attributes."""
    with Path(__file__).with_name("chains.csv").open(encoding="utf-8", newline="") as table:
        rows = list(csv.DictReader(table))
    chains = []
    for name, group in groupby(rows, key=lambda row: row["chain"]):
        residues = list(group)
        sequence = "".join(row["residue"] for row in residues)
        chains.append(Chain(name, sequence, tuple(map(_point, residues))))
    return tuple(chains)


def _point(row: dict[str, str]) -> Point | None:
    return (float(row["x"]), float(row["y"]), float(row["z"])) if row["x"] else None
