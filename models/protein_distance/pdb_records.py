"""Mending the two things that gemmi would misread in a PDB file without a word."""

import math
from collections.abc import Iterable, Iterator
from itertools import product
from string import ascii_letters

BACKBONE = ("N", "CA", "C")


def backbone(lines: Iterable[str]) -> Iterator[str]:
    """The first model without its other atoms, and with an id of its own for each chain.

    gemmi merges residues that share a chain id and a number, and simulation tools leave ids blank.
    """
    fresh = map("".join, product(ascii_letters, repeat=2))
    renamed: dict[str, str] = {}
    seen: set[tuple[str, str, str]] = set()
    last = ""
    for number, line in enumerate(lines, 1):
        record = line[:4].upper().strip()
        if record in ("END", "ENDM"):
            return
        if record not in ("ATOM", "HETA"):
            if record == "TER":  # within a chain that has an id, it may only mark a gap
                renamed = {chain: new for chain, new in renamed.items() if chain[:2].strip()}
            if record != "ANIS":  # these refer to atoms that may be left out
                yield line
        elif (name := line[12:16].strip()) in BACKBONE:
            _check_coordinates(line, number)
            given, residue, has_alternates = line[20:22], line[22:27], line[16] != " "
            chain = given if given.strip() else given + line[72:76]  # CHARMM's segment
            if given.strip():
                renamed.setdefault(chain, given)
            starts_over = (renamed.get(chain), residue, name) in seen and residue != last
            if chain not in renamed or (starts_over and not has_alternates):
                renamed[chain] = next(fresh)
            seen.add((renamed[chain], residue, name))
            last = residue
            yield line[:20] + renamed[chain] + line[22:]


def _check_coordinates(line: str, number: int) -> None:
    """gemmi reads as much of a field as is a number, so 59,791 would be 59."""
    for field in (line[30:38], line[38:46], line[46:54]):
        try:
            is_number = math.isfinite(float(field))
        except ValueError:
            is_number = False
        if not is_number:
            raise ValueError(
                f"line {number} has {field.strip()!r} for a coordinate. "
                "Write x, y and z with a decimal point, in columns 31 to 54."
            )
