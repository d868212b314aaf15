"""MultiHeadAttention with a bias that varies only by key, as a padding mask does."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.dims import le
from shapewise.graph.dtypes import FLOAT
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.surgery import is_read
from shapewise.rewrite.options import ONNXRUNTIME

_FEWEST_KEYS = 128  # with fewer, the scores are so small that copying queries and keys costs more


@rule("KeyBias", "com.microsoft.MultiHeadAttention", rounds=True, target=ONNXRUNTIME)
def key_bias(edit: Edit, node: ir.Node) -> ir.Value | None:
    """Append each key's bias to that key, and a 1 to each query, so that attention need not store its scores."""
    q, k, v, *others = node.inputs
    repeat = edit.producer(others[2], "Expand", shared=True) if len(others) == 3 and not any(others[:2]) else None
    if repeat is None or any(map(is_read, node.outputs[1:])) or node.attributes.keys() - {"num_heads", "scale"}:
        return None
    row, heads = repeat.inputs[0], node.attributes.get_int("num_heads", 1)
    if [edit.fact(each).rank for each in (q, k, v, row)] != [3, 3, 3, 4] or edit.fact(q).dtype != FLOAT:
        return None
    _, keys, hidden = edit.fact(k).shape
    if edit.fact(row).shape[2] != 1 or not isinstance(hidden, int) or edit.holds(le(keys, _FEWEST_KEYS)):
        return None

    def widened(x: ir.Value | None, last: ir.Value) -> ir.Value:
        by_head = edit.add("Reshape", x, [0, 0, heads, hidden // heads])
        shape = edit.add("Concat", edit.add("Gather", edit.add("Shape", x), [0, 1]), [heads, 1], axis=0)
        joined = edit.add("Concat", by_head, edit.add("Expand", last, shape), axis=3)
        return edit.add("Reshape", joined, [0, 0, hidden + heads])

    # The kernel would scale the bias too, and the lowest float would overflow if it were divided by the scale first.
    scale = node.attributes.get_float("scale", 0.0) or (hidden // heads) ** -0.5
    queries = widened(edit.add("Mul", q, float(scale)), edit.store(1, "float32"))
    if edit.fact(row).shape[1] == 1:  # a Reshape to -1 would fail on an empty batch
        column = edit.add_with_axes("Unsqueeze", edit.add_with_axes("Squeeze", row, [1, 2]), [2, 3])
    else:
        column = edit.add("Transpose", row, perm=[0, 3, 1, 2])
    keys_with_bias = widened(k, column)
    return edit.add("com.microsoft.MultiHeadAttention", queries, keys_with_bias, v, num_heads=heads, scale=1.0)
