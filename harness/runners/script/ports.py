"""A port of its own for each run, at which its ranks meet."""

import random
import socket
from contextlib import suppress
from functools import cache

from ...core.errors import UsageError

# The system gives outgoing connections higher ones, and torch's default is 29500.
_PORTS = range(20_000, 29_000)


@cache
def own_port() -> int:
    """This process's, until it ends. Each run has a process of its own.

    The ranks bind the TCP port only seconds later. Holding its UDP twin keeps other runs off.
    """
    claim = socket.socket(type=socket.SOCK_DGRAM)
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with suppress(OSError):
            with socket.socket() as probe:
                probe.bind(("", port))
            claim.bind(("127.0.0.1", port))
            claim.detach()  # and so never closed
            return port
    raise UsageError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free for this run's ranks.")
