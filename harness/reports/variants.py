"""What sets variants, or versions of one, apart: settings, source and patches as they were run."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.patch import StoredPatch
from ..store.model import Run
from ..store.reader import Reader
from .groups import Group

_SHOWN_AS_DIFF = "scenario.diff"


@dataclass(frozen=True)
class VariantCode:
    variant: str
    settings: dict[str, str]  # those in which it differs from another variant
    sources: list[str]  # likewise
    patch: StoredPatch | None
    is_lost: bool  # its run's files are


def variant_code(reader: Reader, group: Group, variants: Sequence[str]) -> list[VariantCode]:
    runs = [group.example(name) for name in variants]
    sources = [[*reader.sources(run).values()] if run.is_counted else [] for run in runs]
    shared = [code for code in sources[0] if len(runs) > 1 and all(code in s for s in sources)]
    return [
        VariantCode(
            run.variant,
            _own_settings(run, runs),
            [code for code in own if code not in shared],
            reader.patch(run) if run.is_counted else None,
            run.is_counted and reader.spec(run) is None,
        )
        for run, own in zip(runs, sources, strict=True)
    ]


def edit_between(reader: Reader, before: Group, after: Group) -> str:
    """A unified diff of what the store keeps of their code, which is the variants' own."""
    shared = [name for name in after.variants if name in before.variants]
    old, new = (_stored_code(reader, group, shared) for group in (before, after))
    return "\n".join(
        line
        for name in new
        if name in old
        for line in difflib.unified_diff(
            old[name].splitlines(), new[name].splitlines(), name, name, "before", "now", lineterm=""
        )
    )


def _stored_code(reader: Reader, group: Group, variants: Sequence[str]) -> dict[str, str]:
    runs = [run for run in map(group.example, variants) if run.is_counted]
    return {name: code for run in runs for name, code in reader.sources(run).items()}


def _own_settings(run: Run, runs: Sequence[Run]) -> dict[str, str]:
    return {
        key.removeprefix("scenario."): value
        for key, value in run.params.items()
        if key.startswith("scenario.") and key != _SHOWN_AS_DIFF
        if any(other.params.get(key) != value for other in runs)
    }
