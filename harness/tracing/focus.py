"""Learning the background of an origin, in a replay that knows where it is."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ..core.diagnosis import Origin
from ..instrument.objects import tensors_in
from . import expression_values
from .births import Background, Birth
from .forward_calls import ForwardCall
from .kernel_calls import KernelCall
from .lineage import Hop, Lineage
from .locator import Locator
from .ops import Op, is_readable, is_whole_call
from .propagation import Accounting
from .sites import Site
from .sources import Extreme, Sources
from .values import described, rows_of

_MOST_GIVEN = 6


class Focus(NamedTuple):
    """An origin, and the sort of finite value that broke it."""

    origin: Origin
    extreme: Extreme | None = None


class Inspector:
    """The background is an extra, so a tensor that it cannot read costs only that."""

    def __init__(self, focus: Focus, locator: Locator) -> None:
        self._origin, self._extreme = focus
        self._locator = locator
        self._sources = Sources(focus.extreme, locator.label_of) if focus.extreme else None
        self._has_seen_birth = False
        for log in expression_values.logs:
            log.begin(focus.origin)

    def before_write(self, copy: Tensor, tensor: Tensor) -> None:
        if self._sources:
            with suppress(Exception):
                self._sources.stand_in(copy, tensor)

    def after_op(self, op: Op, call: KernelCall, result: Tensor) -> None:
        for log in expression_values.logs:
            with suppress(Exception):
                log.after_op(self._locator, self._has_seen_birth)
        if self._sources:
            with suppress(Exception):
                self._sources.follow(op, _read_by(op, call), result, lambda: self._maker(op))

    def with_call(self, forward: ForwardCall, op: Op, call: KernelCall) -> ForwardCall:
        """At the origin, keep what would explain a bad derivative."""
        if not forward.site.is_at(self._origin):
            return forward
        names = [name for name, x in call.args.items() if getattr(x, "requires_grad", False)]
        return forward._replace(
            call=None if op.written else replace(call, differentiated=tuple(names)),
            background=self._background(op, call, forward.site),
        )

    def with_background(self, lineage: Lineage, births: list[Birth], of: Accounting) -> Lineage:
        site = of.moment.site
        if not (births and site.is_at(self._origin)):
            return lineage
        self._has_seen_birth = True
        forward = ForwardCall.running() if of.moment.phase == "backward" else None
        background = forward.background if forward else self._background(of.op, of.call, site)
        return tuple(
            replace(trail, birth=replace(trail.birth, background=background))
            if trail.birth in births
            else trail
            for trail in lineage
        )

    def _background(self, op: Op, call: KernelCall, site: Site) -> Background:
        with suppress(Exception):
            arguments, operands = self._locator.arguments(), _read_by(op, call)
            is_deep = site.is_in_library or not is_whole_call(op.name, site.op)
            given = (arguments.given or arguments.own) if is_deep else []
            return Background(
                arguments.label_of(operands[-1 if op.name == "div" else 0]) if operands else None,
                tuple(f"`{label}`: {self._described(t)}" for label, t in given[:_MOST_GIVEN]),
                self._sources.behind(operands, self._maker(op)) if self._sources else None,
            )
        return Background()

    def _described(self, tensor: Tensor) -> str:
        extreme = self._extreme
        rows = rows_of(extreme.within(tensor)) if extreme and extreme.least else ()
        return described(tensor) + (f"; the huge ones are in rows {list(rows)}" if rows else "")

    def _maker(self, op: Op) -> str:
        return str(Hop(*self._locator.site(op)))


def _read_by(op: Op, call: KernelCall) -> Sequence[Tensor]:
    read = [value for name, value in {**call.args, **call.kwargs}.items() if name not in op.unread]
    return [tensor for value in read for tensor in tensors_in(value) if is_readable(tensor)]
