"""Integer expressions over named sizes. Nothing here knows about ONNX."""

# isort: off
# `core` comes first: it imports the modules behind Dim's operators once Dim exists.
from shapewise.dims.expr.core import Dim, Size, product, symbol, symbols_of, total

# isort: on
from shapewise.dims.expr.division import ceil_divide, exact_quotient
from shapewise.dims.expr.extremes import ceil_log2, maximum, minimum
from shapewise.dims.expr.order import at_least, equal
from shapewise.dims.expr.parser import parse
from shapewise.dims.expr.ratio import Ratio
from shapewise.dims.expr.substitution import Substitution
from shapewise.dims.pickles import unpickle_dim
from shapewise.dims.solver.conditions import Condition
from shapewise.dims.solver.relations import Relation, eq, ge, gt, le, lt, ne
from shapewise.dims.solver.search import examples, nearest
from shapewise.dims.solver.simplification import first_contradiction, simplify

__all__ = [
    "Condition",
    "Dim",
    "Ratio",
    "Relation",
    "Size",
    "Substitution",
    "at_least",
    "ceil_divide",
    "ceil_log2",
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
    "unpickle_dim",
]
