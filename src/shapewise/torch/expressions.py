"""Reads the expressions that torch writes, sympy reprs and Python guards alike. Nothing is evaluated."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import TypeVar

from shapewise.dims import Relation, Size, eq, ge, gt, le, lt, ne, parse
from shapewise.dims.expr.printer import in_backticks
from shapewise.errors import LimitError
from shapewise.io.trace_cache.faults import note_error
from shapewise.opkit.trace import Clause

Read = TypeVar("Read")

_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**"}
# What to write before a function's arguments, and between them.
_FORMS = {
    name: form
    for names, form in {
        "Add Integer Identity ToFloat sym_float float": ("", "+"),
        "Mul": ("", "*"),
        "Rational IntTrueDiv FloatTrueDiv": ("", "/"),
        "FloorDiv CleanDiv": ("", "//"),
        "Mod PythonMod": ("", "%"),
        "Pow PowByNatural FloatPow": ("", "**"),
        "Max max sym_max": ("max", ","),
        "Min min sym_min": ("min", ","),
        "Abs abs": ("abs", ","),
        "floor FloorToInt": ("floor", ","),
        "ceil ceiling CeilToInt": ("ceil", ","),
        "CeilDiv": ("ceil", "/"),
    }.items()
    for name in names.split()
}
_TO_FLOAT = ("ToFloat", "sym_float", "float")
_TRUNCATIONS = ("TruncToInt", "trunc", "sym_int", "int")
_RELATIONS: dict[str, Callable[[Size, Size], Relation]] = {
    name: relation
    for names, relation in {
        "Eq Equality": eq,
        "NotEq Unequality": ne,
        "LtE LessThan": le,
        "Lt StrictLessThan": lt,
        "GtE GreaterThan": ge,
        "Gt StrictGreaterThan": gt,
    }.items()
    for name in names.split()
}
_ROUNDINGS: dict[Callable[[Size, Size], Relation], str] = {le: "ceil", gt: "ceil", lt: "floor", ge: "floor"}
_LARGEST_DIVISOR = 10**6  # of the fraction that a float stands for
_MAX_CLAUSES = 256
_UNREADABLE = (
    SyntaxError,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    RecursionError,
    MemoryError,
    LimitError,
)


class Expressions:
    """Each method gives None for what has no formula here: an unknown function, or a name without a meaning."""

    def __init__(self, meanings: Mapping[str, Size]) -> None:
        """`meanings` holds torch's symbols, and under `axis_key` the axes that guards speak of."""
        self._meanings = meanings
        self.used_floats = False

    def size(self, text: str) -> Size | None:
        return _attempt(self._size, text)

    def stride(self, text: str) -> Size | None:
        """As for a tensor that is not empty: torch writes max(1,n) for each size n in a stride."""
        return self.size(text.replace("Max(Integer(1), ", "Max("))

    def condition(self, text: str) -> list[Clause] | None:
        """Clauses, all of which hold."""
        return _attempt(self._clauses, text)

    def _size(self, node: ast.expr) -> Size:
        return parse(self._formula(node), self._meanings)

    def _formula(self, node: ast.expr) -> str:
        """The expression in our own syntax, whose parser keeps to limits."""
        match node:
            case ast.Constant(int(number)):
                return f"({int(number)})"
            case ast.Constant(float(written)) | ast.Call(ast.Name("Float"), [ast.Constant(str(written))]):
                self.used_floats = True
                return f"({fraction_of(float(written))})"
            case ast.Name(name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
                return _quoted(name)
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size"), []), ast.Constant(int(axis))):
                return _quoted(axis_key(_path(tensor), axis))
            case ast.Subscript():
                return _quoted(axis_key(_path(node), None))
            case ast.UnaryOp(ast.USub(), operand):
                return f"(-{self._formula(operand)})"
            case ast.BinOp(left, sign, right):
                return f"({self._formula(left)}{_SIGNS[type(sign)]}{self._formula(right)})"
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), [operand]) if name in _TRUNCATIONS:
                inner = self._formula(operand)
                return f"(max(floor{inner},0)+min(ceil{inner},0))"
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
                function, between = _FORMS[name]
                self.used_floats |= name in _TO_FLOAT
                return f"({function}({between.join(map(self._formula, operands))}))"
        raise ValueError("not a size")

    def _clauses(self, node: ast.expr, negated: bool = False) -> list[Clause]:
        match node:
            case ast.Name("true" | "false" as truth) | ast.Constant(True | False as truth):
                return [] if (truth in ("true", True)) != negated else [(eq(0, 1),)]
            case ast.UnaryOp(ast.Not(), operand) | ast.Call(ast.Name("Not"), [operand]):
                return self._clauses(operand, not negated)
            case ast.BoolOp(word, parts):
                return self._joined(parts, isinstance(word, ast.And), negated)
            case ast.Call(ast.Name("And" | "Or" as name), parts):
                return self._joined(parts, name == "And", negated)
            case ast.Compare(left, [ast.Eq()], [right]) | ast.Call(ast.Name("Equality"), [left, right]) if (
                not negated and (square := _under_whole_root(left))
            ):  # int(n ** 0.5) == 8  ->  64 <= n < 81
                size, side = self._size(square), self._size(right)
                return [(ge(size, side * side),), (lt(size, (side + 1) * (side + 1)),)]
            case ast.Compare(left, [sign], [right]):
                relation = self._relation(type(sign).__name__, left, right)
            case ast.Compare(left, signs, rights):
                links = [ast.Compare(a, [sign], [b]) for a, sign, b in zip([left, *rights], signs, rights)]
                return self._joined([*links], True, negated)
            case ast.Call(ast.Name(name), [left, right]):
                relation = self._relation(name, left, right)
            case _:
                raise ValueError("not a condition")
        return [(relation.negated() if negated else relation,)]

    def _relation(self, name: str, left: ast.expr, right: ast.expr) -> Relation:
        relation = _RELATIONS[name]
        try:
            return relation(self._size(left), self._size(right))
        except ValueError:  # fractions, as in h / w > 1.5, are ordered by their rounded difference
            rounding = _ROUNDINGS[relation]
            return relation(parse(f"{rounding}({self._formula(left)}-{self._formula(right)})", self._meanings), 0)

    def _joined(self, parts: list[ast.expr], is_and: bool, negated: bool) -> list[Clause]:
        each = [self._clauses(part, negated) for part in parts]
        if is_and != negated:
            return [clause for clauses in each for clause in clauses]
        either: list[Clause] = [()]
        for clauses in each:
            if len(either) * len(clauses) > _MAX_CLAUSES:
                raise ValueError("too many alternatives")
            either = [old + new for old in either for new in clauses]
        return either


def _under_whole_root(node: ast.expr) -> ast.expr | None:
    """The n of int(sqrt(n)), in any of torch's spellings."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), [root]) if name in (
            *_TRUNCATIONS,
            "floor",
            "FloorToInt",
        ):
            match root:
                case ast.Call(ast.Name(name) | ast.Attribute(_, name), [square]) if name.endswith("sqrt"):
                    return square
                case ast.BinOp(square, ast.Pow(), ast.Constant(0.5)):
                    return square
                case ast.Call(ast.Name("FloatPow"), [square, ast.Call(ast.Name("Float"), [ast.Constant("0.5")])]):
                    return square
    return None


def fraction_of(number: float) -> Fraction:
    """What a float in a module's code stands for: 0.7 is 7/10."""
    return Fraction(number).limit_denominator(_LARGEST_DIVISOR)


def axis_key(path: str, axis: int | None) -> str:
    """The name of an input's axis, or of an input that is itself a number."""
    return f"{path}[{'' if axis is None else axis}]"


def _attempt(read: Callable[[ast.expr], Read], text: str) -> Read | None:
    try:
        return read(ast.parse(text, mode="eval").body)
    except _UNREADABLE as error:
        note_error(error)
        return None


def _quoted(name: str) -> str:
    return f"({in_backticks(name)})"


def _path(node: ast.expr) -> str:
    """`L['cache'][0].keys` is cache_0_keys."""
    match node:
        case ast.Subscript(ast.Name("L"), ast.Constant(key)):
            return str(key)
        case ast.Subscript(inner, ast.Constant(key)) | ast.Attribute(inner, key):
            return f"{_path(inner)}_{key!s}"
    raise ValueError("not an input")
