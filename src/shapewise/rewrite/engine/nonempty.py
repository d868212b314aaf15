"""Symbols that are at least 1 because a fused kernel takes no empty tensor. Otherwise any symbol may be 0 here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from shapewise.dims import Dim, Relation, Size, Substitution, ge, symbol
from shapewise.dims.expr.atoms import symbols_in
from shapewise.dims.expr.core import from_atom
from shapewise.opkit.trace import Clause


class NonEmpty:
    def __init__(self, symbols: Mapping[str, Dim] | None = None) -> None:
        """`symbols` are as the facts have them, with 0 in their range."""
        self.symbols = dict(symbols or {})
        atoms = symbols_in(self.symbols.values())
        self._raised = Substitution({name: symbol(name, 1, atoms[name].ceiling) for name in self.symbols})
        self._lowered = Substitution(self.symbols)

    def including(self, shape: Sequence[Size]) -> NonEmpty:
        """A copy that also takes as nonempty each symbol that would empty this shape if it were 0."""
        atoms = {name: atom for name, atom in symbols_in(shape).items() if atom.low < 1 and name not in self.symbols}
        new = {name: from_atom(atoms[name]) for name in emptying(shape) if name in atoms} if atoms else {}
        return NonEmpty(self.symbols | new) if new else self

    @property
    def clauses(self) -> list[Clause]:
        return [(ge(size, 1),) for size in self.symbols.values()]

    def simplest(self, size: Size) -> Size:
        """The size without its cases for 0: `seq*min(1,seq)` becomes `seq`."""
        return self._lowered(self._raised(size))

    def decide(self, relation: Relation, otherwise: Callable[[Relation], bool | None]) -> bool | None:
        answer = relation.map(self._raised).decide()
        if answer is None and (simpler := relation.map(self.simplest)) != relation:
            return otherwise(simpler)
        return answer


def emptying(shape: Sequence[Size]) -> Iterator[str]:
    """The symbols whose being 0 would make one of these sizes 0."""
    for name in symbols_in(shape):
        with suppress(ZeroDivisionError):
            if 0 in map(Substitution({name: 0}), shape):
                yield name
