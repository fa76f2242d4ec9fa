"""Small things about processes."""

import signal


def describe_exit(code: int | None) -> str:
    """How a process ended, to follow its name in a sentence."""
    if code is None or code >= 0:
        return "exited" + ("" if code is None else f" with status {code}")
    hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"
