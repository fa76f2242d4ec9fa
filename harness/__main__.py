import gc
import sys

from .cli.main import main


def run() -> None:
    """Both `python -m harness` and `nan-harness`."""
    # Most of what a command allocates is imported modules. Searching those for garbage, as they
    # load and again at the exit, would take seconds.
    gc.set_threshold(100_000)
    status = main(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


if __name__ == "__main__":
    run()
