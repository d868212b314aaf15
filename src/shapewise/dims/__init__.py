"""Integer expressions over named sizes. Nothing here knows about ONNX."""

# isort: off
# `core` comes first: it imports the modules behind Dim's operators once Dim exists.
from shapewise.dims.core import Dim, Size, product, symbol, symbols_of, total

# isort: on
from shapewise.dims.conditions import Condition
from shapewise.dims.division import ceil_divide, exact_quotient
from shapewise.dims.extremes import maximum, minimum
from shapewise.dims.order import at_least, equal
from shapewise.dims.parser import parse
from shapewise.dims.ratio import Ratio
from shapewise.dims.relations import Relation, eq, ge, gt, le, lt, ne
from shapewise.dims.search import examples, nearest
from shapewise.dims.simplification import first_contradiction, simplify
from shapewise.dims.substitution import Substitution

__all__ = [
    "Condition",
    "Dim",
    "Ratio",
    "Relation",
    "Size",
    "Substitution",
    "at_least",
    "ceil_divide",
    "eq",
    "equal",
    "exact_quotient",
    "examples",
    "first_contradiction",
    "ge",
    "gt",
    "le",
    "lt",
    "maximum",
    "minimum",
    "ne",
    "nearest",
    "parse",
    "product",
    "simplify",
    "symbol",
    "symbols_of",
    "total",
]
