"""What there is to say of a step that fails compiled, and is finite when it is replayed eagerly."""

from dataclasses import replace

from ..core.diagnosis import Diagnosis

_FINDING = "The step is finite when it runs eagerly, with the same weights and batch. "
_KERNELS = (
    "Its compiled code draws no random numbers, so those are ruled out. That leaves the compiler, "
    "which reorders and fuses ops, unless the step reads state that a replay cannot put back."
)
_EITHER = (
    "Compiled code draws other random numbers, as for dropout, so the cause may be the run's own "
    "draw or the compiler. Neither is ruled out."
)
_FIND_THE_STAGE = (
    'Compile with backend="aot_eager". If the failure goes, Inductor\'s kernels make it; then '
    "leave out one module at a time with torch.compiler.disable."
)
_DRAW_ALIKE = (
    "Set torch._inductor.config.fallback_random = True, so that compiled code draws as eager code "
    "does, and run it again."
)


def finite_when_eager(watched: Diagnosis, draws: bool) -> Diagnosis:
    why, fix = (_EITHER, _DRAW_ALIKE) if draws else (_KERNELS, _FIND_THE_STAGE)
    return replace(watched, kind="finite when eager", mechanism=_FINDING + why, fix=fix)
