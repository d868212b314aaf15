"""Whether a statement about sizes follows from others: it is proved, refuted or unknown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet
from enum import Enum, auto
from typing import NamedTuple

from shapewise.dims import Condition, Substitution, examples, first_contradiction, ge, simplify
from shapewise.dims.expr.atoms import Extreme
from shapewise.dims.expr.core import all_atoms
from shapewise.dims.solver.conditions import length, mapped, names_in, sides
from shapewise.infer.knowledge import Knowledge
from shapewise.opkit.trace import Clause

LONGEST_SOLVED = 1000  # characters of clauses: beyond that, a search takes long and seldom ends in an answer
_LONGEST_SIMPLIFIED = 20_000
_SHORT_PREMISE = 50
_SEARCH_STEPS = 100  # a counterexample is small, and a long search mostly means that there is none


class Status(Enum):
    PROVED = auto()
    REFUTED = auto()
    UNKNOWN = auto()


class Verdict(NamedTuple):
    status: Status
    counterexample: str = ""  # sizes at which a refuted statement fails, unless it fails at all of them


PROVED, REFUTED, UNKNOWN = map(Verdict, Status)


class Premises:
    """Clauses that are known to hold, found by their symbols, for a caller who has many statements to judge."""

    def __init__(self, clauses: Iterable[Clause]) -> None:
        self.clauses: list[Clause] = []
        self._places: dict[str, list[int]] = {}
        self._known: set[Clause] = set()
        for clause in clauses:
            self.add(clause)

    def add(self, clause: Clause) -> None:
        for name in names_in(clause):
            self._places.setdefault(name, []).append(len(self.clauses))
        self.clauses.append(clause)
        self._known.add(clause)

    def judge(self, clause: Clause, inputs: AbstractSet[str]) -> Verdict:
        """As the function. A statement that is itself a premise takes no reasoning."""
        if clause in self._known and names_in(clause):
            return PROVED
        return _judged(self._related(clause), clause, inputs)

    def _related(self, clause: Clause) -> list[Clause]:
        """Those that share a symbol with the clause, directly or through others. The nearest come first."""
        places, seen, names = dict[int, None](), set[str](), names_in(clause)
        while names:
            joined = sorted({at for name in names for at in self._places.get(name, ()) if at not in places})
            places.update(dict.fromkeys(joined))
            seen |= names
            names = frozenset[str]().union(*(names_in(self.clauses[at]) for at in joined)) - seen
        return [self.clauses[at] for at in places]


def judge(premises: Sequence[Clause], clause: Clause, inputs: AbstractSet[str]) -> Verdict:
    """A counterexample may set only the symbols in `inputs`: the others depend on data, which may not exist."""
    return Premises(premises).judge(clause, inputs)


def _judged(related: Sequence[Clause], clause: Clause, inputs: AbstractSet[str]) -> Verdict:
    if LONGEST_SOLVED < length([*related, clause]) <= _LONGEST_SIMPLIFIED:  # they may simplify to `seq % 8 == 0`
        related = [condition.relations for condition, _ in simplify(related)]
    if implies(related, clause):
        return PROVED
    clauses = [*related, *_negated(clause)]
    if not names_in(clause) <= inputs or length(clauses) > LONGEST_SOLVED:
        return UNKNOWN
    names = sorted(frozenset[str]().union(*map(names_in, clauses)))
    for sizes in examples(clauses, names, 1, _SEARCH_STEPS):
        if _all_hold(clauses, Substitution(sizes)):
            return Verdict(Status.REFUTED, ", ".join(f"{name}={sizes[name]}" for name in sorted(names_in(clause))))
    return UNKNOWN


def implies(premises: Sequence[Clause], clause: Clause) -> bool:
    """Whether the clause is proved to hold wherever all the premises do."""
    if any(set(each) <= set(clause) for each in premises):
        return True
    if length([*premises, clause]) > LONGEST_SOLVED:
        premises = [each for each in premises if length([each]) <= _SHORT_PREMISE]
    if length([*premises, clause]) > LONGEST_SOLVED:
        return False
    knowledge = Knowledge()
    for each in premises:
        answers = [knowledge.decide(relation) for relation in each]
        if not any(answers) and None in answers:
            knowledge.learn(tuple(relation for relation, answer in zip(each, answers) if answer is None))
    if any(map(knowledge.decide, clause)) or any(set(each) <= set(clause) for each in knowledge.clauses):
        return True
    return first_contradiction([*premises, *_negated(clause)]) is not None


def implies_by_cases(premise: Clause, clause: Clause, known: Sequence[Clause] = (), splits: int = 3) -> bool:
    """As `implies`, for each operand in turn that a max or a min in the premise may equal."""
    found = (atom for size in sides([premise]) for atom in all_atoms(size) if isinstance(atom, Extreme))
    own = {atom for size in sides([clause]) for atom in all_atoms(size)}
    if not splits or not (extremes := [atom for atom in found if atom not in own]):
        return implies([*known, premise], clause)
    atom = extremes[-1]
    for operand in atom.operands:
        wins = [(ge(atom.sign * operand, atom.sign * other),) for other in atom.operands if other != operand]
        case = mapped(premise, Substitution({}, {atom: operand}))
        if not implies_by_cases(case, clause, [*known, *wins], splits - 1):
            return False
    return True


def _negated(clause: Clause) -> list[Clause]:
    return [(relation.negated(),) for relation in clause]


def _all_hold(clauses: Iterable[Clause], sizes: Substitution) -> bool:
    return all(Condition(clause).map(sizes).decide() for clause in clauses)
