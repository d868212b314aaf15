"""What would break a caller of the first model who is given the second."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from shapewise.analysis import SizedModel
from shapewise.analysis.proofs import Status, judge
from shapewise.analysis.requirements import clause_at
from shapewise.analysis.roles.record import PAST
from shapewise.dims import Condition, Size, Substitution, eq, symbols_of
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import ShapeError
from shapewise.graph.dtypes import UNDEFINED, name_of
from shapewise.opkit.containers import OptionalValue, TensorSequence
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Clause
from shapewise.results.diff.pairing import Pair

_FREE_INITIALIZERS = 4  # the IR version from which an input with a stored value can be fed


@dataclass(frozen=True)
class Break:
    kind: str  # input, output or sizes
    name: str  # of the tensor, or of the node that refuses the sizes
    what: str
    is_proved: bool = True  # otherwise it is only not ruled out


def breaks(pair: Pair) -> list[Break]:
    """Of the models as they are written. A torch program and an ONNX model have no caller in common."""
    before, after = (side.general.as_written for side in pair)
    return list(_Callers(before, after).breaks()) if before.source.is_onnx == after.source.is_onnx else []


class _Callers:
    """Every size is in the symbols of the first model, since those describe what its callers send."""

    def __init__(self, before: SizedModel, after: SizedModel) -> None:
        self._before, self._after = before, after
        self._olds, self._news = _feedable(before), _feedable(after)
        self._axes = [axis for name in self._olds if name in self._news for axis in self._facing(name)]
        self._sent: dict[str, Size] = {}  # for each of the second model's symbols, on the first axis that has it
        for _, _, old, new in self._axes:
            if str(new) in after.symbols:
                self._sent.setdefault(str(new), old)
        self._put = Substitution(self._sent)
        # What held for every caller. Each clause that is reported joins it, so that one cause is named once.
        self._known = [*before.clauses, *(each.relations for each, need in before.needs if need.branch is None)]

    def breaks(self) -> Iterator[Break]:
        yield from self._of_inputs()
        yield from self._of_input_axes()
        yield from self._of_requirements()
        yield from self._of_outputs()

    def _facing(self, name: str) -> list[tuple[str, int, Size, Size]]:
        olds, news = _dims(self._before.fact(name)) or (), _dims(self._after.fact(name)) or ()
        return [(name, axis, *pair) for axis, pair in enumerate(zip(olds, news))] if len(olds) == len(news) else []

    def _is_sent(self, names: frozenset[str]) -> bool:
        """Whether the callers' inputs settle these symbols of the second model. The data settles others."""
        return names <= self._sent.keys()

    def _check(self, clause: Clause, kind: str, name: str, what: str, *, is_sure: bool = True) -> Iterator[Break]:
        verdict = judge(self._known, clause, set(self._before.symbols))
        if verdict.status is not Status.PROVED:
            self._known += [] if Condition(clause).decide() is False else [clause]
            example = f", so it refuses {verdict.counterexample}" if verdict.counterexample and kind == "sizes" else ""
            yield Break(kind, name, what + example, is_sure and verdict.status is Status.REFUTED)

    def _of_inputs(self) -> Iterator[Break]:
        old_needs, new_needs = _required(self._before), _required(self._after)
        added = [name for name in self._news if name not in self._olds]
        for name in self._olds:
            if name not in self._news:
                yield Break("input", name, "was removed" + self._renamed(name, added))
            elif what := _other_type(self._before.fact(name), self._after.fact(name), is_input=True):
                yield Break("input", name, what)
        for name in (each for each in new_needs if each not in old_needs):
            yield Break("input", name, "is new, and must be fed" if name in added else "must now be fed")

    def _of_input_axes(self) -> Iterator[Break]:
        for name, axis, old, new in self._axes:
            if self._is_sent(symbols_of(new)) and (needed := self._put(new)) != old:
                now = f"is now fixed at {needed}" if isinstance(needed, int) else f"must now equal {needed}"
                yield from self._check((eq(old, needed),), "input", name, f"axis {axis} was {old}, and {now}")

    def _of_requirements(self) -> Iterator[Break]:
        """A node that was not understood may have refused those sizes already."""
        before, after = self._before, self._after
        for condition, need in after.needs:
            if need.branch is None and self._is_sent(names_in(condition.relations)):
                clause = clause_at(condition.relations, self._put)
                what = f"now needs {Condition(clause)}"
                yield from self._check(clause, "sizes", need.node.name, what, is_sure=not before.gaps)
        pasts = before.roles.symbols_for(PAST)
        emptied = [name for name, size in self._sent.items() if str(size) in pasts]
        if emptied and not _refusal_of_zeros(before, pasts) and (error := _refusal_of_zeros(after, emptied)):
            yield Break("sizes", error.node or "", "refuses an empty KV cache, which ran", not before.gaps)

    def _of_outputs(self) -> Iterator[Break]:
        before, after = self._before, self._after
        added = [name for name in after.outputs if name not in before.outputs]
        kept = [name for name in before.outputs if name in after.outputs]
        # A removed output moves those after it, and its successor would take its place.
        places = [name for name in after.outputs if name in kept or len(kept) == len(before.outputs)]
        for name in before.outputs:
            if name not in kept:
                yield Break("output", name, "was removed" + self._renamed(name, added))
                continue
            if kept.index(name) != places.index(name):
                old, new = before.outputs.index(name), after.outputs.index(name)
                yield Break("output", name, f"moved from place {old} to {new}, by which callers may read it")
            if what := _other_type(before.fact(name), after.fact(name), is_input=False):
                yield Break("output", name, what)
            yield from self._of_output_axes(name)

    def _of_output_axes(self, name: str) -> Iterator[Break]:
        for _, axis, old, new in self._facing(name):
            is_settled = symbols_of(old) <= set(self._before.symbols) and self._is_sent(symbols_of(new))
            if is_settled and (given := self._put(new)) != old:
                yield from self._check((eq(old, given),), "output", name, f"axis {axis} was {old}, and is {given}")

    def _renamed(self, name: str, added: list[str]) -> str:
        old = self._before.fact(name)
        alike = [each for each in added if not _other_type(old, self._after.fact(each), is_input=False)]
        return f", or renamed to {alike[0]!r}" if len(alike) == 1 else ""


def _feedable(model: SizedModel) -> list[str]:
    """With those that have a default."""
    has_defaults = model.source.is_onnx and model.source.proto.ir_version >= _FREE_INITIALIZERS
    return list(model.program.graph.inputs if has_defaults else model.inputs)


def _required(model: SizedModel) -> list[str]:
    return [name for name in model.inputs if not isinstance(model.fact(name), OptionalValue)]


def _content(fact: Fact) -> Fact:
    return fact.content if isinstance(fact, OptionalValue) else fact


def _dims(fact: Fact) -> tuple[Size, ...] | None:
    return _content(fact).dims


def _other_type(old: Fact, new: Fact, *, is_input: bool) -> str | None:
    """An input may become optional, or lose its rank. What is not known of an output is no change."""
    if not is_input and isinstance(new, OptionalValue) and not isinstance(old, OptionalValue):
        return "is now optional"
    old, new = _content(old), _content(new)
    if None not in (types := (_type_of(old), _type_of(new))) and types[0] != types[1]:
        return "was {}, and is {}".format(*types)
    if new.dims is None or (old.dims is None and not is_input):
        return None
    if old.dims is None:
        return f"took any rank, and now only {len(new.dims)}"
    return f"had rank {len(old.dims)}, and has {len(new.dims)}" if len(old.dims) != len(new.dims) else None


def _type_of(fact: Fact) -> str | None:
    if not isinstance(fact, Tensor | TensorSequence):
        return repr(fact)
    return (
        None if fact.dtype == UNDEFINED else "a sequence of " * isinstance(fact, TensorSequence) + name_of(fact.dtype)
    )


def _refusal_of_zeros(model: SizedModel, symbols: list[str]) -> ShapeError | None:
    try:
        model.at(dict.fromkeys(symbols, 0))
    except ShapeError as error:
        return error
    return None
