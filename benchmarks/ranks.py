"""A DDP step on two ranks, over gloo on loopback."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from runpy import run_path
from typing import Any

import torch
import torch.distributed as dist

import harness

from .measuring import PROJECT, Ratio, in_turns
from .recording import anomaly_mode, milliseconds

_RANKS = 2


def ddp() -> Iterator[Ratio]:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (folder, results), _RANKS)  # type: ignore[attr-defined]
    bare, *others = results.get()
    names = "A recorded DDP step of the VGG11", "The same with `TORCH_DIST_NAN_CHECK=1`"
    for what, taken in zip([*names, "The same under `detect_anomaly`"], others, strict=True):
        yield Ratio(what, "the bare step", taken, bare, unit="ms")


def _rank(rank: int, folder: str, results: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=_RANKS)
    os.environ["TORCH_DIST_NAN_CHECK"] = "1"  # which is read as a group is made
    stepper = run_path(str(PROJECT / "loops.py"))["stepper"]

    def timer(group: Any) -> Any:
        wrap = partial(torch.nn.parallel.DistributedDataParallel, process_group=group)
        return partial(milliseconds, stepper("VGG11", wrap=wrap), 8, "cpu")

    plain, checked = timer(None), timer(dist.new_group())
    turns = (
        (plain, nullcontext),
        (plain, harness.watch),
        (checked, nullcontext),
        (plain, anomaly_mode),
    )
    taken = in_turns(20, *(partial(timed, block) for timed, block in turns))
    if rank == 0:
        results.put(taken)
    dist.destroy_process_group()
