"""Reads formulas, ours and other tools', with two stacks: no `eval`, and no recursion."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import reduce
from typing import NoReturn

from shapewise.dims.expr.core import MAX_DEGREE, Dim, Size, symbol, terms_of, total
from shapewise.dims.expr.extremes import ceil_log2, extreme
from shapewise.dims.expr.order import never_negative
from shapewise.dims.expr.printer import MAX_DIGITS, NUMBER_LIMIT, PLAIN_NAME
from shapewise.dims.expr.ratio import Ratio
from shapewise.errors import LimitError, UsageError

MAX_PENDING = 1000  # open brackets and waiting operators; the deepest printable formula needs 600
MAX_EXPANSION = 200_000  # factors written while multiplying sums out

_TOKEN = re.compile(
    rf"\s*(?:(?P<number>[0-9]+(?:\.[0-9]+)?)|(?P<name>{PLAIN_NAME.pattern})(?P<call>\s*\()?"
    r"|`(?P<quoted>(?:[^`]|``)*+)`|(?P<sign>\*\*|//|\S))"
)
_PRECEDENCE = {"^": 1, "&": 2, "+": 3, "-": 3, "*": 4, "/": 4, "//": 4, "%": 4, "negate": 5, "**": 6}
_FUNCTIONS = {  # name: (the operation, its number of arguments or 0 for any)
    "max": ("^", 0),
    "min": ("&", 0),
    "mod": ("%", 2),
    "floordiv": ("//", 2),
    "ceiltoint": ("ceil/", 2),
    "floor": ("floor", 1),
    "ceil": ("ceil", 1),
    "ceiling": ("ceil", 1),
    "abs": ("abs", 1),
    "ceil_log2": ("ceil_log2", 1),
    "": ("", 1),  # plain brackets
}


def parse(text: str, symbols: Mapping[str, Size] | None = None) -> Size:
    """The size that a formula stands for. Without `symbols`, each name is a symbol of at least 1."""
    if symbols is not None and text in symbols:
        return symbols[text]
    return _Parser(text, symbols).read()


def _excerpt(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


class _Parser:
    def __init__(self, text: str, symbols: Mapping[str, Size] | None) -> None:
        self.text, self.symbols = text, symbols
        self.values: list[list[Ratio]] = []  # each a sum not yet taken, so that long sums take linear time
        self.pending: list[str] = []  # operators, and "(" for each entry of `calls`
        self.calls: list[tuple[str, int]] = []  # a function, and where its arguments start in `values`
        self.expansion = 0

    def read(self) -> Size:
        wants_value = True
        try:
            for token in _TOKEN.finditer(self.text.rstrip()):
                wants_value = self._operand(token) if wants_value else self._operator(token)
                if len(self.pending) > MAX_PENDING:
                    raise LimitError(f"{_excerpt(self.text)} nests too deeply")
            if wants_value:
                self._refuse("it ends where a number or a name should follow")
            self._unwind(0)
            if self.calls:
                self._refuse("a bracket is never closed")
            return self._whole(self._pop())
        except ZeroDivisionError:
            self._refuse("it divides by zero")

    def _refuse(self, reason: str) -> NoReturn:
        raise UsageError(f"cannot read the formula {_excerpt(self.text)}: {reason}") from None

    def _unexpected(self, token: re.Match[str]) -> NoReturn:
        found = token[0].lstrip()
        self._refuse(f"unexpected {_excerpt(found)} at column {token.end() - len(found) + 1}")

    def _operand(self, token: re.Match[str]) -> bool:
        """Take a token where a value should start. Returns whether one is still wanted."""
        if token["call"] or token["sign"] == "(":
            function = (token["name"] or "").lower()
            if function not in _FUNCTIONS:
                self._refuse(f"there is no function {_excerpt(token['name'])}")
            self.calls.append((function, len(self.values)))
            self.pending.append("(")
        elif token["sign"] == "-":
            self.pending.append("negate")
        elif token["sign"] is None:
            self.values.append([self._number(token["number"]) if token["number"] else self._name(token)])
        elif token["sign"] != "+":
            self._unexpected(token)
        return bool(token["call"] or token["sign"])

    def _operator(self, token: re.Match[str]) -> bool:
        """Take a token that follows a value. Returns whether another value is wanted."""
        sign = token["sign"]
        if sign in _PRECEDENCE:
            # Powers group to the right; a run of ^ or & waits too, to be taken in one step.
            self._unwind(_PRECEDENCE[sign] + (sign in ("**", "^", "&")))
            self.pending.append(sign)
        elif sign in (",", ")") and self.calls:
            self._unwind(0)
            if sign == ")":
                self._close()
        else:
            self._unexpected(token)
        return sign != ")"

    def _number(self, digits: str) -> Ratio:
        whole, _, decimals = digits.partition(".")
        if len(whole + decimals) > MAX_DIGITS:
            self._too_large()
        return Ratio.reduced(int(whole + decimals), 10 ** len(decimals))

    def _name(self, token: re.Match[str]) -> Ratio:
        name = token["name"] or token["quoted"].replace("``", "`")
        if self.symbols is None:
            return Ratio(symbol(name))
        if name not in self.symbols:
            known = ", ".join(map(_excerpt, self.symbols))
            listing = f"the symbols are {known}" if known else "there are no symbols"
            raise UsageError(f"unknown symbol {_excerpt(name)} in {_excerpt(self.text)}: {listing}")
        return Ratio(self.symbols[name])

    def _pop(self) -> Ratio:
        parts = self.values.pop()
        if len(parts) == 1:
            return parts[0]
        value = Ratio(total(part.numerator for part in parts if part.denominator == 1))
        for part in parts:
            if part.denominator != 1:
                value = self._binary("+", value, part)
        return value

    def _unwind(self, precedence: int) -> None:
        while self.pending and _PRECEDENCE.get(self.pending[-1], -1) >= precedence:
            sign, right = self.pending.pop(), self._pop()
            if sign == "negate":
                self.values.append([-right])
            elif sign in ("+", "-"):
                self.values[-1].append(right if sign == "+" else -right)
            elif sign in ("^", "&"):
                operands = [right, self._pop()]
                while self.pending[-1:] == [sign]:
                    self.pending.pop()
                    operands.append(self._pop())
                self.values.append([self._extreme(sign, operands)])
            else:
                self.values.append([self._binary(sign, self._pop(), right)])

    def _close(self) -> None:
        self.pending.pop()
        function, start = self.calls.pop()
        operation, wanted = _FUNCTIONS[function]
        count = len(self.values) - start
        if wanted and count != wanted:
            self._refuse(f"{function or 'a bracket'} takes {wanted} value{'s' * (wanted > 1)}, not {count}")
        arguments = [self._pop() for _ in range(count)][::-1]
        if wanted == 1:
            result = _UNARY[operation](*arguments)
        elif wanted == 2:
            result = self._binary(operation, *arguments)
        else:
            result = self._extreme(operation, arguments)
        self.values.append([result])

    def _extreme(self, sign: str, operands: list[Ratio]) -> Ratio:
        if not all(never_negative(operand.denominator) for operand in operands):
            self._refuse("min and max need fractions whose divisors are positive")
        if all(operand.denominator == 1 for operand in operands):
            return Ratio(extreme(1 if sign == "^" else -1, tuple(operand.numerator for operand in operands)))
        return reduce(lambda left, right: self._binary(sign, left, right), operands)

    def _binary(self, sign: str, left: Ratio, right: Ratio) -> Ratio:
        if sign == "**":
            return self._power(left, self._whole(right))
        if sign != "//" or left.denominator != 1 or right.denominator != 1:
            self._charge(left, right)
        result = _BINARY[sign](left, right)
        if max(map(abs, _coefficients(result))) >= NUMBER_LIMIT:
            self._too_large()
        return result

    def _charge(self, left: Ratio, right: Ratio) -> None:
        first, second = ([*terms_of(x.numerator), *filter(None, terms_of(x.denominator))] for x in (left, right))
        if len(first) > 1 and len(second) > 1:
            self.expansion += len(first) * len(second) * (1 + max(map(len, first + second)))
            if self.expansion > MAX_EXPANSION:
                raise LimitError(f"{_excerpt(self.text)} has too many terms when multiplied out")

    def _power(self, base: Ratio, exponent: Size) -> Ratio:
        if isinstance(exponent, Dim):
            self._refuse("an exponent must be a number")
        if abs(exponent) > MAX_DEGREE:
            raise LimitError(f"{_excerpt(self.text)} has an exponent above {MAX_DEGREE}")
        result = Ratio(1)
        for _ in range(abs(exponent)):
            result = self._binary("*" if exponent > 0 else "/", result, base)
        return result

    def _whole(self, value: Ratio) -> Size:
        if value.denominator != 1:
            self._refuse("a division does not come out whole; write // or put it inside floor or ceiling")
        return value.numerator

    def _too_large(self) -> NoReturn:
        raise LimitError(f"{_excerpt(self.text)} has a number of more than {MAX_DIGITS:,} digits")


def _coefficients(value: Ratio) -> list[int]:
    return [*terms_of(value.numerator).values(), *terms_of(value.denominator).values()]


def _crossed(left: Ratio, right: Ratio) -> Ratio:
    """left/right as it stands. Its denominator may be negative, which rounding allows for."""
    if right.numerator == 0:
        raise ZeroDivisionError
    return Ratio(left.numerator * right.denominator, left.denominator * right.numerator)


def _divide(left: Ratio, right: Ratio) -> Ratio:
    quotient = _crossed(left, right)
    sign = -1 if never_negative(-quotient.denominator) else 1
    return Ratio.reduced(sign * quotient.numerator, sign * quotient.denominator)


_UNARY: dict[str, Callable[[Ratio], Ratio]] = {
    "": lambda x: x,
    "floor": lambda x: Ratio(x.floor()),
    "ceil": lambda x: Ratio(x.ceil()),
    "ceil_log2": lambda x: Ratio(ceil_log2(x.ceil())),
    "abs": lambda x: Ratio(abs(x.numerator), abs(x.denominator)),
}
_BINARY: dict[str, Callable[[Ratio, Ratio], Ratio]] = {
    "+": Ratio.__add__,
    "*": Ratio.__mul__,
    "/": _divide,
    "//": lambda x, y: Ratio(_crossed(x, y).floor()),
    "ceil/": lambda x, y: Ratio(_crossed(x, y).ceil()),
    "%": lambda x, y: x - y * Ratio(_crossed(x, y).floor()),
    "^": Ratio.maximum,
    "&": Ratio.minimum,
}
