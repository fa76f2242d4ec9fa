import gzip
import itertools
import math

import gemmi
import pytest
import torch
from PIL import Image

from harness.models.nber_loss.channel import reed_muller
from harness.models.protein_distance import chains, structures
from harness.models.renlu_vgg11 import data


def atom(residue, number, x, *, name=" CA ", alt=" ", record="ATOM  ", element="C"):
    place = f"{x:8.3f}{0:8.3f}{0:8.3f}"
    label = f"{record}{1:5} {name}{alt}{residue:>3} A{number:4}"
    return f"{label}    {place}  1.00  0.00          {element:>2}\n"


PLAIN = atom("ALA", 1, 0) + atom("GLY", 2, 3.8) + atom("TRP", 3, 7.6)
LINE = ((0, 0, 0), (3.8, 0, 0), (7.6, 0, 0))


def as_mmcif(pdb):
    structure = gemmi.read_pdb_string(pdb)
    structure.setup_entities()
    return structure.make_mmcif_document().as_string()


FILES = {
    "a.pdb": PLAIN.encode(),
    "a.cif": as_mmcif(PLAIN).encode(),
    "a.cif.gz": gzip.compress(as_mmcif(PLAIN).encode()),
    "unpacked_by_the_browser.pdb.gz": PLAIN.encode(),
    "windows.PDB": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.pdb": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "windows.cif": as_mmcif(PLAIN).encode("utf-8-sig"),
    "mmcif_by_another_name.pdb": as_mmcif(PLAIN).encode(),
    "still_packed.pdb": gzip.compress(PLAIN.encode()),
    "models.pdb": (
        f"MODEL        1\n{PLAIN}ENDMDL\nMODEL        2\n{atom('ALA', 1, 9)}ENDMDL\n"
    ).encode(),
    "alternates.pdb": (
        atom("ALA", 1, 0)
        + atom("GLY", 2, 3.8, alt="A")
        + atom("GLY", 2, 4, alt="B")
        + atom("TRP", 3, 7.6)
    ).encode(),
    "calcium.pdb": (PLAIN + atom("CA", 4, 20, name="CA  ", record="HETATM", element="CA")).encode(),
    "renumbered.pdb": PLAIN.replace("A   3", "A1003").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_structure_files_as_they_come(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    (tmp_path / "notes.txt").write_text("no structure")
    (chain,) = structures.read_all(str(tmp_path))
    assert (chain.sequence, chain.points) == ("AGW", LINE)


def peptide(*names, first=1):
    """Residues along a line, each with its three backbone atoms."""
    return "".join(
        atom(residue, first + place, 3.8 * place + shift, name=name, element=name[1])
        for place, residue in enumerate(names)
        for name, shift in [(" N  ", -1.2), (" CA ", 0), (" C  ", 1.2)]
    )


def blank(pdb, segment="    "):
    lines = pdb.splitlines(keepends=True)
    return "".join(f"{line[:21]} {line[22:72]}{segment}{line[76:]}" for line in lines)


ONE, TWO = peptide("ALA", "GLY", "TRP"), peptide("LYS", "GLY")
LATER = peptide("LYS", "GLY", first=4)
SIMULATED = {
    "amber": (peptide("HIE", "ALA", "CYX", "ASH", "GLH", "HSD"), ["HACDEH"]),
    "unknown residue": (peptide("ALA", "GLY", "ZZQ"), ["AGX"]),
    "blank ids": (f"{blank(ONE)}TER\n{blank(TWO)}TER\n", ["AGW", "KG"]),
    "blank ids, numbered on": (f"{blank(ONE)}TER\n{blank(LATER)}END\n", ["AGW", "KG"]),
    "blank ids, no TER": (blank(ONE + TWO), ["AGW", "KG"]),
    "segments": (blank(ONE, "PROA") + blank(LATER, "PROB"), ["AGW", "KG"]),
    "one id twice": (f"{ONE}TER\n{TWO}TER\n", ["AGW", "KG"]),
    "TER within a chain": (f"{ONE}TER\n{LATER}TER\n", ["AGWKG"]),
}


@pytest.mark.parametrize("name", SIMULATED)
def test_no_residue_or_chain_vanishes(tmp_path, name):
    text, sequences = SIMULATED[name]
    (tmp_path / "a.pdb").write_text(text)
    found = structures.read(tmp_path / "a.pdb")
    assert [chain.sequence for chain in found] == sequences
    assert all(all(chain.points) for chain in found)


def test_missing_residues_keep_their_place(tmp_path):
    (tmp_path / "gap.pdb").write_text(
        PLAIN + atom("MSE", 6, 17, record="HETATM") + atom("LYS", 7, 20.8)
    )
    (chain,) = structures.read(tmp_path / "gap.pdb")
    assert chain.sequence == "AGWXXMK"
    assert [point is None for point in chain.points] == [letter == "X" for letter in "AGWXXMK"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            (atom("DA", 1, 0, name=" P  ", element="P") + atom("HOH", 2, 4, name=" O  ")).encode(),
            "no protein",
        ),
        (b"", "no protein"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-20], "cannot be read"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-8] + bytes(8), "CRC"),
        (PLAIN.replace("3.800", "3,800").encode(), "line 2 has '3,800'"),
        (PLAIN.replace("   7.600", "********").encode(), "line 3"),
        (as_mmcif(PLAIN).replace("3.8", "3,8").encode(), "GLY 2.*decimal point"),
        (b"data_x\nloop_\n_a.b\n_a.c\n1", "cannot be read"),
    ],
)
def test_a_bad_structure_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.pdb").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.pdb.*{cause}"):
        structures.read_all(str(tmp_path))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit_counts_unpacked_bytes(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(structures, "_MAX_BYTES", len(PLAIN) - 1)
    (tmp_path / "a.pdb").write_bytes(pack(PLAIN.encode()))
    with pytest.raises(ValueError, match="over the limit"):
        structures.read(tmp_path / "a.pdb")


def test_the_shipped_chains_are_real_backbones():
    points = [pair for chain in chains.shipped() for pair in itertools.pairwise(chain.points)]
    bonds = [math.dist(a, b) for a, b in points if a and b]
    assert len(bonds) > 2000
    assert all(2.7 < bond < 4.1 for bond in bonds)


@pytest.mark.parametrize(("order", "variables", "bits", "distance"), [(1, 4, 5, 8), (2, 4, 11, 4)])
def test_reed_muller_codes_have_their_known_distance(order, variables, bits, distance):
    messages = torch.tensor(list(itertools.product([0.0, 1.0], repeat=bits)))[1:]
    assert (messages @ reed_muller(order, variables) % 2).sum(1).min() == distance


@pytest.mark.parametrize(
    ("name", "cure"),
    [("cifar10", "download=True"), ("imagenette", "download=True"), ("folder", "train/")],
)
def test_a_missing_image_set_says_how_to_get_it(tmp_path, name, cure):
    with pytest.raises(FileNotFoundError, match=cure):
        data.load(name, str(tmp_path), 32)


def test_an_image_folder(tmp_path):
    for part, label in itertools.product(["train", "val"], ["cat", "dog"]):
        (tmp_path / part / label).mkdir(parents=True)
        Image.new("L", (50, 40)).save(tmp_path / part / label / "a.png")
    images = data.load("folder", str(tmp_path), 32)
    assert (images.classes, images.training[1][0].shape, images.training[1][1]) == (
        2,
        (3, 32, 32),
        1,
    )
