"""The running op and its operands, in the user's terms."""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..core.diagnosis import Phase
from ..instrument import internals
from ..instrument.registry import ModuleRegistry
from ..instrument.roles import Role
from .arguments import Arguments, arguments_of
from .calls import Calls
from .forward_calls import ForwardCall
from .ops import Op
from .sites import Caller, Site, site_of


class Locator:
    def __init__(self, registry: ModuleRegistry) -> None:
        self.registry, self.calls = registry, Calls()
        self.caller = Caller()  # of the call that is being replayed
        self.state_names = WeakIdKeyDictionary()  # of an optimizer's tensors

    def site(self, op: Op) -> tuple[Site, Phase]:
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

    def arguments(self) -> Arguments:
        return arguments_of(None if internals.running_node() else self.calls.running, self.caller)

    def label_of(self, tensor: Tensor) -> str | None:
        known = self.state_names.get(tensor) or self.arguments().label_of(tensor)
        return known or self.registry.name_of_weight(internals.base_of(tensor))
