"""Which patterns may end at a node, judged by operators alone. It spares the matcher nearly all of its misses.

This is bottom-up tree matching. Each operator call in a pattern gets one bit, and a value's *outline* has the bits of
the calls that it may stand for. A node's outline follows from its operator and the outlines of its inputs.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from shapewise.rewrite.pattern import terms
from shapewise.rewrite.pattern.matcher import EITHER_ORDER

ABSENT = 0b001  # the outline of an input that is left out
COMPUTED = 0b010  # every value has this bit
CONSTANT = 0b110
ANYTHING = ~0  # the outline of a value that has not been looked at


class Outlines:
    def __init__(self, patterns: Iterable[terms.Pattern]) -> None:
        # A value can match a term only if its outline has one of these bits.
        self.wanted: dict[terms.Pattern | None, int] = {None: ABSENT}
        self._bits: dict[tuple[tuple[str, ...], tuple[int, ...]], int] = {}
        self._calls: dict[str, list[tuple[int, tuple[int, ...]]]] = {}  # by operator: a bit, and what its inputs need
        self._known: dict[tuple[str, tuple[int, ...]], int] = {}
        for pattern in patterns:
            self._wanted_by(pattern)

    def _wanted_by(self, term: terms.Pattern | None) -> int:
        if term is not None and term not in self.wanted:
            self.wanted[term] = self._bits_of(term)
        return self.wanted[term]

    def _bits_of(self, term: terms.Pattern) -> int:
        if isinstance(term, terms.Call):
            return self._bit_of_call(term.op_types, tuple(map(self._wanted_by, term.inputs)))
        if isinstance(term, terms.Number) or (isinstance(term, terms.Variable) and term.is_constant):
            return CONSTANT & ~COMPUTED
        if isinstance(term, terms.Variable):
            return COMPUTED
        bits = ABSENT if isinstance(term, terms.OptionalInput) else 0
        for part in term.parts:
            bits |= self._wanted_by(part)
        return bits

    def _bit_of_call(self, op_types: tuple[str, ...], inputs: tuple[int, ...]) -> int:
        if (op_types, inputs) not in self._bits:
            bit = self._bits[op_types, inputs] = 1 << (CONSTANT.bit_length() + len(self._bits))
            for op_type in op_types:
                self._calls.setdefault(op_type, []).append((bit, inputs))
        return self._bits[op_types, inputs]

    def of_node(self, operator: str, inputs: tuple[int, ...]) -> int:
        """The outline of a node's outputs."""
        if (outline := self._known.get((operator, inputs))) is None:
            outline = CONSTANT if operator == "Constant" else COMPUTED
            may_swap = len(inputs) == 2 and operator.rpartition(".")[2] in EITHER_ORDER
            for bit, wanted in self._calls.get(operator, ()):
                if _fit(wanted, inputs) or (may_swap and _fit(wanted, inputs[::-1])):
                    outline |= bit
            self._known[operator, inputs] = outline
        return outline


def _fit(wanted: Sequence[int], inputs: Sequence[int]) -> bool:
    for at, bits in enumerate(wanted):  # noqa: SIM110  (a loop is three times as fast as `all`)
        if not bits & (inputs[at] if at < len(inputs) else ABSENT):
            return False
    return True
