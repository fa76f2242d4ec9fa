"""The tracer: it looks at the result of every op, and marks the non-finite ones."""

import math
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..core.diagnosis import Origin, Phase
from ..core.errors import describe
from ..instrument import internals
from ..instrument.objects import tensors_in
from ..instrument.registry import ModuleRegistry
from ..instrument.roles import Role
from .arguments import Arguments, arguments_of
from .births import Background, Birth, Cause, Moment, next_order
from .calls import Calls
from .eager import eagerly
from .kernel_calls import KernelCall, call_behind, kernel_call
from .lineage import Lineage
from .marks import Marks
from .ops import Op, floats_in, is_bad, is_readable, op_of
from .propagation import Accounting
from .sites import Caller, Site, site_of
from .sources import Extreme, Sources
from .surroundings import ForwardCall, HiddenNodes, Surroundings
from .values import described

_HEALED_INFINITY = 1e4  # fits float16, and still works as a mask
_MOST_PEAKS = 256
_MOST_GIVEN = 6


class Focus(NamedTuple):
    """An origin to learn more about, and the sort of finite value that broke it."""

    origin: Origin
    extreme: Extreme | None = None


class Tracer(internals.DispatchMode):
    """It changes no value, but for those born at an origin that it is to `heal`.

    Whatever goes wrong in its own work becomes one of its `mishaps`, and leaves the step alone.
    """

    def __init__(
        self, registry: ModuleRegistry, heal: Collection[Origin] = (), focus: Focus | None = None
    ) -> None:
        super().__init__()
        self.registry, self.calls, self.marks = registry, Calls(), Marks()
        self.step = 0
        self.caller = Caller()
        self.births: Counter[tuple[Site, Phase, str]] = Counter()  # with their values
        self.peaks: deque[tuple[str, float]] = deque(maxlen=_MOST_PEAKS)
        self.state_names = WeakIdKeyDictionary()  # of an optimizer's tensors
        self.last_cast: Tensor | None = None  # non-finite values that this step made integers of
        self.healed: set[Origin] = set()
        self.mishaps: list[str] = []
        self._heal, self._focus = heal, focus
        self._sources = Sources(focus.extreme, self._label_of) if focus and focus.extreme else None
        self._before_forward = True
        self._untagged: tuple[list[Tensor], ForwardCall] | None = None
        self._hidden = HiddenNodes()
        self._last_number: Lineage = ()  # of the last non-finite value that left torch
        self._last_number_step = 0
        self._side_results = WeakIdKeyDictionary()  # the bad ones' calls, by storage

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
        self.step, self._before_forward = step, True
        self.last_cast, self._hidden = None, HiddenNodes()

    def begin_forward(self) -> None:
        if self._before_forward:
            self._before_forward = False
            self.peaks.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = op_of(func), kwargs or {}
        if not op.makes_values:
            return func(*args, **kwargs)
        if self._untagged:
            (results, forward), self._untagged = self._untagged, None
            for result in results:
                with suppress(RuntimeError):  # a view whose base has changed has no node to give
                    forward.attach(result)
        named = {**dict(zip(op.arguments, args, strict=False)), **kwargs} if op.written else {}
        written = [tensor for name in op.written for tensor in floats_in(named.get(name))]
        before = {
            id(tensor): tensor.clone()
            for name in op.written - op.unread
            for tensor in floats_in(named.get(name))
        }
        returned = func(*args, **kwargs)
        try:
            with internals.unobserved():
                self._inspect(op, kernel_call(func, args, kwargs), before, written, returned)
        except Exception as error:
            self.mishaps.append(f"{op.name}, with {describe(error)}")
        return returned

    def _inspect(
        self,
        op: Op,
        call: KernelCall,
        before: dict[int, Tensor],
        written: list[Tensor],
        returned: Any,
    ) -> None:
        args, results = [*call.args.values()], [*floats_in(returned)]
        has_graph = torch.is_grad_enabled() and any(t.requires_grad for t in floats_in(args))
        if self._sources:
            for tensor in written:
                if id(tensor) in before:
                    self._sources.stand_in(before[id(tensor)], tensor)
        self._hidden.attach_to_running()
        new_nodes, running = self._hidden.take_new(), self.calls.running
        is_hidden = bool(new_nodes and running and running.is_transformed)
        if has_graph or is_hidden:
            forward = self._expect_nodes(op, call, before, results)
            self._hidden.add(new_nodes if is_hidden else range(0), forward)
        if written:
            results = list({id(tensor): tensor for tensor in (*results, *written)}.values())
        if bad := [tensor for tensor in results if is_bad(tensor)]:
            self._account(op, call, before, results, bad)
        elif isinstance(returned, float) and not math.isfinite(returned):
            self._last_number = tuple(trail.coarse() for trail in self.marks.of(args[0]))
            self._last_number_step = self.step
        elif op.name == "to_copy" and not results and any(map(is_bad, floats_in(args))):
            self.last_cast = args[0]
        elif written and self.marks:
            self._unmark_overwritten(written)
        if self._sources:
            for result in filter(is_readable, [*tensors_in(returned), *written]):
                own = call_behind(result, op, call, before, results)
                self._sources.follow(op, _read_by(op, own), result, lambda: self._maker(op))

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
            forward = ForwardCall.running()
            site = forward.site if forward else site._replace(op=node.name())
        return site, "backward"

    def _expect_nodes(
        self, op: Op, call: KernelCall, before: dict[int, Tensor], results: list[Tensor]
    ) -> ForwardCall:
        # Autograd attaches this op's backward node only after we return. The next op tags it.
        forward = ForwardCall(self._site(op)[0], op.is_pointwise)
        if self._focus and _is_at(forward.site, self._focus.origin):
            names = [n for n, value in call.args.items() if getattr(value, "requires_grad", False)]
            as_given = call.mapped(lambda tensor: before.get(id(tensor), tensor))
            forward = forward._replace(
                call=None if op.written else replace(call, differentiated=tuple(names)),
                background=self._background(op, as_given, forward.site),
            )
        self._untagged = results, forward
        self.begin_forward()
        return forward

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
        moment = Moment(next_order(), self.step, phase, early, site, op.name)
        around = Surroundings(
            op,
            self.marks,
            {id(before[id(tensor)]): tensor for tensor in results if id(tensor) in before},
            # A number that outlasts its step may be a learning rate.
            self._last_number
            if self._last_number_step == self.step or phase == "optimizer"
            else (),
            self._workspaces(call, site) if phase == "backward" else set(),
            self.state_names.get,
            self.registry.name_of_weight,
            self._arguments,
        )
        accounts = [
            Accounting(result, op, call_behind(result, op, call, before, results), moment, around)
            for result in bad
        ]
        for account, (lineage, births) in [(each, each.settle()) for each in accounts]:
            result = account.result
            is_aside = result is not results[0] and op.allocates and not op.is_listwise
            if is_aside and phase != "backward":
                self._side_results[result.untyped_storage()] = site.call
            if births and self._focus and _is_at(site, self._focus.origin):
                lineage = self._with_background(lineage, births, account)
            self.marks.write(result, lineage)
            for birth in births:
                self._note(birth, result, is_aside)

    def _workspaces(self, call: KernelCall, site: Site) -> set[int]:
        """A kernel's second result that goes to its own derivative is its own affair.

        CTC keeps -inf there, and attention's logsumexp has padding that was never written.
        """
        sides = self._side_results
        tensors = filter(is_readable, call.tensors()) if sides else ()
        return {id(t) for t in tensors if sides.get(t.untyped_storage()) == site.call}

    def _with_background(self, lineage: Lineage, births: list[Birth], of: Accounting) -> Lineage:
        forward = ForwardCall.running() if of.moment.phase == "backward" else None
        background = (
            forward.background if forward else self._background(of.op, of.call, of.moment.site)
        )
        return tuple(
            replace(trail, birth=replace(trail.birth, background=background))
            if trail.birth in births
            else trail
            for trail in lineage
        )

    def _background(self, op: Op, call: KernelCall, site: Site) -> Background:
        arguments, operands = self._arguments(), _read_by(op, call)
        is_deep = site.is_in_library or site.op != op.name
        given = (arguments.given or arguments.own) if is_deep else []
        argument = operands[-1 if op.name == "div" else 0] if operands else None
        return Background(
            None if argument is None else arguments.label_of(argument),
            tuple(f"`{label}`: {described(tensor)}" for label, tensor in given[:_MOST_GIVEN]),
            self._sources.behind(operands, self._maker(op)) if self._sources else None,
        )

    def _arguments(self) -> Arguments:
        return arguments_of(None if internals.running_node() else self.calls.running, self.caller)

    def _label_of(self, tensor: Tensor) -> str | None:
        known = self.state_names.get(tensor) or self._arguments().label_of(tensor)
        return known or self.registry.name_of_weight(internals.base_of(tensor))

    def _maker(self, op: Op) -> str:
        site, phase = self._site(op)
        derivative = "the derivative of " * (phase == "backward")
        return f"{derivative}{site}" + (f" ({site.module})" if site.module else "")

    def _note(self, birth: Birth, result: Tensor, is_aside: bool) -> None:
        site = birth.site
        if birth.cause is not Cause.UNINITIALISED and not is_aside:
            self.births[site, birth.moment.phase, f"{birth.value:g}"] += 1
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


def _read_by(op: Op, call: KernelCall) -> Sequence[Tensor]:
    read = [value for name, value in {**call.args, **call.kwargs}.items() if name not in op.unread]
    return [tensor for value in read for tensor in tensors_in(value) if is_readable(tensor)]
