"""Leaving in a folder what `fix` must know of a run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ..core import records
from ..core.examination import FAULT, VALUES, VITALS, Fault
from ..instrument.roles import Role, role_of
from ..instrument.syntax import span_of
from ..instrument.vitals import VitalsLog, logging_vitals
from ..replay.diagnose import Finding
from ..tracing.expression_values import ValueLog, logging_values
from ..tracing.kinds import Kind, argument_of
from ..tracing.values import dtype_name


class Examination:
    """Without a folder it does nothing."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._vitals, self._values = VitalsLog(), ValueLog()

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._folder:
                self._vitals = stack.enter_context(logging_vitals())
                self._values = stack.enter_context(logging_values())
            yield

    def conclude(
        self, finding: Finding | None, crash: BaseException | None = None, rank: int | None = None
    ) -> None:
        if not self._folder:
            return
        folder = Path(self._folder, str(os.getpid()))
        folder.mkdir(exist_ok=True)
        records.save(replace(self._vitals.vitals(), rank=rank or 0), folder / VITALS)
        if finding:
            self._save_fault(finding, folder)
        elif isinstance(crash, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            for fault in [*_of_singular_matrix(crash)][-1:]:
                records.save(fault, folder / FAULT)

    def _save_fault(self, finding: Finding, folder: Path) -> None:
        origin, birth = finding.diagnosis.origin, finding.birth
        if not (origin and birth and birth.site.place):
            return
        is_logged = self._values.origin and birth.site.is_at(self._values.origin)
        kept, argument = [*self._values.kept.values()] if is_logged else [], argument_of(birth)
        fault = Fault(
            birth.site.place.path,
            birth.site.place.span,
            birth.site.op,
            finding.diagnosis.kind or Kind.UNKNOWN.value,
            origin.phase,
            dtype_name(birth.whole.dtype),
            origin.site,
            birth.moment.kernel,
            argument.value if argument else None,
            birth.site.is_in_library,
            tuple(each.seen for each in kept),
        )
        values = {at: value for at, each in enumerate(kept) for value in each.values}
        torch.save(values, folder / VALUES)
        records.save(fault, folder / FAULT)


def _of_singular_matrix(error: BaseException) -> Iterator[Fault]:
    """For each frame of the user's or a library's. Torch raises here, in place of giving a NaN."""
    entry = error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        if (role := role_of(code)) in (Role.USER, Role.LIBRARY):
            yield Fault(
                code.co_filename,
                span_of(code, entry.tb_lasti),
                "linalg",
                Kind.SINGULAR_MATRIX.value,
                "forward",
                "float32",
                is_in_library=role is Role.LIBRARY,
            )
        entry = entry.tb_next
