"""Small integer inputs whose elements are sizes, such as a grid of (time, height, width)."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from onnx import NodeProto

from shapewise.dims import Dim, Size, symbol
from shapewise.errors import LimitError, ShapeError
from shapewise.graph.dtypes import INT32, INT64
from shapewise.graph.records import Node
from shapewise.infer.inputs import INPUT, fresh_name
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Invented, Trace

_MOST_ELEMENTS = 8


def with_element_symbols(
    trace: Trace, inputs: Mapping[str, Fact], taken: Collection[str], walk: Callable[[Mapping[str, Fact]], Trace]
) -> Trace:
    """A walk in which such elements are symbols from the start, if that leaves fewer unknowns than `trace` has."""
    symbols = {
        (name, at): symbol(fresh_name(f"{name}_{at}", taken), 0)
        for name, fact in inputs.items()
        if isinstance(fact, Tensor) and fact.dtype in (INT32, INT64) and fact.values is None and fact.is_small
        for at in range(int(fact.size) if fact.size <= _MOST_ELEMENTS else 0)
    }
    while symbols and len(trace.findings.unknowns) > 1:
        try:
            other = walk({name: _holding(name, fact, symbols) for name, fact in inputs.items()})
        except (ShapeError, LimitError):
            break
        # Keep only the elements that end up as a dimension. Any other may be negative, so it stays unknown.
        olds = {
            new: old
            for name, fact in other.facts.items()
            for old, new in zip(trace.facts[name].dims or (), fact.dims or ())
        }
        if (sizes := {key: each for key, each in symbols.items() if each in olds}) != symbols:
            symbols = sizes
            continue
        found, before = other.findings, trace.findings
        if len(symbols) + len(found.unknowns) >= len(before.unknowns) or len(found.gaps) > len(before.gaps):
            break
        places: dict[Size, str] = {each.symbol: each.by_place for each in before.unknowns}
        found.unknowns[:0] = (
            Invented(each, Node(INPUT, (), (name,), -1, NodeProto()), None, places.get(olds[each], str(each)))
            for (name, _), each in symbols.items()
        )
        found.assumptions.append(f"{', '.join(map(str, symbols.values()))}, which are inputs' values, are not negative")
        found.provisional = found.may_hide_faults = True
        return other
    return trace


def _holding(name: str, fact: Fact, symbols: Mapping[tuple[str, int], Dim]) -> Fact:
    if not isinstance(fact, Tensor) or all(name != each for each, _ in symbols):
        return fact
    return Tensor(fact.dtype, fact.dims, [symbols.get((name, at)) for at in range(int(fact.size))])
