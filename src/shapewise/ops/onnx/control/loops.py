"""Loop.

The body is walked once for a symbolic iteration. Its first iteration suggests how each carried size changes, and
the symbolic iteration proves or refutes that, by induction.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from onnx import ValueInfoProto

from shapewise.dims import Dim, Size, Substitution, eq, ge, le, maximum, minimum, product, symbols_of, total
from shapewise.dims.expr.core import atom_of, factor_out
from shapewise.errors import LimitError, ShapeError
from shapewise.graph.dtypes import BOOL, INT64, UNDEFINED
from shapewise.graph.records import Graph
from shapewise.opkit.containers import OptionalValue, TensorSequence, common_item, outline_of, outlined
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Element, Fact, Tensor, Undetermined
from shapewise.opkit.trace import Body, Trace
from shapewise.ops.common.merging import Merger, meaning_of

_MAX_UNROLLED_ITERATIONS = 16
_UNROLLING_BUDGET = 5000  # nodes, for longer loops that induction does not settle
_MAX_UNROLLED_TEXT = 200  # a longer formula says less than an unknown
_MAX_WIDENINGS = 32
_DEEP = 2  # levels of loops inside a loop
_MOST_WALKS_OF_A_NEST = 1000
_NO_LIMIT = 2**31 - 1  # exporters write a while loop as one of so many iterations, or more


@operator("Loop")
def loop(op: Op, trips: Tensor | None, condition: Tensor | None, *carried: Fact, body: Graph) -> list[Fact]:
    state = _Loop(op, body, trips, condition)
    op.provisional()
    if state.limit == 0 or state.starts == 0:
        return state.never_run(carried)
    try:
        return state.by_induction(carried)
    except ShapeError:
        if state.surely_starts:
            raise
        # The body fails wherever it runs, so the model runs only where the loop is skipped.
        if state.starts is not None and (trips is None or state.limit is not None):
            op.require(eq(state.starts, 0), *([] if state.limit is None else [eq(state.limit, 0)]))
        else:
            op.assume(f"node {op.name!r} runs no iteration: its body cannot run")
        return state.never_run(carried)


class _Loop:
    def __init__(self, op: Op, body: Graph, trips: Tensor | None, condition: Tensor | None) -> None:
        self.op, self.body = op, body
        self.starts: Size | None = 1 if condition is None else condition.item
        self.bounded = trips is not None and not (isinstance(trips.item, int) and trips.item >= _NO_LIMIT)
        known = trips is not None and self.bounded and trips.item is not None
        self.limit: Size | None = op.maximum(trips.item, 0) if trips and known else None
        self.surely_starts = self.starts == 1 and (
            not self.bounded or (self.limit is not None and bool(op.decide(ge(self.limit, 1))))
        )
        self.counter = op.counter(None if self.limit is None else self.limit - 1)
        self.number_shape, self.flag_shape = (_shape_of_one(body, at) for at in range(2))
        self.varying: set[Size] = set()  # unknowns that stand for a size which changes in no pattern that we know

    def never_run(self, carried: Sequence[Fact]) -> list[Fact]:
        stacked = self.op.output_count - len(carried)
        if stacked > 0:  # onnxruntime makes up their shapes from whatever the body declares
            self.op.gap("it runs no iteration, so the shapes of its scan outputs are undefined")
        return [*carried, *[Tensor(UNDEFINED, None)] * stacked]

    def iteration(self, number: Size, carried: Sequence[Fact]) -> Trace:
        inputs = [Tensor(INT64, self.number_shape, [number]), Tensor(BOOL, self.flag_shape, [1]), *carried]
        is_reached = [] if self.limit is None or self.surely_starts else [ge(self.limit, 1)]
        return self.op.run(self.body, inputs, is_reached)

    def by_induction(self, initial: Sequence[Fact]) -> list[Fact]:
        start, first = self.op.nodes_walked, self.iteration(0, initial)
        if _loop_depth(self.body) >= _DEEP:  # iteration by iteration, each level would multiply the work
            if self.op.nodes_walked - start > _MOST_WALKS_OF_A_NEST * _nodes_in(self.body):
                raise Undetermined("its loops nest too deeply to be followed")
            return self._finished(*self._proven(self._extrapolated(initial, first)))
        is_short = isinstance(self.limit, int) and self.limit <= _MAX_UNROLLED_ITERATIONS
        if is_short and (unrolled := self._unrolled(first, initial, inf)) is not None:
            return unrolled
        try:
            carried, trace = self._proven(self._extrapolated(initial, first))
        except Undetermined:
            if is_short or (unrolled := self._unrolled(first, initial, _UNROLLING_BUDGET)) is None:
                raise
            return unrolled
        is_vague = self.varying or self._iterations(trace.outputs[0]) is None
        if is_vague and not is_short and (unrolled := self._unrolled(first, initial, _UNROLLING_BUDGET)) is not None:
            return unrolled
        return self._finished(carried, trace)

    def _proven(self, guess: list[Fact]) -> tuple[list[Fact], Trace]:
        """What holds at the start of every iteration, and the walk of that iteration."""
        try:
            for _ in range(_MAX_WIDENINGS):
                trace = self.iteration(self.counter, guess)
                proven = self._checked(guess, trace)
                if [fact.key() for fact in proven] == [fact.key() for fact in guess]:
                    return guess, trace
                guess = proven
        except ShapeError as error:  # the guess may be what is at fault
            raise Undetermined(f"its later iterations are not understood: {error}") from None
        raise Undetermined("its carried shapes do not settle")

    def _extrapolated(self, initial: Sequence[Fact], first: Trace) -> list[Fact]:
        """Guess that each size changes in every iteration as it does in the first."""
        per_iteration = {str(unknown.symbol) for unknown in first.findings.unknowns}

        def elements(before: Element, after: Element) -> Element:
            if not isinstance(before, int | Dim) or not isinstance(after, int | Dim):
                return before if before == after else None
            return before + self.counter * (after - before) if per_iteration.isdisjoint(symbols_of(after)) else None

        def sizes(before: Size, after: Size) -> Size:
            size: Size | None = before if first.decide(eq(before, after)) else elements(before, after)
            return self._varying() if size is None else size

        guess = map(Merger(sizes, elements), initial, first.outputs[1:])
        return [_without_item_sizes(fact, per_iteration) for fact in guess]

    def _checked(self, guess: Sequence[Fact], trace: Trace) -> list[Fact]:
        """The guess, without the parts that an iteration does not preserve: the induction step."""
        next_iteration = Substitution({str(self.counter): self.counter + 1})

        def elements(guessed: Element, actual: Element) -> Element:
            if isinstance(guessed, int | Dim) and isinstance(actual, int | Dim):
                return guessed if trace.decide(eq(next_iteration(guessed), actual)) else None
            return guessed if guessed == actual else None

        def sizes(guessed: Size, actual: Size) -> Size:
            return guessed if guessed in self.varying or elements(guessed, actual) is not None else self._varying()

        changing = {str(size) for size in (self.counter, *self.varying, *(u.symbol for u in trace.findings.unknowns))}
        checked = map(Merger(sizes, elements), guess, map(_in_runs_like, guess, trace.outputs[1:]))
        return [_without_item_sizes(fact, changing) for fact in checked]

    def _varying(self) -> Size:
        self.varying.add(size := self.op.unknown())
        return size

    def _finished(self, carried: Sequence[Fact], trace: Trace) -> list[Fact]:
        op, name = self.op, str(self.counter)
        iterations = self._iterations(trace.outputs[0])
        exact = iterations is not None
        if iterations is None:
            known_to_run_out = trace.outputs[0].values == (1,) and self.starts == 1
            iterations = (
                op.size_from(0)
                if known_to_run_out and self.bounded
                else op.unknown(self.limit, int(self.surely_starts))
            )
        at_first, at_last = Substitution({name: 0}), Substitution({name: iterations - 1})
        changing = {str(size) for size in (*self.varying, *(unknown.symbol for unknown in trace.findings.unknowns))}
        if changing:
            op.assume(
                f"the cost of node {op.name!r} takes {', '.join(sorted(changing))} as the same in every iteration"
            )
        # A requirement of every iteration must hold in the first and in the last.
        trace.findings.constraints = [
            constraint._replace(
                clause=tuple(r.map(change) for r in constraint.clause),
                inputs=[x and x.map(change) for x in constraint.inputs],
            )
            for constraint in trace.findings.constraints
            if not any(changing & (symbols_of(r.left) | symbols_of(r.right)) for r in constraint.clause)
            for change in ([at_first, at_last] if exact else [at_first])
        ]
        may_be_skipped = not op.decide(ge(iterations, 1))
        branch = f"the body of {op.name}" if may_be_skipped and not exact else None
        op.include(
            Body(trace, iterations, self.counter), (eq(iterations, 0),) if may_be_skipped and exact else (), branch
        )
        items = trace.outputs[1 + len(carried) :]
        if items and may_be_skipped:
            op.assume(
                f"node {op.name!r} runs at least one iteration, without which its scan outputs have no defined shape"
            )
        stacked = []
        for item in items:
            if exact and item.dims is not None:  # onnxruntime compares only their bytes, and keeps the first shape
                op.require(eq(at_first(product(item.dims)), at_last(product(item.dims))), le(iterations, 1))
            settled = item.dims is not None and not any({*map(str, self.varying)} & symbols_of(s) for s in item.dims)
            stacked.append(Tensor(item.dtype, (iterations, *map(at_first, item.dims or ())) if settled else None))
        return [*(fact.map(Substitution({name: iterations})) for fact in carried), *stacked]

    def _iterations(self, goes_on: Fact) -> Size | None:
        """How many iterations run, where sizes alone settle that."""
        flag = goes_on.values[0] if goes_on.values else None
        if flag is None or self.starts is None or (self.bounded and self.limit is None):
            return None
        if flag == 1:
            return None if self.limit is None else self.limit * self.starts
        iterations: Size = 1
        if flag != 0:
            left, sign, right = meaning_of(flag)
            counter = atom_of(self.counter)
            if sign != "<=" or counter is None:
                return None
            # It goes on while margin + slope*iteration >= 0.
            slope, margin = factor_out(right - left, counter)
            if str(self.counter) in symbols_of(margin) or not isinstance(slope, int) or slope >= 0:
                return None
            iterations = maximum(0, margin // -slope + 1) + 1
        return (iterations if self.limit is None else minimum(iterations, self.limit)) * self.starts

    def _each_iteration(self, first: Trace, carried: slice, budget: float) -> list[Trace] | None:
        """The walk of every iteration, where it is certain which iterations run."""
        if self.starts != 1 or (self.bounded and not isinstance(self.limit, int)):
            return None
        traces, stop = [first], self.op.nodes_walked + budget
        while not (last := traces[-1]).findings.unknowns:
            if len(traces) == self.limit or last.outputs[0].values == (0,):
                return traces
            if last.outputs[0].values != (1,) or self.op.nodes_walked > stop:
                break
            sizes = (size for fact in last.outputs[carried] for size in fact.dims or ())
            if budget < inf and any(len(str(size)) > _MAX_UNROLLED_TEXT for size in sizes):
                break
            try:
                traces.append(self.iteration(len(traces), last.outputs[carried]))
            except LimitError:
                if budget == inf:
                    raise
                break
        return None

    def _unrolled(self, first: Trace, initial: Sequence[Fact], budget: float) -> list[Fact] | None:
        """Walk iteration after iteration, which is exact whatever the shapes do."""
        carried = slice(1, 1 + len(initial))
        if (traces := self._each_iteration(first, carried, budget)) is None:
            return None
        self.op.withdraw(self.varying)
        for trace in traces:
            self.op.include(Body(trace))
        stacked = []
        for items in zip(*(trace.outputs[carried.stop :] for trace in traces)):
            shapes = [item.dims for item in items if item.dims is not None]
            if shapes:
                self.op.require_equal(*map(product, shapes))
            stacked.append(Tensor(items[0].dtype, None if items[0].dims is None else (len(items), *shapes[0])))
        return [*traces[-1].outputs[carried], *stacked]


def _loop_depth(graph: Graph) -> int:
    bodies = ((node, body) for node in graph.nodes for body in node.signature.bodies.values())
    return max(((node.op_type == "Loop") + _loop_depth(body) for node, body in bodies), default=0)


def _nodes_in(graph: Graph) -> int:
    return sum(1 + sum(map(_nodes_in, node.signature.bodies.values())) for node in graph.nodes)


def _shape_of_one(body: Graph, input_index: int) -> tuple[int, ...]:
    """onnxruntime passes the counter and the condition as scalars, unless the body declares a rank above 0."""
    declared = body.proto.input[input_index] if input_index < len(body.inputs) else None
    return (1,) if isinstance(declared, ValueInfoProto) and declared.type.tensor_type.shape.dim else ()


def _without_item_sizes(fact: Fact, changing: set[str]) -> Fact:
    """Forget the sizes of a sequence's tensors that change between iterations: it holds tensors from many."""
    if isinstance(fact, OptionalValue):
        return OptionalValue(_without_item_sizes(fact.content, changing), fact.present)
    if not isinstance(fact, TensorSequence) or fact.runs is None:
        return fact

    def steady(item: Tensor) -> Tensor:
        outline = outline_of(item)
        if outline is None:
            return item
        return outlined(item.dtype, [None if n is None or changing & symbols_of(n) else n for n in outline])

    return TensorSequence(fact.dtype, tuple((count, steady(item)) for count, item in fact.runs))


def _in_runs_like(guess: Fact, fact: Fact) -> Fact:
    """A sequence with the newest tensors folded into its last run, so that runs do not pile up."""
    if not (isinstance(guess, TensorSequence) and guess.runs and isinstance(fact, TensorSequence) and fact.runs):
        return fact
    last = len(guess.runs) - 1
    if len(rest := fact.runs[last:]) < 2:
        return fact
    folded = total(count for count, _ in rest), common_item(fact.dtype, (item for _, item in rest))
    return TensorSequence(fact.dtype, (*fact.runs[:last], folded))
