"""Pools whose SAME padding is negative at some sizes. Only some releases of onnxruntime run those."""

from __future__ import annotations

from collections.abc import Iterable

from shapewise.graph.records import Node
from shapewise.opkit.trace import Trace


def pool_that_may_refuse_sizes(traces: Iterable[Trace]) -> Node | None:
    """The first with a stride that is longer than its kernel."""
    for node in (node for trace in traces for node in trace.graph.nodes):
        if node.op_type in ("MaxPool", "AveragePool") and node.attribute("auto_pad", b"").startswith(b"SAME"):
            windows = zip(node.attribute("strides", ()), node.attribute("kernel_shape", ()))
            if any(stride > kernel for stride, kernel in windows):
                return node
    return None
