"""Where what a file declares contradicts what we derive."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from onnx import GraphProto, TypeProto

from shapewise.analysis.records import Conflict
from shapewise.dims import Size, eq, parse, symbols_of
from shapewise.errors import LimitError, UsageError
from shapewise.graph.dtypes import UNDEFINED, name_of
from shapewise.infer.inputs import declared_dims
from shapewise.infer.knowledge import Knowledge
from shapewise.opkit.tensor import Tensor
from shapewise.opkit.trace import Trace


def find_conflicts(
    graph: GraphProto, trace: Trace, symbols: Mapping[str, Size], change: Callable[[Size], Size]
) -> Iterator[Conflict]:
    judge = _Judge(trace, symbols, change)
    verdicts: dict[tuple[Tensor, bytes], Conflict | None] = {}
    for value in (*graph.value_info, *graph.output):
        if isinstance(fact := trace.facts.get(value.name), Tensor):
            key = fact, value.type.SerializeToString()
            if key not in verdicts:
                verdicts[key] = judge.conflict(value.type, fact.map(change))
            if found := verdicts[key]:
                yield Conflict(value.name, found.declared, found.derived)


class _Judge:
    def __init__(self, trace: Trace, symbols: Mapping[str, Size], change: Callable[[Size], Size]) -> None:
        self.symbols = symbols
        self.unknowns = {str(unknown.symbol) for unknown in trace.findings.unknowns}
        self.knowledge = Knowledge()
        self.related: set[str] = set()
        for general in trace.findings.clauses:
            self.knowledge.learn(clause := tuple(relation.map(change) for relation in general))
            for left, _, right in clause:
                if len(names := symbols_of(left) | symbols_of(right)) > 1:
                    self.related |= names

    def conflict(self, declared: TypeProto, fact: Tensor) -> Conflict | None:
        dtype, dims = declared.tensor_type.elem_type, declared_dims(declared)
        differs = UNDEFINED not in (dtype, fact.dtype) and dtype != fact.dtype
        if dims is not None and fact.dims is not None:
            differs |= len(dims) != len(fact.dims) or any(map(self._differ, dims, fact.dims))
        if not differs:
            return None
        shape = ",".join("?" if dim is None else str(dim) for dim in dims or ())
        return Conflict("", name_of(dtype) + ("" if dims == [] else f"[{shape}]"), repr(fact))

    def _differ(self, declared: int | str | None, derived: Size) -> bool:
        if declared is None:
            return False
        try:
            size = parse(declared, self.symbols) if isinstance(declared, str) else declared
        except (UsageError, LimitError):
            return False  # a name that says nothing about the inputs
        same = self.knowledge.decide(eq(size, derived))
        if same is not None:
            return not same
        # Exporters name a size by a symbol that the graph only loosely ties to it, such as `total` for past+seq.
        excused = self.unknowns | self.related if isinstance(declared, str) else self.unknowns
        return excused.isdisjoint(symbols_of(size - derived))
