"""An origin's element and operands, in the words that a user has for them."""

from ..core.diagnosis import Element
from .births import Birth, Operand
from .values import dtype_name

_MOST_SHOWN = 5
_PRODUCT = {"self": "first factor", "other": "second factor"}
_MATRICES = {"self": "left matrix", "mat2": "right matrix"}
_ROLES = {
    "div": {"self": "dividend", "other": "divisor"},
    "reciprocal": {"self": "divisor"},
    "pow": {"self": "base"},
    "mul": _PRODUCT,
    "xlogy": {"self": "factor", "other": "argument of log"},
    "add": {"self": "first term", "other": "second term"},
    "sub": {"self": "first term", "other": "term subtracted"},
    "addcdiv": {"self": "start", "tensor1": "dividend", "tensor2": "divisor", "value": "step size"},
    "addcmul": {"self": "start", "tensor1": "first factor", "tensor2": "second factor"},
    "lerp": {"self": "start"},
    "mm": _MATRICES,
    "bmm": _MATRICES,
    "addmm": {"self": "bias", "mat1": "input", "mat2": "weight"},
    "baddbmm": {"self": "bias", "batch1": "left matrix", "batch2": "right matrix"},
}
_USUAL_ROLES = {"self": "input", "other": "second input", "src": "input", "alpha": "factor"}


def element_of(birth: Birth) -> Element:
    roles = _USUAL_ROLES | _ROLES.get(birth.moment.kernel, {})
    shown = [_shown(f"forward {operand.name}", operand) for operand in birth.saved]
    shown += [_shown(roles.get(each.name, each.name), each) for each in birth.operands]
    whole = birth.whole
    return Element(
        birth.index,
        f"{birth.value:g}",
        dtype_name(whole.dtype),
        whole.shape,
        whole.bad,
        birth.rows,
        () if birth.outside else tuple(shown[:_MOST_SHOWN]),
    )


def _shown(role: str, operand: Operand) -> str:
    name = f"{role} `{operand.label}`" if operand.label and operand.label != role else role
    if operand.value is None:
        return f"{name}: {operand.whole}"
    dtype = f" ({dtype_name(operand.whole.dtype)})" if operand.whole else ""
    return f"{name} = {operand.value:.9g}{dtype}"
