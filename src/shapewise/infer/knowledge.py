"""What the nodes so far have required, put to use for the nodes after them."""

from __future__ import annotations

from bisect import bisect_left
from copy import copy

from shapewise.dims import Dim, Relation, Size, Substitution, eq, le, maximum, minimum, symbol, symbols_of
from shapewise.dims.expr.atoms import Extreme, Quotient, Symbol
from shapewise.dims.expr.core import atom_of, atoms_of, factor_out, from_atom, product, terms_of, total
from shapewise.dims.expr.ranges import within
from shapewise.dims.solver.ties import Ties
from shapewise.opkit.trace import Clause

_SCAN_LIMIT = 512
_BISECTION_LIMIT = 1 << 14
_MARGINS_TRIED = 8
_MOST_BROADCAST_TOGETHER = 6  # each pair of them is a requirement


class Knowledge:
    def __init__(self) -> None:
        self.clauses: set[Clause] = set()
        self._simpler: dict[Size, Size] = {}
        self._solved = Ties()
        self._raised: dict[str, Size] = {}  # symbols with a better lower bound
        self._margins: list[Size] = []  # each is at least 0
        self._members: dict[Size, tuple[Size, ...]] = {}
        self._forget_answers()

    def copy(self) -> Knowledge:
        """For a body, which learns more without teaching the graph around it."""
        other = copy(self)
        other.separate()
        return other

    def separate(self) -> None:
        """Stop sharing tables with the object that this is a shallow copy of."""
        self.clauses, self._margins = set(self.clauses), list(self._margins)
        self._simpler, self._solved = dict(self._simpler), Ties(self._solved.sizes)
        self._raised, self._members = dict(self._raised), dict(self._members)
        self._forget_answers()

    def _forget_answers(self) -> None:
        self._solve, self._tighten = self._solved.put, Substitution(self._raised)

    def simplest(self, size: Size) -> Size:
        """The shortest way to write a size, given the equalities so far."""
        size = self._shortest(size)
        if self._simpler and any(from_atom(atom) in self._simpler for atom in atoms_of(size)):
            terms = terms_of(size).items()
            by_atom = total(product([n, *(self._shortest(from_atom(atom)) for atom in m)]) for m, n in terms)
            size = min(size, self._shortest(by_atom), key=_complexity)
        return within(size, self._raised)

    def _shortest(self, size: Size) -> Size:
        while size in self._simpler:
            size = self._simpler[size]
        return size

    def decide(self, relation: Relation) -> bool | None:
        answer = relation.decide()
        if answer is not None or not self.clauses:
            return answer
        if (relation,) in self.clauses:
            return True
        if (relation.negated(),) in self.clauses:
            return False
        try:
            known = relation.map(self._as_known)
        except ZeroDivisionError:
            return None
        if known != relation and (answer := known.decide()) is not None:
            return answer
        if relation.sign == "<=":
            margin = relation.right - relation.left
            for answer, gap in (True, margin), (False, -margin - 1):
                if any(le(known_margin, gap).decide() for known_margin in self._margins[-_MARGINS_TRIED:]):
                    return answer
        return None

    def _as_known(self, size: Size) -> Size:
        return self._tighten(self._solve(self.simplest(size)))

    def learn(self, clause: Clause) -> None:
        self.clauses.add(clause)
        if len(clause) > 1:
            return
        ((left, sign, right),) = clause
        if sign == "==":
            self._learn_equal(self.simplest(left), self.simplest(right))
        elif len(symbols_of(left - right)) == 1:
            self._raise_lower_bound(clause[0])
        if sign == "<=":
            self._margins.append(right - left)

    def _learn_equal(self, left: Size, right: Size) -> None:
        short, long = sorted((left, right), key=_complexity)
        if short == long or not isinstance(long, Dim):
            return
        # The short form stands for both from now on, so it inherits what is known of the long one.
        if self.decide(le(1, long)) and self.decide(le(1, short)) is None:
            self.learn((le(1, short),))
        self._simpler[long] = short
        gap = self._solve(long - short)
        for atom in atoms_of(gap):
            count, rest = factor_out(gap, atom)
            if not isinstance(atom, Symbol) or count not in (1, -1) or atom.name in symbols_of(rest):
                continue
            # Solving for a symbol forgets its lower bound, so its value must keep that bound by itself.
            if le(int(atom.low), value := -count * rest).decide():
                self._solved.add(atom.name, value)
                self._forget_answers()
                return

    def _raise_lower_bound(self, relation: Relation) -> None:
        """Rule out those of a symbol's least values that fail."""
        (name,) = symbols_of(relation.left - relation.right)
        atom = atom_of(self._raised[name]) if name in self._raised else _symbol_in(relation.left - relation.right)
        if not isinstance(atom, Symbol):
            return
        low = _first_that_may_hold(relation, name, int(atom.low))
        if atom.low < low <= atom.high:
            self._raised = {**self._raised, name: symbol(name, low, atom.ceiling)}
            self._forget_answers()

    def broadcast(self, left: Size, right: Size) -> tuple[Size | None, list[Clause]]:
        """The size that two others broadcast to, and what that requires. None where it needs a name of its own."""
        if self.decide(eq(left, right)):
            return min(self.simplest(left), self.simplest(right), key=_complexity), []
        # Several sizes broadcast together if each pair does. Those clauses are shorter than one about their max.
        mine, theirs = self._members.get(left, (left,)), self._members.get(right, (right,))
        pairs = [sorted((a, b), key=_complexity) for a in mine for b in theirs if a not in theirs and b not in mine]
        clauses: list[Clause] = [(eq(b, a), eq(a, 1), eq(b, 1)) for a, b in pairs]
        for size, other in sorted([(left, right), (right, left)], key=lambda pair: _complexity(pair[0])):
            if self.decide(eq(size, 1)) is False or self.decide(eq(other, 1)):
                return size, clauses
        members = tuple(dict.fromkeys(mine + theirs))
        if len(members) > _MOST_BROADCAST_TOGETHER:
            return None, clauses
        result = maximum(*members) * minimum(1, *(size for size in members if not self.decide(le(1, size))))
        if result not in members:
            self._members[result] = members
        return result, clauses


def _first_that_may_hold(relation: Relation, name: str, low: int) -> int:
    """A new lower bound for the relation's only symbol: the relation fails at every value from `low` up to it."""

    def may_hold(size: Size) -> bool:
        try:
            return relation.map(Substitution({name: size})).decide() is not False
        except ZeroDivisionError:
            return False

    if may_hold(low):
        return low
    # Bisection presumes that it holds from some size on, so its answer needs a proof.
    first = low + bisect_left(range(low, low + _BISECTION_LIMIT), True, key=may_hold)
    if first == low + 1 or not may_hold(symbol(name, low, first - 1)):
        return first
    return next(filter(may_hold, range(low, low + _SCAN_LIMIT)), low + _SCAN_LIMIT)


def _complexity(size: Size) -> tuple[int, int, str]:
    if not isinstance(size, Dim):
        return 0, 0, ""
    text = str(size)
    may_be_zero = any(atom.low < 1 for atom in atoms_of(size))
    return 1 + may_be_zero, 0 if isinstance(atom_of(size), Symbol) else len(text), text


def _symbol_in(size: Size) -> Symbol | None:
    """The symbol of a size that has only one."""
    atom = atoms_of(size)[0]
    if isinstance(atom, Quotient):
        return _symbol_in(atom.numerator if isinstance(atom.numerator, Dim) else atom.denominator)
    if isinstance(atom, Extreme):
        return _symbol_in(atom.operands[-1])
    return atom if isinstance(atom, Symbol) else None
