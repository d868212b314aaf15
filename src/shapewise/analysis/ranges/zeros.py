"""Where a size of 0 gives a node an empty input. Its shapes may agree, and a runtime's kernel may still refuse it."""

from __future__ import annotations

from shapewise.analysis.model import SizedModel
from shapewise.graph.records import Node
from shapewise.opkit.trace import Trace

# onnxruntime runs each of these wherever the shapes agree.
TAKE_EMPTY_INPUTS = frozenset({
    *("Shape", "Size", "Identity", "Cast", "Unsqueeze", "Transpose", "Concat", "Slice", "Gather"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Relu"),
})  # fmt: skip
_TAKE_AN_EMPTY_CACHE = frozenset({"Attention", "MultiHeadAttention", "GroupQueryAttention"})


def node_that_may_refuse_zeros(model: SizedModel) -> Node | None:
    """The first that has an empty input and is not known to take it. Only a model with a size of 0 has one."""
    if 0 not in model.sizes.values() or not model.source.is_onnx:
        return None

    def first_in(trace: Trace) -> Node | None:
        for node, step in zip(trace.graph.nodes, trace.steps):
            facts = zip(node.inputs, step.inputs)
            empty = {name for name, fact in facts if fact and 0 in map(model.sized, fact.dims or ())}
            empty -= always_empty | (model.roles.cache.keys() if node.op_type in _TAKE_AN_EMPTY_CACHE else set())
            if empty and node.op_type not in TAKE_EMPTY_INPUTS:
                return node
            if inner := next(filter(None, (first_in(body.trace) for body in step.bodies)), None):
                return inner
        return None

    # Such as the `roi` of a Resize.
    always_empty = {name for name, fact in model.narrowing.general.trace.facts.items() if 0 in (fact.dims or ())}
    return first_in(model.trace)
