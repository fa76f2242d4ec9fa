"""Telling a loop that skips a step from one that gives up, which no call of torch shows."""

import sys
from types import FrameType
from typing import Any

from .roles import Role, role_of_file

_MOST_LINES = 2000  # a loop that goes on takes far fewer to get back to its head


class NextRound:
    """Follows the running frames line by line, until one jumps back to where it has been.

    So it costs nothing but in the few lines after a bad value. A debugger gets its hooks back.
    """

    def __init__(self) -> None:
        self.has_begun = False
        self._lines = 0
        self._outer = sys.gettrace()
        # By id, since a frame would pin its tensors.
        self._frames: dict[int, tuple[int, Any]] = {}
        for frame in _running_frames():
            self._frames[id(frame)] = frame.f_lasti, frame.f_trace
            frame.f_trace = self._on_event
        sys.settrace(_ignore_call)

    def stop(self) -> None:
        if sys.gettrace() is _ignore_call:
            sys.settrace(self._outer)
        for frame in _running_frames():
            if frame.f_trace == self._on_event:
                frame.f_trace = self._frames[id(frame)][1]

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        start, outer = self._frames[id(frame)]
        self._lines += 1
        self.has_begun |= event == "line" and frame.f_lasti <= start
        if self.has_begun or self._lines > _MOST_LINES:
            self.stop()
            return outer
        return self._on_event


def _running_frames() -> list[FrameType]:
    """The script's and its libraries'. A comprehension's loop is not the training loop."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        is_named = code.co_name == "<module>" or not code.co_name.startswith("<")
        if is_named and role_of_file(code.co_filename) in (Role.USER, Role.LIBRARY):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _ignore_call(*_: object) -> None:
    return None
