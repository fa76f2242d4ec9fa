"""Read the protein chains of PDB and mmCIF files."""

import gzip
import json
import math
import zlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import gemmi

from . import pdb_records
from .chains import Chain, Point

_SUFFIXES = {".pdb", ".ent", ".cif", ".mmcif"}
_MAX_BYTES = 2**30
_BONDED = 4.5  # angstrom; neighbouring alpha carbons lie 3.8 apart
# Amber's and CHARMM's names for states of protonation and bonding, which gemmi's table lacks.
_FORCE_FIELD_NAMES = {
    **dict.fromkeys(["HID", "HIE", "HIP", "HSD", "HSE", "HSP"], "HIS"),
    **dict.fromkeys(["CYM", "CYX"], "CYS"),
    "ASH": "ASP",
    "GLH": "GLU",
    "LYN": "LYS",
}


def read_all(path: str) -> list[Chain]:
    """The chains of one file, or of every structure file in a folder."""
    place = Path(path).expanduser()
    if not place.exists():
        raise FileNotFoundError(
            f"{path} does not exist. Give a PDB or mmCIF file, or a folder of them; "
            "https://www.rcsb.org offers both formats."
        )
    files = sorted(filter(_is_structure, place.iterdir())) if place.is_dir() else [place]
    if not files:
        raise ValueError(f"{path} holds no {', '.join(sorted(_SUFFIXES))} file, gzipped or plain")
    return [chain for file in files for chain in read(file)]


def read(file: Path) -> list[Chain]:
    """The protein chains of the first model, each atom at its first alternate location."""
    try:
        structure = _parse(_text(file))
        chains = list(_chains(structure, file.name.split(".")[0])) if len(structure) else []
    except (OSError, EOFError, zlib.error, RuntimeError, ValueError) as error:
        raise ValueError(f"{file} cannot be read as PDB or mmCIF: {error}") from error
    if not chains:
        raise ValueError(f"{file} holds no protein chain with alpha carbons. Leave it out.")
    return chains


def _is_structure(file: Path) -> bool:
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    return suffix in _SUFFIXES and not file.name.startswith(".")


def _text(file: Path) -> str:
    """gemmi's own file reader would lose an atom to a BOM, and takes `.gz` at its word."""
    try:
        with gzip.open(file) as unpacked:
            content = unpacked.read(_MAX_BYTES + 1)
    except gzip.BadGzipFile as error:
        if unpacked.mtime is not None:  # it began as gzip, so it is damaged rather than plain
            raise ValueError(error) from error
        with file.open("rb") as plain:
            content = plain.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ValueError("it is over the limit of 1 GiB")
    return "\n".join(content.decode(json.detect_encoding(content), "replace").splitlines())


def _parse(text: str) -> gemmi.Structure:
    if not text.strip():
        return gemmi.Structure()
    structure = gemmi.read_structure_string(
        f"{text}\n", merge_chain_parts=False, format=gemmi.CoorFormat.Detect
    )
    if structure.input_format == gemmi.CoorFormat.Pdb:
        structure = gemmi.read_pdb_string("\n".join(pdb_records.backbone(text.splitlines())) + "\n")
    for residue in (residue for model in structure for chain in model for residue in chain):
        residue.name = _FORCE_FIELD_NAMES.get(residue.name, residue.name)
    structure.setup_entities()
    structure.remove_alternative_conformations()
    return structure


def _chains(structure: gemmi.Structure, entry: str) -> Iterator[Chain]:
    for chain in structure[0]:
        residues = [residue for residue in chain.get_polymer() if _letter(residue)]
        if len(residues) < 2:
            continue
        sequence = _letter(residues[0])
        points: list[Point | None] = [_alpha_carbon(residues[0])]
        for before, after in pairwise(residues):
            missing = _missing_between(before, after)
            sequence += "X" * missing + _letter(after)
            points += [*[None] * missing, _alpha_carbon(after)]
        yield Chain(f"{entry}_{chain.name}", sequence, tuple(points))


def _letter(residue: gemmi.Residue) -> str:
    """The one-letter code, or nothing for what is no amino acid with an alpha carbon."""
    kind = gemmi.find_tabulated_residue(residue.name)
    if kind is None or not kind.found():  # the table has only the commoner modified residues
        return "X" if all(residue.find_atom(name, "*") for name in pdb_records.BACKBONE) else ""
    if not kind.is_amino_acid() or residue.find_atom("CA", "*") is None:
        return ""
    return kind.one_letter_code.upper().strip() or "X"


def _alpha_carbon(residue: gemmi.Residue) -> Point:
    position = residue["CA"][0].pos
    point = position.x, position.y, position.z
    if not all(map(math.isfinite, point)):  # as gemmi reads 59,791 in mmCIF
        raise ValueError(
            f"atom {residue['CA'][0].serial}, of residue {residue.name} {residue.seqid}, has a "
            "coordinate that is no number. Write it with a decimal point."
        )
    return point


def _missing_between(before: gemmi.Residue, after: gemmi.Residue) -> int:
    # Numbering also jumps by convention, so a gap must show in space too.
    if math.dist(_alpha_carbon(before), _alpha_carbon(after)) <= _BONDED:
        return 0
    by_sequence = (after.label_seq or 0) - (before.label_seq or 0)
    by_author = (after.seqid.num or 0) - (before.seqid.num or 0)
    return max(0, (by_sequence if by_sequence > 1 else by_author) - 1)
