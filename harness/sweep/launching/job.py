"""What a worker does for one run."""

import ctypes
import gc
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ...core import artifacts
from ...core.errors import UsageError, describe
from ...core.files import is_engine, is_installed
from ...core.runs import RunResult, RunSpec
from ...store.outbox import write_result
from . import packing


def perform(spec: RunSpec, folder: Path) -> None:
    """Make the run, and leave all of it in `folder`."""
    make_importable(spec.import_roots)
    with output_to(folder / artifacts.FOLDER / artifacts.OUTPUT):
        try:
            packing.pack_inputs(spec, folder)
            result = _run(spec, folder)
        except BaseException as error:  # sys.exit too
            traceback.print_exc()
            result = RunResult("error", reason=_reason(error, spec))
    write_result(folder, packing.pack_outputs(result, folder))
    _release_memory()


def make_importable(roots: Sequence[str]) -> None:
    sys.path[:] = dict.fromkeys([*roots, *sys.path])


@contextmanager
def output_to(file: Path) -> Iterator[None]:
    """Send all output to `file`, that of C code and child processes too."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with file.open("ab") as sink:
        for descriptor in saved:
            os.dup2(sink.fileno(), descriptor)
    try:
        yield
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            for descriptor, copy in saved.items():
                os.dup2(copy, descriptor)
                os.close(copy)


def _run(spec: RunSpec, folder: Path) -> RunResult:
    if spec.effective.script:
        from ...runners.script.run import run_script

        return run_script(spec, folder)
    from ...runners.task.run import run_task

    return run_task(spec, folder)


def _release_memory() -> None:
    gc.collect()  # a finished run's graphs and hooks hold cycles, and with them its tensors
    with suppress(AttributeError):  # glibc keeps freed tensors unless asked; others lack the call
        ctypes.CDLL(None).malloc_trim(0)


def _reason(error: BaseException, spec: RunSpec) -> str:
    if isinstance(error, UsageError):
        return str(error)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = frame.filename
        if file.startswith(spec.import_roots) and not (is_engine(file) or is_installed(file)):
            return f"{describe(error)} (at {Path(file).name}:{frame.lineno})"
    return describe(error)
