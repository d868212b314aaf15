"""Readings: formulas in the freed sizes that could have made a constant. 15 may be `seq-1`, 0.25 `1/sqrt(seq)`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import partial
from itertools import combinations
from itertools import product as every_pair
from operator import add
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from shapewise.dims import Size, product, symbols_of
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.reshaping.factors import Factor

SMALL = 3  # numbers up to this, and their reciprocals, occur in every model
FLOAT_TOLERANCE = 2.5e-7  # two roundings to float32
_PIXELS = 255
_CONSTANTS = (
    math.pi,
    math.pi**0.5,
    (2 / math.pi) ** 0.5,
    math.tau**0.5,
    math.pi / 180,
    math.e,
    math.log(2),
    math.log(10),
)
_FEW = 8  # a multiple up to this is plausible even where it matches no fixed width


class Nearness(IntEnum):
    SAME = 0  # the size itself
    NEAR = 1  # such as n-1, n/2 and sqrt(n)
    FAR = 2
    ANY = 3  # a formula that fits any number, such as the size plus an offset


class Reading(NamedTuple):
    """factor * function(size) / divisor, or the factor over that where it is `inverted`."""

    size: Size
    nearness: Nearness = Nearness.SAME
    factor: float = 1
    function: str = ""  # "Sqrt" or "Log"
    inverted: bool = False
    divisor: Size = 1

    @property
    def symbols(self) -> frozenset[str]:
        return symbols_of(self.size) | symbols_of(self.divisor)

    @property
    def is_whole(self) -> bool:
        return self == Reading(self.size, self.nearness)

    def negated(self) -> Reading:
        return self._replace(size=-self.size) if self.is_whole else self._replace(factor=-self.factor)

    def __str__(self) -> str:
        if self.is_whole:
            return str(self.size)
        text = f"{self.function.lower()}({self.size})" if self.function else _enclosed(self.size)
        text += f"/{_enclosed(self.divisor)}" if self.divisor != 1 else ""
        if self.inverted:
            return f"{self.factor:g}/{text}"
        return text if self.factor == 1 else f"{self.factor:g}*{text}"

    def written(self, editor: Editor, size: Callable[[Size], ir.Value], dtype: int) -> ir.Value:
        """Add the nodes that compute it as a scalar. `size` adds those for a formula in the symbols."""
        value = size(self.size)
        if not self.is_whole:
            value = editor.add("Cast", value, to=TensorProto.FLOAT)
            value = editor.add(self.function, value) if self.function else value
            if self.divisor != 1:
                value = editor.add("Div", value, editor.add("Cast", size(self.divisor), to=TensorProto.FLOAT))
            value = editor.add("Div" if self.inverted else "Mul", np.float32(self.factor), value)
        return editor.add("Cast", value, to=dtype)


def _enclosed(size: Size) -> str:
    return str(size) if str(size).isidentifier() else f"({size})"


# Each form is applied to an old size to find a match, and then to the formula.
_Form = Callable[[Any], Any]
_NEAR: list[_Form] = [lambda n: n - 1, lambda n: n // 2, lambda n: (n + 1) // 2, lambda n: n + 1, lambda n: 2 * n]
_FAR: list[_Form] = [
    *(partial(add, offset) for offset in (-2, 2, -3, 3, -4, 4)),
    lambda n: 2 * n - 1,
    lambda n: 2 * n + 1,
    lambda n: n // 2 - 1,
    lambda n: n // 2 + 1,
    lambda n: n * n - 1,
]
_PAIRS: list[_Form] = [
    lambda n: n * n,
    lambda n: n * (n - 1),
    lambda n: n * (n + 1),
    lambda n: n * (n - 1) // 2,
    lambda n: n * (n + 1) // 2,
]
_OF_TWO: list[Callable[[Any, Any], Any]] = [
    lambda h, w: h + w,
    lambda h, w: h * h + w * w,
    lambda h, w: (h - 1) * (w - 1),
]
_SHARES = ((1, 3), (1, 4), (1, 8), (1, 16), (1, 32))
_FUNCTIONS: dict[str, Callable[[float], float]] = {"": float, "Sqrt": math.sqrt, "Log": math.log}


class OldSizes:
    """The sizes that vary, each with its old value. A traced constant can come only from a tensor made before it."""

    def __init__(self) -> None:
        self.olds: dict[Size, int] = {}  # by formula, in the order of first appearance
        self.nonempty: set[Size] = set()
        self._of_inputs: set[Size] = set()
        self.widths: set[int] = set()  # products of the fixed axes that stand beside varying ones
        self._pairs: dict[tuple[Size, Size], None] = {}  # sizes of one tensor, as a height and a width are
        self._places: dict[object, Size] = {}
        self._seen: set[tuple[Factor, ...]] = set()
        self._counts: dict[int, list[Reading]] = {}

    def learn(self, axes: Sequence[Factor], *, is_input: bool) -> None:
        """Record the varying sizes among one tensor's axes, their products, and the fixed widths beside them."""
        self._places.update({(len(axes), axis): each.new for axis, each in enumerate(axes) if each.varies})
        if tuple(axes) in self._seen:
            return
        self._seen.add(tuple(axes))
        self.nonempty.update(x.new for x in axes if x.varies and isinstance(x.old, int) and x.old > 0)
        varying = [x for x in axes if x.varies and isinstance(x.old, int) and (x.old > 1 or is_input)]
        if varying:
            self._counts.clear()
        groups = [each for count in (1, 2, 3) for each in combinations(varying, count)]
        for group in groups:
            self.olds.setdefault(size := product(x.new for x in group), int(product(x.old for x in group)))
            self._of_inputs.update([size] if is_input else [])
        self._pairs.update({(a.new, b.new): None for a, b in combinations(varying, 2) if a != b})
        fixed = [x.old for x in axes if varying and not x.varies and isinstance(x.old, int) and x.old > 1]
        self.widths.update(math.prod(each) for count in (1, 2, 3, 4) for each in combinations(fixed, count))

    def is_an_input(self, size: Size) -> bool:
        return size in self._of_inputs

    def forget(self, names: Collection[str]) -> None:
        """Drop the sizes that contain these symbols, which are probes that have been solved."""
        self.olds = {size: old for size, old in self.olds.items() if symbols_of(size).isdisjoint(names)}
        self._pairs = {pair: None for pair in self._pairs if all(each in self.olds for each in pair)}
        self._counts.clear()

    def of_count(self, count: int, place: object = None, own: Size | None = None) -> list[Reading]:
        """The readings of a size, an index or any other integer, the likeliest first.

        On an axis that varies, only readings in the symbols of its `own` size count. On a fixed axis, we prefer the
        symbols last seen at the same `place`, which is a (rank, axis) pair.
        """
        if count not in self._counts:
            self._counts[count] = in_order(self._whole(abs(count), is_typed=is_round(abs(count), 0))) if count else []
        symbols = symbols_of(self._places.get(place, 0) if own is None else own)
        found = [each for each in self._counts[count] if each.symbols <= symbols]
        found = found or (self._counts[count] if own is None else [])
        return found if count > 0 else [each.negated() for each in found]

    def of_number(
        self, number: float, tolerance: float = FLOAT_TOLERANCE, *, counts_one: bool = False
    ) -> list[Reading]:
        """The readings of an integer, or of a float within the relative `tolerance`. By default, 1 has none."""
        if abs(number) == 1 and not counts_one:
            return []
        if isinstance(number, int):
            return self.of_count(number)
        found = in_order(self._real(abs(number), tolerance)) if number and math.isfinite(number) else []
        return found if number > 0 else [each.negated() for each in found]

    def could_make(self, count: int, nearness: Nearness = Nearness.FAR) -> bool:
        """Whether the old sizes give `count` by a formula at least this near. 0 and 1 are too common to count."""
        return abs(count) > 1 and any(each.nearness <= nearness for each in self.of_count(count))

    def is_plain(self, number: float, tolerance: float) -> bool:
        """Whether a person may have typed the number, or it follows from fixed widths. Others were computed."""
        size = abs(number)
        if not 0 < size < 2**31 - 1 or size == _PIXELS / 2 or is_round(size, tolerance):
            return True
        has_two_digits = bool(size % 1) and math.isclose(size, float(f"{size:.1e}"), rel_tol=tolerance / 2)
        is_a_size_plus_epsilon = any(old > 1 and abs(size - old) < 0.1 for old in self.olds.values())
        return (
            (has_two_digits and not is_a_size_plus_epsilon)
            or any(self._is_plain_power(size, power, tolerance) for power in (1, -1, 2, -2, 4, -4))
            or any(is_round(size * each**power, tolerance) for each in _CONSTANTS for power in (1, -1))
        )

    def _is_plain_power(self, number: float, power: int, tolerance: float) -> bool:
        """Whether `number**power` is a round number, or a width or a power of 2, or one less than those (255)."""
        raised = number**power if number > 2**-60 else 0
        if not 1 < raised < 2**31 or not math.isclose(raised, count := round(raised), rel_tol=abs(power) * tolerance):
            return False
        return any(each in self.widths or each.bit_count() == 1 for each in (count, count + 1)) or is_round(count, 0)

    def _whole(self, count: int, *, is_typed: bool) -> Iterator[Reading]:
        """The readings of an integer. People type round numbers, so those get only the nearer formulas."""
        for size, old in self.olds.items():
            if old == count:
                yield Reading(size)
            elif count > SMALL or size in self._of_inputs:
                yield from (Reading(form(size), Nearness.NEAR) for form in _NEAR if form(old) == count)
        if count <= SMALL or count == _PIXELS:
            return
        for size, old in sorted(self.olds.items(), key=lambda each: -each[1]):  # 4*h*w before 64*h
            for less in (0, 1):  # an unbiased variance divides by one less
                times, rest = divmod(count + less, old)
                is_few = old > SMALL and times <= (SMALL if is_typed else _FEW) and not less
                if times > 1 and not rest and (is_few or times in self.widths):
                    yield Reading(times * size - less, Nearness.FAR)
            shares = _SHARES if is_typed else (*_SHARES, (3, 4))
            yield from (Reading(a * size // b, Nearness.FAR) for a, b in shares if count * b == a * old)
            forms = (*_FAR, *_PAIRS) if not is_typed else _PAIRS if size in self._of_inputs and old > SMALL else ()
            yield from (Reading(form(size), Nearness.FAR) for form in forms if form(old) == count)
        for a, b in () if is_typed else self._pairs:
            yield from (Reading(f(a, b), Nearness.FAR) for f in _OF_TWO if f(self.olds[a], self.olds[b]) == count)

    def _real(self, number: float, tolerance: float) -> Iterator[Reading]:
        """The readings of a float: all near ones, and the far ones of the simplest kind that has any."""
        is_typed = is_round(number, tolerance)
        is_small = is_typed and 1 / SMALL <= number <= SMALL
        is_turn = any(math.isclose(number, each, rel_tol=tolerance) for each in (math.pi, math.tau))
        is_common = is_typed or is_turn or is_round(1 / number, tolerance)
        ratios = (
            Reading(a.new, Nearness.FAR, divisor=b.new)
            for a, b in self._ratios()
            if math.isclose(number, int(a.old) / int(b.old), rel_tol=tolerance)
            and (not is_typed or (0.5 < number < 1 and a.new + 1 == b.new))
        )
        kinds = [
            list(self._halves(number, tolerance)),
            list(self._rooted(number, "", tolerance, is_typed=is_typed)),
            list(ratios),
            list(self._rooted(number, "Sqrt", tolerance, is_typed=is_typed)),
            [] if is_common or tolerance > FLOAT_TOLERANCE else list(self._scaled(number, tolerance)),
        ]
        simplest = next((kind for kind in kinds if kind), [])
        for each in (x for kind in kinds for x in kind if kind is simplest or x.nearness < Nearness.FAR):
            if not is_small or each.nearness == Nearness.SAME or self._of_inputs & {each.size, each.size + 1}:
                yield each

    def _halves(self, number: float, tolerance: float) -> Iterator[Reading]:
        """n/2, (n-1)/2 and (n+1)/2, and their reciprocals."""
        for size, old in self.olds.items():
            for less, inverted in every_pair((0, 1, -1), (False, True)):
                half = (old - less) / 2
                if half > 0.5 and math.isclose(number, 1 / half if inverted else half, rel_tol=tolerance):
                    yield Reading(size - less, Nearness.NEAR, 2 if inverted else 0.5, "", inverted)

    def _rooted(self, number: float, function: str, tolerance: float, *, is_typed: bool) -> Iterator[Reading]:
        """Read the number as an integer or its square root, or as the reciprocal of either."""
        power, inverted = 2 if function else 1, number < 1
        raised = min(1 / number if inverted else number, 2.0**60) ** power
        if power <= raised + 0.5 < 2**40 and math.isclose(raised, round(raised), rel_tol=power * tolerance):
            for each in self._whole(round(raised), is_typed=is_typed):
                if not function:
                    yield Reading(each.size, each.nearness, 1, "", inverted)
                elif not (is_typed and each.nearness):  # the root of a near form is too far-fetched for a round number
                    yield Reading(each.size, max(each.nearness, Nearness.NEAR), 1, function, inverted)

    def _scaled(self, number: float, tolerance: float) -> Iterator[Reading]:
        """Read it as a round factor times, or divided by, a size, its root or its log: 10/(n-1), 2*pi/n, log2(n)."""
        is_whole = not number % 1
        for size, old in self.olds.items():
            for more, function in ((0, ""), (-1, ""), (0, "Sqrt"), (0, "Log"), (1, "Log")):
                base = _FUNCTIONS[function](old + more) if old + more > 1 else 0
                units = (1, math.log(2), 1 / math.log(2)) if function == "Log" else (1, math.pi, 1 / math.pi)
                for inverted in (False, True) if base and not (function and is_whole) else ():
                    factor = number * base if inverted else number / base
                    is_likely = function != "Log" or 0.1 <= factor <= 10
                    if is_likely and any(is_round(factor / unit, tolerance) for unit in units):
                        yield Reading(size + more, Nearness.FAR, float(f"{factor:.7g}"), function, inverted)

    def _ratios(self) -> Iterator[tuple[Factor, Factor]]:
        """n/(n-1), as in an unbiased variance, and an image's aspect."""
        pairs = [(Factor(old, size), Factor(old - 1, size - 1)) for size, old in self.olds.items() if old > 1]
        pairs += [(Factor(self.olds[a], a), Factor(self.olds[b], b)) for a, b in self._pairs]
        return (each for a, b in pairs for each in ((a, b), (b, a)))


def is_round(number: float, tolerance: float) -> bool:
    """Whether it has one significant digit, as 2, 0.5, 30 and 1e-5 have."""
    return math.isclose(number, float(f"{number:.0e}"), rel_tol=tolerance)


def in_order(readings: Iterable[Reading]) -> list[Reading]:
    """The nearest first, and each once."""
    first: dict[str, Reading] = {}
    for each in sorted(readings, key=lambda each: each.nearness):
        first.setdefault(str(each), each)
    return list(first.values())
