"""What the result of a pass must pass: it differs from the model only as the pass has stated."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

from shapewise.analysis import SizedModel
from shapewise.analysis.proofs import Status, judge
from shapewise.dims import Condition, Size, Substitution, eq, ge, symbols_of
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import ShapeError, VerificationError
from shapewise.graph.dtypes import UNDEFINED
from shapewise.graph.records import Node
from shapewise.opkit.trace import Clause
from shapewise.rewrite.engine.edit import Refusal
from shapewise.rewrite.engine.interface import Interface
from shapewise.rewrite.engine.requirements import enforcers
from shapewise.rewrite.engine.validity import objections

_Result = TypeVar("_Result")


class Rejected(Refusal, ShapeError):
    """A check of the result is not proved. A pass that has another way catches this, and otherwise the user sees it."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the model cannot be changed safely: {reason:.200}")


class DroppedChecks(Rejected):
    """The result would run at sizes that these nodes refuse."""

    def __init__(self, nodes: Mapping[Node, str]) -> None:
        super().__init__(f"no node would be left to enforce {next(iter(nodes.values()))}")
        self.nodes = list(nodes)


def keeping_checks(attempt: Callable[[], _Result], barred: set[int]) -> _Result:
    """Repeat an edit until it drops no shape check. It must leave alone the nodes whose indices are in `barred`."""
    while True:
        try:
            return attempt()
        except DroppedChecks as refusal:
            if barred.issuperset(checking := [node.index for node in refusal.nodes]):
                raise
            barred.update(checking)


def check_model(before: SizedModel, after: SizedModel, stated: Interface, copied: Collection[Node] | None) -> None:
    """`copied` are the nodes that now run on other operands, or None where no node has changed."""
    if copied is not None and stated.removed.union(stated.sizes).isdisjoint(before.inputs):
        _refuse_dropped_checks(before, after, copied)
        _refuse_new_requirements(before, after)
    _require_same_outputs(before, after, stated)
    _require_stated_sizes(before, after, stated)
    if copied is not None and (found := objections(after.source.proto)):
        for checker in sorted(found.keys() - objections(before.source.proto).keys()):
            raise Rejected(f"the result would fail {checker}: {found[checker]}")


def _require_same_outputs(before: SizedModel, after: SizedModel, stated: Interface) -> None:
    """Where both models run: a symbol that was fixed or renamed has its new size, and a freed one its old size."""
    narrowed, freed = dict[str, Size](), dict[str, Size]()
    for old, new in _resized_inputs(before, after, stated):
        if str(old) in before.symbols:
            narrowed[str(old)] = new
        elif isinstance(old, int) and str(new) in after.symbols:
            freed[str(new)] = old
    numbers = {name: size for name, size in (narrowed | freed).items() if isinstance(size, int)}
    old_model, renamed = _at(before, numbers), Substitution(narrowed)
    try:
        new_model = _at(after, freed)
    except ShapeError as error:
        raise _wrong(f"at the old sizes, {error}") from None
    hinted, newly_hinted = _behind_gaps(old_model, in_bodies=True), _behind_gaps(new_model, in_bodies=False)
    for name in (each for each in before.outputs if each not in hinted):
        was, now = old_model.fact(name), new_model.fact(name)
        if was.dtype != now.dtype and UNDEFINED not in (was.dtype, now.dtype):
            raise _wrong(f"output {name!r} was {was!r}, and is {now!r}")
        if was.dims is None:
            continue
        if now.dims is None or name in newly_hinted:
            raise Rejected(f"it is unproved that output {name!r} keeps its shape, since the new one is unknown")
        if len(was.dims) != len(now.dims):
            raise _wrong(f"output {name!r} was {was!r}, and is {now!r}")
        for axis, (old, new) in enumerate(zip(was.dims, now.dims)):
            if axis not in stated.sizes.get(name, ()):
                _require_equal(new_model, f"axis {axis} of output {name!r}", renamed(old), new)


def _require_stated_sizes(before: SizedModel, after: SizedModel, stated: Interface) -> None:
    """Where the old axis is not empty: the last position of an empty sequence is none."""
    for name in stated.sizes.keys() - before.inputs - _behind_gaps(before, in_bodies=True):
        for axis, (old, new) in enumerate(zip(before.shape(name) or (), after.shape(name) or ())):
            size = stated.sizes[name].get(axis, "")
            if not isinstance(size, str) and symbols_of(old) <= before.symbols.members:
                _require_equal(after, f"axis {axis} of {name!r}", size, new, (ge(old, 1),))


def _behind_gaps(model: SizedModel, *, in_bodies: bool) -> set[str]:
    """The tensors after a node that is not understood. Their shapes may be only what the file declares."""
    names: set[str] = set()
    for node, step in zip(model.trace.graph.nodes, model.trace.steps) if model.trace.findings.gaps else ():
        is_gap = not step.costed or (in_bodies and any(body.trace.findings.gaps for body in step.bodies))
        names.update(node.outputs if is_gap or not names.isdisjoint(node.reads) else ())
    return names


def _resized_inputs(before: SizedModel, after: SizedModel, stated: Interface) -> Iterator[tuple[Size, Size]]:
    for name in stated.sizes.keys() & before.inputs & set(after.inputs):
        yield from (pair for pair in zip(before.shape(name) or (), after.shape(name) or ()) if pair[0] != pair[1])


def _at(model: SizedModel, sizes: Mapping[str, Size]) -> SizedModel:
    own = {name: size for name, size in sizes.items() if name in model.symbols}
    return model.at(own) if own else model


def _require_equal(model: SizedModel, what: str, expected: Size, found: Size, *premises: Clause) -> None:
    """A size that depends on the data has no formula to compare: it may have another name in the new model."""
    if expected == found or not symbols_of(expected) <= model.symbols.members:
        return
    verdict = judge([*model.clauses, *premises], (eq(expected, found),), model.symbols.members)
    if verdict.status is Status.REFUTED:
        raise _wrong(f"{what} should be {expected}, and is {found}")
    if verdict.status is Status.UNKNOWN:
        raise Rejected(f"it is unproved that {what}, which is {found}, equals {expected}")


def _refuse_dropped_checks(before: SizedModel, after: SizedModel, copied: Collection[Node]) -> None:
    """A size that depends on the data may have another name afterwards, so only a copy must answer for one."""
    kept, symbols = after.trace.findings.clauses, set(before.symbols)
    new = [clause for clause in kept if clause not in before.trace.findings.clauses]
    dropped = {
        node: requirement.wording
        for node, requirement in enforcers(before.trace)
        if node in copied or names_in(requirement.clause) <= symbols
        if not requirement.follows_from(kept)
        if node not in copied or not requirement.follows_by_cases(new)
    }
    if dropped:
        raise DroppedChecks(dropped)


def _refuse_new_requirements(before: SizedModel, after: SizedModel) -> None:
    symbols, known = set(before.symbols), set(before.clauses)
    for clause in (each for each in after.clauses if each not in known and names_in(each) <= symbols):
        if judge(before.clauses, clause, symbols).status is not Status.PROVED:
            raise Rejected(f"the result would need {Condition(clause)}")


def _wrong(complaint: str) -> VerificationError:
    return VerificationError(f"a pass is wrong: {complaint}")
