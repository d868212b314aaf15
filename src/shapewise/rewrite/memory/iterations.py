"""One walk of a Loop's body that holds in every iteration, for a Loop that was walked iteration by iteration."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import Size, symbol
from shapewise.dims.expr.atoms import symbols_in
from shapewise.errors import LimitError, ShapeError
from shapewise.infer.inputs import fresh_name
from shapewise.infer.program import Program
from shapewise.infer.walk import Shared, Walk
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Trace


def any_iteration(program: Program, iterations: Sequence[Trace]) -> Trace | None:
    """A size that differs between iterations becomes a symbol. None where more than sizes and values differ."""
    graph = iterations[0].graph
    taken = set(symbols_in(size for fact in iterations[0].facts.values() for size in fact.dims or ()))
    taken.update(program.symbols)
    changing: dict[tuple[Size, ...], Size] = {}  # sizes that change alike share a symbol

    def common(*sizes: Size) -> Size:
        if len(set(sizes)) > 1 and sizes not in changing:
            taken.add(name := fresh_name("changing", taken))
            changing[sizes] = symbol(name, 0)
        return changing.get(sizes, sizes[0])

    given: dict[str, Fact] = {}
    for name in (*graph.captures, *graph.inputs):
        facts = [trace.facts[name] for trace in iterations]
        shapes = [fact.dims for fact in facts if isinstance(fact, Tensor) and fact.dims is not None]
        if len({fact.key() for fact in facts}) == 1:
            given[name] = facts[0]
        elif len(shapes) == len(facts) and len(set(map(len, shapes))) == 1:
            given[name] = Tensor(facts[0].dtype, tuple(map(common, *shapes)))
        else:
            return None
    try:
        return Walk(Shared(program, {}, certain=True), graph, program.opsets).trace(given)
    except (ShapeError, LimitError):
        return None
