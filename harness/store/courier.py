"""A thread that keeps the store up to date with the running parcels."""

import threading
import time

from ..errors import StoreError
from ..wording import counted
from .outbox import Parcel
from .writer import Writer

_ROUND_SECONDS = 2.0
_RETRY_SECONDS = 10.0  # at the end, for a store that has stopped answering
_HASTY_SECONDS = 4.0  # at the end, after Ctrl-C


class Courier:
    """On leaving the block it delivers what is left. What it cannot stays in the outbox."""

    def __init__(self, writer: Writer) -> None:
        self.trouble: StoreError | None = None  # from the latest round
        self._writer = writer
        self._parcels: list[Parcel] = []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="courier", daemon=True)

    def __enter__(self) -> "Courier":
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._closing.set()
        self._thread.join(_HASTY_SECONDS if kind is KeyboardInterrupt else None)
        for parcel in [] if self._thread.is_alive() else self._parcels:
            parcel.release()
        if self._parcels and self.trouble and kind is None:
            raise StoreError(
                f"{self.trouble} The results of {counted(len(self._parcels), 'run')} wait in "
                f"{self._writer.location.outbox}. Repeat the command to deliver them."
            )

    def carry(self, parcel: Parcel) -> None:
        self._parcels.append(parcel)

    def _run(self) -> None:
        while not self._closing.wait(_ROUND_SECONDS):
            self._round()
        give_up = time.monotonic() + _RETRY_SECONDS
        self._round()
        while self.trouble and time.monotonic() < give_up:
            time.sleep(1)
            self._round()

    def _round(self) -> None:
        trouble = None
        for parcel in list(self._parcels):
            try:
                if self._writer.deliver(parcel):
                    self._parcels.remove(parcel)
                    parcel.discard()
            except StoreError as error:
                if trouble:  # twice, so it is the store and not one parcel
                    break
                trouble = error
        self.trouble = trouble
