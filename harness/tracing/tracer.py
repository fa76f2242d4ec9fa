"""The tracer: it looks at the result of every op, and marks the non-finite ones."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..core.diagnosis import Origin
from ..instrument import internals
from ..instrument.registry import ModuleRegistry
from .births import Birth, Cause, Moment
from .calls import Calls
from .lineage import Lineage, Marks
from .ops import Op, Operands, floats_in, is_bad, op_of
from .propagation import account_for
from .sites import Site, site_of

_SITE = "nan-harness site"  # the key of a backward node's forward call, in its metadata
_HEALED_INFINITY = 1e4  # fits float16, and still works as a mask
_MOST_PEAKS = 256
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "pow", "addcmul", "addcdiv", "lerp"}


class Tracer(internals.DispatchMode):
    """Traces between `start` and `stop`, and changes no value unless asked to `heal` an origin."""

    def __init__(self, registry: ModuleRegistry, heal: Origin | None = None) -> None:
        super().__init__()
        self.registry, self.calls, self.marks = registry, Calls(), Marks()
        self.step = 0
        self.births: Counter[tuple[Site, str]] = Counter()  # by site and value, lately
        self.peaks: deque[tuple[str, float]] = deque(maxlen=_MOST_PEAKS)
        self.last_cast: Tensor | None = None  # non-finite values that this step made integers of
        self._heal = heal
        self._order = itertools.count()
        self._before_forward = True
        self._untagged: tuple[list[Tensor], Site] | None = None
        self._last_number: Lineage = ()  # of the last non-finite value that left torch
        self._active: ExitStack | None = None
        self._is_muted = False

    def start(self) -> None:
        if self._active is None:
            self._active = ExitStack()
            self._active.enter_context(self.calls)
            self._active.enter_context(self)
            self._active.enter_context(nn.modules.module.register_module_forward_hook(self._peak))

    def stop(self) -> None:
        if self._active is not None:
            self._active.close()
            self._active = self._untagged = None

    @property
    def is_tracing(self) -> bool:
        return self._active is not None

    def begin_step(self, step: int) -> None:
        self.step, self._before_forward, self._last_number = step, True, ()
        self.last_cast = None

    def begin_forward(self) -> None:
        self._before_forward = False
        self.peaks.clear()

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For the engine's own ops."""
        was_muted, self._is_muted = self._is_muted, True
        try:
            yield
        finally:
            self._is_muted = was_muted

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = op_of(func), kwargs or {}
        if self._is_muted or not op.makes_values:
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
            self._expect_nodes(results, op)
        if written:
            results = list({id(tensor): tensor for tensor in (*results, *written)}.values())
        if bad := [tensor for tensor in results if is_bad(tensor)]:
            named = {**dict(zip(op.arguments, args, strict=False)), **kwargs}
            self._account(op, named, before, results, bad)
        elif isinstance(returned, float) and not math.isfinite(returned):
            self._last_number = self.marks.of(args[0])
        elif op.name == "to_copy" and not results and any(map(is_bad, floats_in(args))):
            self.last_cast = args[0]
        elif written and self.marks:
            self._unmark_overwritten(written)
        return returned

    def _site(self, op: Op) -> tuple[Site, str]:
        """The call that is responsible for the running op, and its phase."""
        node = internals.running_node()
        site = site_of(op.name if node else self.calls.name() or op.name, self.registry)
        if node is None or site.context == "recomputation":
            if site.context == "data" and site.module is None:
                return site, "data"
            return site, "optimizer" if site.context == "optimizer" else "forward"
        if site.place is None:  # torch's own derivative, and no hook or custom Function
            site = internals.metadata_of(node).get(_SITE) or site._replace(op=node.name())
        return site, "backward"

    def _expect_nodes(self, results: list[Tensor], op: Op) -> None:
        # Autograd attaches this op's backward node only after we return. The next op tags it.
        self._untagged = results, self._site(op)[0]
        if self._before_forward:
            self.begin_forward()

    def _tag_nodes(self) -> None:
        assert self._untagged
        (results, site), self._untagged = self._untagged, None
        for result in results:
            if node := internals.base_of(result).grad_fn:
                internals.metadata_of(node).setdefault(_SITE, site)

    def _account(
        self,
        op: Op,
        named: dict[str, Any],
        before: dict[int, Tensor],
        results: list[Tensor],
        bad: list[Tensor],
    ) -> None:
        site, phase = self._site(op)
        if site.context == "checking":
            return
        early = self._before_forward and site.module is None and phase != "backward"
        if early and phase == "forward" and self.step == 0:
            phase = "data"
        moment = Moment(next(self._order), self.step, phase, early, site, op.name)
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
            operands = _operands(op, named, before, result, results)
            accounts.append(account_for(result, op, operands, moment, lineage_of, _forward_values))
        for result, (lineage, births) in zip(bad, accounts, strict=True):
            self.marks.write(result, lineage)
            for birth in births:
                self._note(birth, result)

    def _note(self, birth: Birth, result: Tensor) -> None:
        site, heal = birth.moment.site, self._heal
        if birth.cause is not Cause.UNINITIALISED:
            self.births[site, birth.element.value] += 1
        if heal and site.place and (site.op, str(site.place)) == (heal.op, heal.site):
            result.nan_to_num_(0.0, _HEALED_INFINITY, -_HEALED_INFINITY)

    def _unmark_overwritten(self, written: list[Tensor]) -> None:
        for tensor in written:
            if self.marks.of(tensor) and not is_bad(internals.base_of(tensor)):
                self.marks.clear(tensor)

    def _peak(self, module: nn.Module, _: object, output: Any) -> None:
        has_overflowed = self.peaks and not math.isfinite(self.peaks[-1][1])
        if has_overflowed or next(module.children(), None) is not None or internals.running_node():
            return
        with self.muted():
            tensor = next(floats_in(output), None)
            # Under vmap, a value cannot be read.
            if tensor is not None and tensor.numel() and not internals.is_transformed(tensor):
                self.peaks.append(
                    (self.registry.name_of(module), tensor.detach().abs().max().item())
                )


def _operands(
    op: Op, named: dict[str, Any], before: dict[int, Tensor], result: Tensor, results: list[Tensor]
) -> Operands:
    """What `result` was computed from, as it was before the op ran."""
    lists = [value for value in named.values() if isinstance(value, list | tuple)]
    member = next((i for items in (*lists, results) for i, t in enumerate(items) if t is result), 0)
    operands: Operands = []
    for name, value in named.items():
        if name in op.unread:
            continue
        if isinstance(value, list | tuple):
            items = value[member : member + 1] if op.is_listwise else value
        else:
            items = [value]
        for item in items:
            stored = next(floats_in(item), item)
            operands.append((name, before.get(id(stored), stored)))
    return operands


def _forward_values() -> Operands:
    """In a backward pass, the values of the forward call that is being differentiated."""
    node = internals.running_node()
    saved = internals.saved_tensors(node, ["self", "result"]) if node else {}
    labels = {"self": "forward input", "result": "forward result"}
    return [(labels[name], t) for name, value in saved.items() for t in floats_in(value)]
