"""The files that are stored with a run."""

from pathlib import Path

from . import records
from .diagnosis import Diagnosis

FOLDER = "artifacts"

BATCH = "batch.pt"
CONFIG = "config.yaml"
CURVES = "curves.parquet"
DIAGNOSIS = "diagnosis.json"
DIAGNOSIS_TEXT = "diagnosis.txt"
LAYER_NORMS = "layer_norms.parquet"
OPERANDS = "operands.pt"
OUTPUT = "output.txt"
REPRODUCER = "repro.py"
SNAPSHOT = "step.pt"
SOURCES = "sources.json"
SPEC = "run.json"


def save_diagnosis(diagnosis: Diagnosis, folder: Path) -> None:
    records.save(diagnosis, folder / DIAGNOSIS)
    (folder / DIAGNOSIS_TEXT).write_text(f"{diagnosis}\n", encoding="utf-8")
