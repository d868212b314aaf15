"""The macs, flops and traffic of each node, and their totals."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import pairwise, zip_longest
from math import factorial
from typing import NamedTuple

from shapewise.cost.load_time import fixed_tensors, varying_in
from shapewise.cost.placeholders import placeholder
from shapewise.cost.widths import Widths
from shapewise.dims import Dim, Size, Substitution, maximum, product, symbols_of, total
from shapewise.dims.expr.core import atom_of, atoms_of, terms_of
from shapewise.graph.records import Node
from shapewise.io.checkpoint import NOTHING
from shapewise.io.training import FORWARD, UPDATE, TrainingStep
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Append, Body, Factors, Step, Trace

Densities = Sequence[Fraction | None]  # for each input of a node that is stored quantised, its bytes for an element

_MAX_ITERATIONS_ADDED_UP = 4096


class Work(NamedTuple):
    macs: Size = 0
    flops: Size = 0
    traffic: Size = 0
    load_macs: Size = 0  # the part of `macs` that is done at load time
    load_flops: Size = 0


def add_up(works: Iterable[Work]) -> Work:
    counted = Counter(works)
    return Work(*(total([work[at] * n for work, n in counted.items()]) for at in range(len(Work._fields))))


class WorkSheet:
    """The work of one graph, of whose inputs and captures only `varying` differ from run to run."""

    def __init__(
        self,
        trace: Trace,
        varying: Collection[str],
        widths: Widths,
        place: str = "",
        *,
        shared: Mapping[str, str] | None = None,
    ) -> None:
        """`shared` maps an input to the output that lives in its buffer."""
        self._in_place = _written_in_place(trace, shared) if shared else set()
        self._shared = shared or {}
        self.trace, self._widths, self._place = trace, widths, place
        self.fixed = fixed_tensors(trace, varying)

    def is_load_time(self, node: Node) -> bool:
        return self.fixed.issuperset(node.outputs if any(node.outputs) else node.inputs)  # it may only write in place

    @cached_property
    def total(self) -> Work:
        return add_up(self.by_node)

    @cached_property
    def by_node(self) -> list[Work]:
        known: dict[Hashable, Work] = {}
        works = []
        for node, step in zip(self.trace.graph.nodes, self.trace.steps):
            at_load = self.fixed.issuperset(node.outputs) and any(node.outputs)
            appends = tuple(each for each in step.appends if (node, each.output) in self._in_place)
            densities = tuple(map(self._densities.get, node.inputs)) if self._densities else ()
            key: Hashable = step, at_load, densities, appends
            if step.bodies:
                key = key, tuple(name in self.fixed for name in node.reads), tuple(self._shared_outputs(node).values())
            work = known.get(key)
            if work is None:
                figures = (
                    self._of_bodies(node, step)
                    if step.bodies and step.costed
                    else figures_of(node, step, self._widths, appends, densities)
                )
                if at_load:
                    figures = (*figures[:2], 0, *figures[:2])
                work = Work(*(self._or_placeholder(node, *pair) for pair in zip(Work._fields, figures)))
                if None not in figures:
                    known[key] = work
            works.append(work)
        return works

    @cached_property
    def _densities(self) -> dict[str, Fraction]:
        """The bytes per element of a checkpoint's quantised weights, and of their views.

        It is 0 where the quantisation is not understood, so that the estimated time stays a lower bound.
        """
        widths, facts, densities = self._widths, self.trace.facts, {}
        for name, stored in widths.stored.items():
            if name in facts and (stored is None or stored.is_quantized):
                count = int(product(facts[name].dims or ()))
                densities[name] = Fraction(widths.stored_bytes(stored or NOTHING), max(count, 1))
        for node, step in zip(self.trace.graph.nodes, self.trace.steps if densities else ()):
            if step.operator and step.operator.view and node.inputs and node.inputs[0] in densities:
                densities[node.outputs[0]] = densities[node.inputs[0]]
        return densities

    def _or_placeholder(self, node: Node, field: str, figure: Size | None) -> Size:
        return placeholder(field.removeprefix("load_"), f"{self._place}{node.index}") if figure is None else figure

    def of_body(self, node: Node, body: Body, which: int) -> WorkSheet:
        """For one iteration of one of a node's bodies."""
        place = f"{self._place}{node.index}_{which}_"
        shared = {old: body.trace.graph.outputs[at] for old, at in self._shared_outputs(node).items()}
        return WorkSheet(body.trace, varying_in(body, node, self.fixed), self._widths, place, shared=shared)

    def _shared_outputs(self, node: Node) -> dict[str, int]:
        """By input, the output of an If that lives in its buffer. A branch writes straight into that."""
        outputs = node.outputs if node.op_type == "If" else ()
        return {old: outputs.index(new) for old, new in self._shared.items() if new in outputs}

    def _of_bodies(self, node: Node, step: Step) -> tuple[Size | None, ...]:
        choices = []
        for at, body in enumerate(step.bodies):
            work = self.of_body(node, body, at).total
            choices.append([over_iterations(figure, body) for figure in work])
        return tuple(_joined(figures, step.bodies[0].is_choice) for figures in zip(*choices))


class StepWorkSheet(WorkSheet):
    """The graph of a step of training has one batch, whose nodes run again for each that is accumulated."""

    def __init__(self, trace: Trace, varying: Collection[str], widths: Widths, step: TrainingStep) -> None:
        super().__init__(trace, varying, widths)
        self._step = step

    @cached_property
    def by_node(self) -> list[Work]:
        works, batches = super().by_node, self._step.training.accumulate
        if batches == 1:
            return works
        names = [node.name for node in self.trace.graph.nodes]
        start, end = (names.index(self._step.starts[phase]) for phase in (FORWARD, UPDATE))
        repeated = {work: Work(*(batches * figure for figure in work)) for work in set(works[start:end])}
        return [*works[:start], *map(repeated.__getitem__, works[start:end]), *works[end:]]


def _joined(figures: tuple[Size | None, ...], is_choice: bool) -> Size | None:
    """The costliest of several branches, or the sum of several iterations."""
    known = [figure for figure in figures if figure is not None]
    if len(known) < len(figures):
        return None
    return maximum(*known) if is_choice else total(known)


def _written_in_place(trace: Trace, shared: Mapping[str, str]) -> set[tuple[Node, int]]:
    """Each (node, output) that appends to a KV cache inside the old cache's buffer. It looks through views."""
    buffers: dict[str, str] = {}
    appended: dict[tuple[str, str], tuple[Node, int]] = {}
    for node, step in zip(trace.graph.nodes, trace.steps):
        if step.operator and step.operator.view and node.inputs and node.outputs:
            buffers[node.outputs[0]] = buffers.get(node.inputs[0], node.inputs[0])
        for each in (each for each in step.appends if each.output < len(node.outputs)):
            old = node.inputs[each.input]
            appended[buffers.get(old, old), node.outputs[each.output]] = node, each.output
    pairs = ((old, buffers.get(new, new)) for old, new in shared.items())
    return {appended[pair] for pair in pairs if pair in appended}


def figures_of(
    node: Node, step: Step, widths: Widths, in_place: Sequence[Append] = (), densities: Densities = ()
) -> tuple[Size | None, ...]:
    operator = step.operator
    if operator and operator.view and not operator.mutates:
        return 0, 0, 0
    if operator is None or not step.costed:
        return None, None, None
    arithmetic = step.arithmetic
    if operator.flops and isinstance(first := step.outputs[0], Tensor):
        arithmetic += ((operator.flops, first),)
    macs, other = _sum_of_products(step.contractions), _sum_of_products(arithmetic)
    flops = None if macs is None or other is None else 2 * macs + other
    return macs, flops, _traffic(node, step, widths, in_place, densities)


def _sum_of_products(terms: Iterable[Factors]) -> Size | None:
    products = []
    for factors in terms:
        if any(isinstance(factor, Tensor) and factor.dims is None for factor in factors):
            return None
        products.append(product([f.size if isinstance(f, Tensor) else f for f in factors]))
    return total(products)


def _traffic(node: Node, step: Step, widths: Widths, in_place: Sequence[Append], densities: Densities) -> Size | None:
    def nbytes(fact: Fact, part: Factors | None, density: Fraction | None = None) -> Size | None:
        if density is not None and isinstance(fact, Tensor):
            count = _sum_of_products([(fact,) if part is None else part])
            return None if count is None else count * density.numerator // density.denominator
        if part is None:
            return widths.nbytes(fact)
        count = _sum_of_products([part])
        return count if count is None or count == 0 else Tensor(widths.dtype(fact.dtype), (count,)).nbytes

    read = {**(step.reads or {}), **{each.input: each.read for each in in_place}}
    written = {**(step.writes or {}), **{each.output: each.written for each in in_place}}
    moved = [nbytes(fact, written.get(at)) for at, (fact, name) in enumerate(zip(step.outputs, node.outputs)) if name]
    inputs = enumerate(zip_longest(step.inputs, densities))
    moved += [nbytes(fact, read.get(at), density) for at, (fact, density) in inputs if fact is not None]
    known = [size for size in moved if size is not None]
    return total(known) if len(known) == len(moved) else None


def over_iterations(figure: Size, body: Body) -> Size | None:
    """The sum of a figure over a loop's iterations, where it has a closed form or the iterations are few."""
    if body.counter is None or (name := str(body.counter)) not in symbols_of(figure):
        return figure * body.times
    counter = atom_of(body.counter)
    if any(name in atom.names and atom is not counter for atom in atoms_of(figure)):
        if isinstance(body.times, Dim) or body.times > _MAX_ITERATIONS_ADDED_UP:
            return None
        return total(Substitution({name: iteration})(figure) for iteration in range(body.times))
    # Newton's series: the k-th difference at 0, times (iterations choose k+1).
    degree = max(monomial.count(counter) for monomial in terms_of(figure))
    differences = [Substitution({name: iteration})(figure) for iteration in range(degree + 1)]
    scale, scaled = factorial(degree + 1), []
    for k in range(degree + 1):
        scaled.append(product([differences[0], scale // factorial(k + 1), *(body.times - j for j in range(k + 1))]))
        differences = [after - before for before, after in pairwise(differences)]
    return total(scaled) // scale
