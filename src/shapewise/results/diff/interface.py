"""What would break a caller of the first model who is given the second."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from onnx import TypeProto

from shapewise.analysis import SizedModel
from shapewise.analysis.proofs import Premises, Status, judge
from shapewise.analysis.requirements import clause_at
from shapewise.analysis.roles.record import PAST
from shapewise.dims import Condition, Size, Substitution, eq, symbol, symbols_of, total
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import ShapeError
from shapewise.graph.dtypes import UNDEFINED, name_of
from shapewise.infer.inputs import declared_dims, fresh_name
from shapewise.opkit.containers import OptionalValue, TensorSequence, common_item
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
        shared = [name for name in self._olds if name in self._news]
        self._axes = [(name, *axis) for name in shared for axis in _facing(self._olds[name], self._news[name])]
        self._free = set(before.symbols).union(*(symbols_of(old) for _, _, old, _ in self._axes))
        self._sent: dict[str, Size] = {}  # for each of the second model's symbols, on the first axis that has it
        for _, _, old, new in self._axes:
            if str(new) in after.symbols:
                self._sent.setdefault(str(new), old)
        self._put = Substitution(self._sent)
        self._has_ranks = all(_dims(fact) is not None for fact in self._news.values())
        # What held for every caller. Each clause that is reported joins it, so that one cause is named once.
        self._known = Premises([*before.clauses, *(each.relations for each, need in before.needs if not need.branch)])

    def breaks(self) -> Iterator[Break]:
        yield from self._of_inputs()
        yield from self._of_input_axes()
        yield from self._of_requirements()
        yield from self._of_outputs()

    def _is_sent(self, names: frozenset[str]) -> bool:
        """Whether the callers' inputs settle these symbols of the second model. The data settles others."""
        return names <= self._sent.keys()

    def _check(
        self, clause: Clause, kind: str, name: str, what: str, *, is_sure: bool = True, is_kept: bool = True
    ) -> Iterator[Break]:
        verdict = self._known.judge(clause, self._free)
        if verdict.status is not Status.PROVED:
            if is_kept and Condition(clause).decide() is not False:
                self._known.add(clause)
            example = f", so it refuses {verdict.counterexample}" if verdict.counterexample and kind == "sizes" else ""
            yield Break(kind, name, what + example, is_sure and verdict.status is Status.REFUTED)

    def _of_inputs(self) -> Iterator[Break]:
        old_needs, new_needs = _required(self._before), _required(self._after)
        added = [name for name in self._news if name not in self._olds]
        for name in self._olds:
            if name not in self._news:
                yield Break("input", name, "was removed" + self._renamed(name, added))
            elif what := _other_type(self._olds[name], self._news[name], is_input=True):
                yield Break("input", name, what)
        for name in (each for each in new_needs if each not in old_needs):
            yield Break("input", name, "is new, and must be fed" if name in added else "must now be fed")

    def _of_input_axes(self) -> Iterator[Break]:
        for name, axis, old, new in self._axes:
            if self._is_sent(symbols_of(new)) and (needed := self._put(new)) != old:
                now = f"is now fixed at {needed}" if isinstance(needed, int) else f"must now equal {needed}"
                yield from self._check((eq(old, needed),), "input", name, f"{axis} was {old}, and {now}")

    def _of_requirements(self) -> Iterator[Break]:
        """A node that was not understood may have refused those sizes already."""
        before, after = self._before, self._after
        for condition, need in after.needs:
            if need.branch is None and self._is_sent(names_in(condition.relations)):
                clause = clause_at(condition.relations, self._put)
                what = f"now needs {Condition(clause)}"
                yield from self._check(clause, "sizes", need.node.name, what, is_sure=not before.gaps)
        yield from self._of_branches()
        pasts = before.roles.symbols_for(PAST)
        emptied = [name for name, size in self._sent.items() if str(size) in pasts]
        if emptied and not _refusal_of_zeros(before, pasts) and (error := _refusal_of_zeros(after, emptied)):
            yield Break("sizes", error.node or "", "refuses an empty KV cache, which ran", not before.gaps)

    def _of_branches(self) -> Iterator[Break]:
        """The data chooses these, so no caller may ever take one. Nor can we tell which old branch it is."""
        olds = dict.fromkeys(each.relations for each, need in self._before.needs if need.branch)
        for condition, need in self._after.needs:
            if need.branch and self._is_sent(names_in(condition.relations)):
                clause = clause_at(condition.relations, self._put)
                verdicts = (judge([*self._known.clauses, old], clause, self._free) for old in olds)
                if clause not in olds and not any(each.status is Status.PROVED for each in verdicts):
                    what = f"now needs {Condition(clause)} where its branch runs"
                    yield from self._check(clause, "sizes", need.node.name, what, is_sure=False, is_kept=False)

    def _of_outputs(self) -> Iterator[Break]:
        before, after = self._before, self._after
        added = [name for name in after.outputs if name not in before.outputs]
        shared = [name for name in before.outputs if name in after.outputs]
        kept = _places(shared)
        # A removed output moves those after it, and its successor would take its place.
        places = _places(name for name in after.outputs if name in kept or len(shared) == len(before.outputs))
        for name in before.outputs:
            if name not in kept:
                yield Break("output", name, "was removed" + self._renamed(name, added))
                continue
            if kept[name] != places[name]:
                old, new = before.outputs.index(name), after.outputs.index(name)
                yield Break("output", name, f"moved from place {old} to {new}, by which callers may read it")
            if what := _other_type(before.fact(name), after.fact(name), is_input=False):
                yield Break("output", name, what)
            yield from self._of_output_axes(name)

    def _of_output_axes(self, name: str) -> Iterator[Break]:
        """Two sizes that both depend on the data are not compared. A gap may hide one that does not."""
        olds, news = self._before.fact(name), self._after.fact(name)
        if self._has_ranks and _dims(olds) is not None and _dims(news) is None:
            yield Break("output", name, "had a shape that is no longer known", is_proved=False)
        for axis, old, new in _facing(olds, news):
            was_settled, is_settled = symbols_of(old) <= self._free, self._is_sent(symbols_of(new))
            if was_settled and is_settled and (given := self._put(new)) != old:
                yield from self._check((eq(old, given),), "output", name, f"{axis} was {old}, and is {given}")
            elif was_settled and symbols_of(new) - self._after.symbols.members:
                yield Break("output", name, f"{axis} was {old}, and is no longer known", is_proved=False)
            elif is_settled and not was_settled and not self._before.gaps:
                yield Break("output", name, f"{axis} depended on the data, and is {self._put(new)}", is_proved=False)

    def _renamed(self, name: str, added: list[str]) -> str:
        old = self._before.fact(name)
        alike = [each for each in added if not _other_type(old, self._after.fact(each), is_input=False)]
        return f", or renamed to {alike[0]!r}" if len(alike) == 1 else ""


def _places(names: Iterable[str]) -> dict[str, int]:
    return {name: at for at, name in reversed(list(enumerate(names)))}


def _feedable(model: SizedModel) -> dict[str, Fact]:
    """What a caller may send for each input, those with a default too."""
    has_defaults = model.source.is_onnx and model.source.proto.ir_version >= _FREE_INITIALIZERS
    facts = {name: model.fact(name) for name in (model.program.graph.inputs if has_defaults else model.inputs)}

    def declared(name: str, proto: TypeProto) -> Tensor:
        if (dims := declared_dims(proto)) is None:
            return Tensor(facts[name].dtype, None)
        own = (symbol(fresh_name(f"{name}_{axis}", model.symbols)) for axis in range(len(dims)))
        return Tensor(facts[name].dtype, [dim if isinstance(dim, int) else free for dim, free in zip(dims, own)])

    # The analysis has the shape of a default itself, and none for a sequence's tensors unless it is fixed.
    for each in (each for each in model.source.proto.graph.input if each.name in facts):
        if isinstance(fact := facts[each.name], TensorSequence) and fact.runs:
            item = declared(each.name, each.type.sequence_type.elem_type)
            facts[each.name] = TensorSequence(fact.dtype, ((fact.runs[0][0], item),))
        elif each.name not in model.inputs:
            facts[each.name] = declared(each.name, each.type)
    return facts


def _facing(old: Fact, new: Fact) -> Iterator[tuple[str, Size, Size]]:
    """Each size that both have, with the words for it."""
    old, new = _content(old), _content(new)
    if isinstance(old, TensorSequence) and isinstance(new, TensorSequence) and old.runs and new.runs:
        yield "length", total(count for count, _ in old.runs), total(count for count, _ in new.runs)
    olds, news = _dims(old) or (), _dims(new) or ()
    if len(olds) == len(news):
        yield from ((f"axis {axis}", *pair) for axis, pair in enumerate(zip(olds, news)))


def _required(model: SizedModel) -> list[str]:
    return [name for name in model.inputs if not isinstance(model.fact(name), OptionalValue)]


def _content(fact: Fact) -> Fact:
    return fact.content if isinstance(fact, OptionalValue) else fact


def _dims(fact: Fact) -> tuple[Size, ...] | None:
    """Of a sequence, those that all its tensors have."""
    if isinstance(fact := _content(fact), TensorSequence):
        return common_item(fact.dtype, (item for _, item in fact.runs or ())).dims
    return fact.dims


def _other_type(old: Fact, new: Fact, *, is_input: bool) -> str | None:
    """An input may become optional, or lose its rank. What is not known of an output is no change."""
    if not is_input and isinstance(new, OptionalValue) and not isinstance(old, OptionalValue):
        return "is now optional"
    old, new = _content(old), _content(new)
    if None not in (types := (_type_of(old), _type_of(new))) and types[0] != types[1]:
        return "was {}, and is {}".format(*types)
    olds, news = _dims(old), _dims(new)
    if news is None or (olds is None and not is_input):
        return None
    if olds is None:
        return f"took any rank, and now only {len(news)}"
    return f"had rank {len(olds)}, and has {len(news)}" if len(olds) != len(news) else None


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
