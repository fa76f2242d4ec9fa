"""The op that one node of the tree stands for, under one name for all its spellings."""

import ast
import math
from dataclasses import dataclass, field

from torch import Tensor

from . import flow
from .source import Source

OPAQUE = "?"

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "logical_and",
    ast.BitOr: "logical_or",
    ast.USub: "neg",
    ast.Invert: "logical_not",
}
_SYNONYMS = {
    "clip": "clamp",
    "expit": "sigmoid",
    "negative": "neg",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "absolute": "abs",
    "arccos": "acos",
    "arcsin": "asin",
    "arctanh": "atanh",
    "arccosh": "acosh",
    "mm": "matmul",
    "bmm": "matmul",
    "arctan2": "atan2",
    "vector_norm": "norm",
}
# Modules that only call a function, with the names of their own positional arguments.
_MODULES = {
    "Softmax": ("softmax", ["dim"]),
    "LogSoftmax": ("log_softmax", ["dim"]),
    "Sigmoid": ("sigmoid", []),
    "Tanh": ("tanh", []),
    "ReLU": ("relu", []),
}
_INFINITIES = {f"{module}.inf" for module in ("math", "torch", "numpy")}
_PURE_BUILT_INS = {"len", "float", "int", "range", "min", "max", "abs"}
_RANDOM = "rand", "dropout", "bernoulli", "multinomial", "normal", "poisson", "gumbel", "empty"


@dataclass(frozen=True)
class Operation:
    op: str
    args: tuple[ast.AST, ...] = ()
    keywords: dict[str, ast.expr] = field(default_factory=dict)
    value: float | None = None
    is_pure: bool = True  # to compute it again, or later, changes nothing


def operation_of(source: Source, node: ast.AST) -> Operation:
    if (value := _number(source, node)) is not None:
        return Operation("number", value=value)
    match node:
        case ast.BinOp(left, op, right) | ast.AugAssign(left, op, right) if type(op) in _OPERATORS:
            return Operation(_OPERATORS[type(op)], (left, right))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return Operation(_OPERATORS[type(sign)], (operand,))
        case ast.Compare(left, _, [right]):
            return Operation("compare", (left, right))
        case ast.Subscript(tensor, index):
            return Operation("index", (tensor, index))
        case ast.List(items) | ast.Tuple(items):
            return Operation("list", tuple(items))
        case ast.Attribute(tensor, "T" | "mT" | "shape" | "dtype" | "device" | "values" as name):
            return Operation(name, (tensor,))
        case ast.Call():
            return _of_call(source, node)
    return Operation(OPAQUE)


def _number(source: Source, node: ast.AST) -> float | None:
    match node:
        case ast.Constant(int() | float() as value):
            return value
        case ast.UnaryOp(ast.USub(), operand) if (size := _number(source, operand)) is not None:
            return -size
        case ast.Call(ast.Name("float"), [ast.Constant(str(text))]) if "inf" in text.lower():
            return -math.inf if "-" in text else math.inf
    return math.inf if source.full_name(node) in _INFINITIES else None


def _of_call(source: Source, call: ast.Call) -> Operation:
    keywords = {each.arg: each.value for each in call.keywords if each.arg}
    args: list[ast.AST] = [*call.args]
    unknown = Operation("call", tuple(args), keywords, is_pure=False)
    if len(keywords) < len(call.keywords) or any(isinstance(a, ast.Starred) for a in args):
        return unknown
    full_name = source.full_name(call.func) or ""
    made = flow.definition(source, call.func) or call.func
    if isinstance(made, ast.Call):  # a module
        kind = (source.full_name(made.func) or "").removeprefix("torch.nn.")
        if kind not in _MODULES:
            return unknown
        name, positional = _MODULES[kind]
        settings = {each.arg: each.value for each in made.keywords if each.arg == "dim"}
        return Operation(
            name, tuple(args), dict(zip(positional, made.args, strict=False)) | settings
        )
    if full_name.startswith("math."):
        return Operation("math", tuple(args))
    if full_name.startswith("torch."):
        name = full_name.rpartition(".")[2]
        args = [keywords.pop("input"), *args] if "input" in keywords else args
    elif isinstance(call.func, ast.Name) and call.func.id in _PURE_BUILT_INS - source.variables:
        name = call.func.id if call.func.id in ("len", "abs") else "built-in"
    elif _is_tensor_method(source, call.func):
        assert isinstance(call.func, ast.Attribute)
        name = call.func.attr
        args.insert(name == "where", call.func.value)
    else:
        return unknown
    is_pure = not (flow.is_in_place(name) or name[0].isupper() or name.startswith(_RANDOM))
    name = name.removesuffix("_")
    return Operation(_SYNONYMS.get(name, name), tuple(args), keywords, is_pure=is_pure)


def _is_tensor_method(source: Source, function: ast.expr) -> bool:
    if not isinstance(function, ast.Attribute) or source.full_name(function):
        return False
    is_module = ast.unparse(function.value) == "self" or source.seen(function)
    return hasattr(Tensor, function.attr) and not is_module
