"""Where a graph computes attention, written out or in one kernel."""

from __future__ import annotations

from shapewise.analysis.flow import Flow
from shapewise.analysis.roles.paths import Use
from shapewise.graph.records import Node

_MOST_BETWEEN = 6  # nodes from a Softmax to its product: casts, views, dropout, quantisers
_RUNTIME_KERNELS = ("Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding")
# The tokens of their first input and output are on the last axis but one.
KERNELS = frozenset(
    [
        *("Attention", "RotaryEmbedding", "aten.scaled_dot_product_attention"),
        *(f"com.microsoft.{name}" for name in _RUNTIME_KERNELS),
    ]
)


def weighing(flow: Flow, softmax: Node) -> Use | None:
    """The product in which a Softmax's result weighs the values. None for one that gives a classifier's answer."""
    names = [softmax.outputs[0]]
    for _ in range(_MOST_BETWEEN):
        readers = [Use(flow, node, node.inputs.index(x)) for x in names for node in _readers(flow, x)]
        if products := [use for use in readers if use.step.contractions]:
            return next((use for use in products if not flow.fixed.intersection(use.node.inputs[:2])), None)
        names = list(dict.fromkeys(use.node.outputs[0] for use in readers))
    return None


def _readers(flow: Flow, name: str) -> list[Node]:
    readers = (node for node in flow.consumers.get(name, ()) if name in node.inputs and node.outputs)
    return [node for node in readers if node.op_type not in ("Shape", "Size", "TopK")]
