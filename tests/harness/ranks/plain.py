"""A job written with torch alone: python plain.py STRATEGY FAULT [OPTIONS].

One rank's batch has a quirk at one step. What that does is up to the model.
"""

import argparse
import contextlib
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import harness
from tests.harness.ranks.model import RANK, STEP, Net, batch

parser = argparse.ArgumentParser()
parser.add_argument("strategy")
parser.add_argument("fault")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--no-sync", action="store_true")
parser.add_argument("--one-batch", action="store_true")
parser.add_argument("--validate", action="store_true")
parser.add_argument("--guard", action="store_true")
parser.add_argument("--watch", type=int, nargs="*", default=[])
parser.add_argument("--spawn", choices=["spawn", "fork"])


def parallelize(net, strategy):
    if strategy == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for part in (net.up, net.down, net):
            fully_shard(part)
        return net
    if strategy == "compiled":
        net.compile(backend="aot_eager")
    if strategy == "flat":
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(net, device_id=torch.device("cpu"))
    if strategy == "tp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import parallel

        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        plan = {
            "up": parallel.ColwiseParallel(use_local_output=False),
            "down": parallel.RowwiseParallel(),
        }
        net.register_forward_pre_hook(lambda _, args: replicated(args, mesh))
        return parallel.parallelize_module(net, mesh, plan)
    return nn.parallel.DistributedDataParallel(net)


def replicated(args, mesh):
    from torch.distributed.tensor import DTensor

    return args[0], *(DTensor.from_local(tensor, mesh) for tensor in args[1:])


def train(options):
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = parallelize(Net(), options.strategy)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    losses = []
    for step in range(8):
        if (rank, step) == (RANK, STEP) and options.fault == "raise":
            raise KeyError("no such shard")
        if (rank, step) == (RANK, STEP) and options.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        is_last = (step + 1) % options.accumulate == 0
        with model.no_sync() if options.no_sync and not is_last else contextlib.nullcontext():
            output = model(*batch(step, RANK if options.one_batch else rank, options.fault))
            if options.strategy == "gather":
                everyones = [torch.zeros_like(output) for _ in range(dist.get_world_size())]
                dist.all_gather(everyones, output.detach())
                output = output - torch.stack(everyones).mean(0)
            if options.validate:
                torch.distributions.Normal(output, 1.0)
            loss = output.square().mean()
            loss.backward()
        losses.append(loss.item())
        if is_last:
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0) if options.guard else None
            if norm is None or norm.isfinite():
                optimizer.step()
            optimizer.zero_grad()
    return repr(losses)


def main(rank, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if options.spawn:
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
    else:
        dist.init_process_group("gloo")
    try:
        is_watched = dist.get_rank() in options.watch
        with harness.watch() if is_watched else contextlib.nullcontext():
            Path(f"losses-{dist.get_rank()}").write_text(train(options))
    except harness.NonFiniteError as error:
        print(f"caught: {str(error).splitlines()[0]}\n", end="", flush=True)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    options = parser.parse_args()
    if options.spawn:
        torch.multiprocessing.start_processes(main, (options,), 3, start_method=options.spawn)
    else:
        main(None, options)
    Path("went-on").touch()
