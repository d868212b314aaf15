"""Where float rounding moves a size: `math.ceil(n * 0.07)` is 8 at n=100, and its formula in fractions is 7."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache, reduce
from typing import Any

from shapewise.torch.expressions import fraction_of

_ORDINARY = 2048  # each symbol is tried at every size up to this
_STRIDES = 1, 1031, 613, 1543  # odd, so that each symbol goes through those sizes in an order of its own
_OF_FLOATS = "Float", "TrueDiv"  # an expression without these is in integers
_BY_NAMES: dict[str, Callable[..., Any]] = {
    "Integer Identity ToFloat": operator.pos,
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "Rational": Fraction,
    "FloorDiv CleanDiv": operator.floordiv,
    "Mod PythonMod": operator.mod,
    "Pow PowByNatural": operator.pow,
    "Max": max,
    "Min": min,
    "Abs": abs,
    "floor FloorToInt": math.floor,
    "ceiling CeilToInt": math.ceil,
    "TruncToInt": math.trunc,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "Not": operator.not_,
    "And": lambda *parts: all(parts),
    "Or": lambda *parts: any(parts),
}
_FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
_Columns = Mapping[str, Sequence[int]]  # for each of torch's symbols, its size in each sample


@lru_cache(1024)
def exact_where(text: str) -> tuple[str, ...] | None:
    """Conditions under which floats give what fractions do. None where no such conditions are found.

    The expression and the conditions are sympy reprs. There are no conditions if the two agree at all ordinary sizes.
    """
    if not any(mark in text for mark in _OF_FLOATS):
        return ()
    try:
        tree = ast.parse(text, mode="eval").body
        columns = _samples(tree)
        rounded, exact = (_values(tree, columns, is_exact) for is_exact in (False, True))
        moved = [at for at in range(_ORDINARY) if rounded[at] != exact[at]]
        if not moved:
            return ()
        conditions = tuple(dict.fromkeys(_not_whole(tree)))
        holding = [_values(ast.parse(each, mode="eval").body, columns, True) for each in conditions]
    except (SyntaxError, LookupError, TypeError, ValueError, RecursionError):
        return ()  # it has no formula that could be wrong
    return None if any(all(each[at] for each in holding) for at in moved) else conditions


def in_floats(text: str, sizes: Mapping[str, int]) -> int | None:
    """A size as Python computes it, given each of torch's symbols. None where it divides by 0."""
    columns = {name: [size] for name, size in sizes.items()}
    size: int | None = _values(ast.parse(text, mode="eval").body, columns, False)[0]
    return size


def _samples(tree: ast.expr) -> _Columns:
    names = sorted({name for each in ast.walk(tree) if (name := _symbol_of(each))})
    strides = (_STRIDES[at % len(_STRIDES)] + 2 * (at // len(_STRIDES)) for at in range(len(names)))
    return {name: [at * stride % _ORDINARY + 1 for at in range(_ORDINARY)] for name, stride in zip(names, strides)}


def _not_whole(tree: ast.expr) -> Iterator[str]:
    """An error in the last bit of `0.07 * n` shows only where that is a whole number, so where `n % 100 == 0`."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("Mul"), [ast.Call(ast.Name("Float"), [ast.Constant(str(written))]), other]):
                if (fraction := fraction_of(float(written))) != float(written):
                    match other:
                        case ast.Call(ast.Name("ToFloat"), [whole]):
                            other = whole
                    yield f"Unequality(Mod({ast.unparse(other)}, Integer({fraction.denominator})), Integer(0))"


def _symbol_of(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return name
    return None


def _values(node: ast.expr, columns: _Columns, is_exact: bool) -> Sequence[Any]:
    """In each sample, as Python computes it or in fractions. None where it divides by 0."""
    if name := _symbol_of(node):
        return columns[name]
    count = max(map(len, columns.values()), default=_ORDINARY)
    match node:
        case ast.Constant(int(number)):
            return [number] * count
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return [-number] * count
        case ast.Call(ast.Name("Float"), [ast.Constant(str(written))]):
            return [fraction_of(float(written)) if is_exact else float(written)] * count
        case ast.Call(ast.Name(name), operands):
            divide = Fraction if is_exact else operator.truediv
            function = divide if name in ("IntTrueDiv", "FloatTrueDiv") else _FUNCTIONS[name]
            return [_applied(function, row) for row in zip(*(_values(each, columns, is_exact) for each in operands))]
    raise ValueError("not an expression")


def _applied(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    try:
        return None if any(each is None for each in operands) else function(*operands)
    except ArithmeticError:
        return None
