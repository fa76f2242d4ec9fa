"""The tracer: it looks at the result of every op, and marks the non-finite ones."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.diagnosis import Origin, Phase
from ..instrument import internals
from ..instrument.registry import ModuleRegistry
from ..instrument.roles import Role
from .births import Birth, Cause, ForwardValues, Moment
from .calls import Calls
from .eager import eagerly
from .kernel_calls import KernelCall, call_behind, kernel_call, operands_of
from .lineage import Lineage, Marks
from .ops import Op, floats_in, is_bad, op_of
from .propagation import account_for
from .sites import Caller, Site, site_of

_FORWARD = "nan-harness forward call"  # a key in the metadata of a backward node
_HEALED_INFINITY = 1e4  # fits float16, and still works as a mask
_MOST_PEAKS = 256
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "pow", "addcmul", "addcdiv", "lerp"}


_order = itertools.count()  # shared, since marks outlive the tracer that made them


class _ForwardCall(NamedTuple):
    site: Site
    is_pointwise: bool
    call: KernelCall | None


class Tracer(internals.DispatchMode):
    """It changes no value, but for those born at an origin that it is to `heal`.

    At the `focus`, it also keeps the forward calls, to show a bad derivative by.
    """

    def __init__(
        self,
        registry: ModuleRegistry,
        heal: Collection[Origin] = (),
        focus: Origin | None = None,
    ) -> None:
        super().__init__()
        self.registry, self.calls, self.marks = registry, Calls(), Marks()
        self.step = 0
        self.caller = Caller()
        self.births: Counter[tuple[Site, str]] = Counter()  # by site and value, lately
        self.peaks: deque[tuple[str, float]] = deque(maxlen=_MOST_PEAKS)
        self.last_cast: Tensor | None = None  # non-finite values that this step made integers of
        self.healed: set[Origin] = set()
        self._heal, self._focus = heal, focus
        self._before_forward = True
        self._untagged: tuple[list[Tensor], _ForwardCall] | None = None
        self._last_number: Lineage = ()  # of the last non-finite value that left torch

    @contextmanager
    def tracing(self, outlasts_caller: bool = False) -> Iterator[None]:
        """With `outlasts_caller`, the block may end after those of modes that are active now."""
        enter = internals.under_other_modes if outlasts_caller else lambda mode: mode
        with (
            internals.with_function_modes(),
            enter(self.calls),
            enter(self),
            nn.modules.module.register_module_forward_hook(self._peak),
            eagerly(),
        ):
            try:
                yield
            finally:
                self._untagged = None

    def begin_step(self, step: int) -> None:
        self.step, self._before_forward, self._last_number = step, True, ()
        self.last_cast = None

    def begin_forward(self) -> None:
        if self._before_forward:
            self._before_forward = False
            self.peaks.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = op_of(func), kwargs or {}
        if not op.makes_values:
            return func(*args, **kwargs)
        if self._untagged:
            self._tag_nodes()
        named = {**dict(zip(op.arguments, args, strict=False)), **kwargs} if op.written else {}
        written = [tensor for name in op.written for tensor in floats_in(named.get(name))]
        before = {
            id(tensor): tensor.clone()
            for name in op.written - op.unread
            for tensor in floats_in(named.get(name))
        }

        returned = func(*args, **kwargs)

        results = [*floats_in(returned)]
        if torch.is_grad_enabled() and any(t.requires_grad for t in floats_in(args)):
            self._expect_nodes(results, func, args, kwargs)
        if written:
            results = list({id(tensor): tensor for tensor in (*results, *written)}.values())
        if bad := [tensor for tensor in results if is_bad(tensor)]:
            self._account(op, kernel_call(func, args, kwargs), before, results, bad)
        elif isinstance(returned, float) and not math.isfinite(returned):
            self._last_number = self.marks.of(args[0])
        elif op.name == "to_copy" and not results and any(map(is_bad, floats_in(args))):
            self.last_cast = args[0]
        elif written and self.marks:
            self._unmark_overwritten(written)
        return returned

    def _site(self, op: Op) -> tuple[Site, Phase]:
        """The call that is responsible for the running op, and its phase."""
        node = internals.running_node()
        name = op.name if node else self.calls.name() or op.name
        site = site_of(name, self.registry, self.caller)
        if node is None or site.context is Role.RECOMPUTATION:
            if site.context is Role.DATA and site.module is None:
                return site, "data"
            return site, "optimizer" if site.context is Role.OPTIMIZER else "forward"
        if site.place is None:  # torch's own derivative, and no hook or custom Function
            forward = internals.metadata_of(node).get(_FORWARD)
            site = forward.site if forward else site._replace(op=node.name())
        return site, "backward"

    def _expect_nodes(self, results: list[Tensor], func: Any, args: Any, kwargs: Any) -> None:
        # Autograd attaches this op's backward node only after we return. The next op tags it.
        op, call = op_of(func), None
        site = self._site(op)[0]
        if self._focus and _is_at(site, self._focus) and not op.written:
            call = kernel_call(func, args, kwargs)
            names = [
                name for name, value in call.args.items() if getattr(value, "requires_grad", 0)
            ]
            call = replace(call, differentiated=tuple(names))
        self._untagged = results, _ForwardCall(site, op.is_pointwise, call)
        self.begin_forward()

    def _tag_nodes(self) -> None:
        assert self._untagged
        (results, forward), self._untagged = self._untagged, None
        for result in results:
            if node := internals.base_of(result).grad_fn:
                internals.metadata_of(node).setdefault(_FORWARD, forward)

    def _account(
        self,
        op: Op,
        call: KernelCall,
        before: dict[int, Tensor],
        results: list[Tensor],
        bad: list[Tensor],
    ) -> None:
        site, phase = self._site(op)
        if site.context is Role.CHECKING:
            return
        early = self._before_forward and site.module is None and phase != "backward"
        if early and phase == "forward" and self.step == 0:
            phase = "data"
        moment = Moment(next(_order), self.step, phase, early, site, op.name)
        originals = {
            id(copy): tensor for tensor in results if (copy := before.get(id(tensor))) is not None
        }

        def lineage_of(value: Any) -> Lineage:
            if isinstance(value, Tensor):
                return self.marks.of(originals.get(id(value), value))
            # It may have left torch through .item(). But an infinity that only fills is a mask.
            return self._last_number if math.isnan(value) or op.name in _ARITHMETIC else ()

        accounts = []
        for result in bad:
            own = call_behind(result, op, call, before, results)
            operands, calls_at = operands_of(op, own), partial(_calls_at, op, own, result.shape)
            accounts.append(
                account_for(result, op, operands, moment, lineage_of, _forward_values, calls_at)
            )
        for result, (lineage, births) in zip(bad, accounts, strict=True):
            self.marks.write(result, lineage)
            for birth in births:
                self._note(birth, result)

    def _note(self, birth: Birth, result: Tensor) -> None:
        site = birth.moment.site
        if birth.cause is not Cause.UNINITIALISED:
            self.births[site, birth.element.value] += 1
        if origins := [origin for origin in self._heal if _is_at(site, origin)]:
            self.healed.update(origins)
            result.nan_to_num_(0.0, _HEALED_INFINITY, -_HEALED_INFINITY)

    def _unmark_overwritten(self, written: list[Tensor]) -> None:
        for tensor in written:
            if self.marks.of(tensor) and not is_bad(internals.base_of(tensor)):
                self.marks.clear(tensor)

    def _peak(self, module: nn.Module, _: object, output: Any) -> None:
        has_overflowed = self.peaks and not math.isfinite(self.peaks[-1][1])
        if has_overflowed or next(module.children(), None) is not None or internals.running_node():
            return
        with internals.unobserved():
            tensor = next(floats_in(output), None)
            # Under vmap, a value cannot be read.
            if tensor is not None and tensor.numel() and not internals.is_transformed(tensor):
                self.peaks.append(
                    (self.registry.name_of(module), tensor.detach().abs().max().item())
                )


def _is_at(site: Site, origin: Origin) -> bool:
    place = site.place
    return bool(
        place and (site.op, place.file, place.line) == (origin.op, origin.file, origin.line)
    )


def _calls_at(
    op: Op, call: KernelCall, shape: torch.Size, index: tuple[int, ...]
) -> tuple[KernelCall, ...]:
    node = internals.running_node()
    forward = internals.metadata_of(node).get(_FORWARD) if node else None
    calls = [(forward.call, forward.is_pointwise)] if forward and forward.call else []
    calls.append((call, op.is_pointwise or op.is_listwise))
    cut = (each.at_element(shape, index) if is_pointwise else each for each, is_pointwise in calls)
    return tuple(copy for each in cut if (copy := each.copied()))


def _forward_values() -> ForwardValues:
    node = internals.running_node()
    saved = internals.saved_tensors(node, ["self", "result"]) if node else {}
    return ForwardValues(*(next(floats_in(saved.get(name)), None) for name in ("self", "result")))
