"""Tasks that leave a diagnosis only the run itself, or only room for one model."""

import os
import weakref

import torch
from toy import Half, Toy


class Unrepeatable(Toy):
    def batches(self, generator):
        return super().batches(torch.Generator().manual_seed(int.from_bytes(os.urandom(4))))


_weights = weakref.WeakSet()


def alone(kind):
    def build(root, **arguments):
        assert not _weights, "a second model"
        task = kind(root, **arguments)
        _weights.add(task.layer.weight.untyped_storage())
        return task

    return build


alone_toy, alone_half = alone(Toy), alone(Half)
