"""The names of the files that are stored with a run."""

FOLDER = "artifacts"

CONFIG = "config.yaml"
CURVES = "curves.parquet"
DIAGNOSIS = "diagnosis.json"
DIAGNOSIS_TEXT = "diagnosis.txt"
LAYER_NORMS = "layer_norms.parquet"
OUTPUT = "output.txt"
SNAPSHOT = "step.pt"
SOURCES = "sources.json"
SPEC = "run.json"
