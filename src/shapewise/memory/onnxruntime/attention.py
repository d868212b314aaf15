"""What the fused attention kernels allocate, in the order in which they do.

In float16 each thread converts the head that it works on. Any CPU may run the model, so all heads count at once.
"""

from __future__ import annotations

from shapewise.dims import Size, maximum, product
from shapewise.graph.dtypes import BOOL, FLOAT16
from shapewise.memory.onnxruntime.kernels import Kernel
from shapewise.opkit.tensor import Shape

_FLOAT = 4  # bytes


def attention_buffers(kernel: Kernel) -> list[Size]:
    if _is_standard(kernel):
        return _standard(kernel)
    return _grouped(kernel) if kernel.op_type == "GroupQueryAttention" else _by_head(kernel)


def attention_heap_bytes(kernel: Kernel) -> Size:
    """A product in float16 takes both operands and the result in float. Heads that are interleaved come whole."""
    query, y = kernel.inputs[0], kernel.outputs[0]
    if not (_is_standard(kernel) and query.fact.dtype == FLOAT16 and (scores := _scores(kernel))):
        return 0
    batch, heads, queries, keys = scores
    row = maximum(0, *query.dims[-1:], *y.dims[-1:])
    return _FLOAT * batch * heads * (queries * keys + (queries + keys) * row)


def _is_standard(kernel: Kernel) -> bool:
    return kernel.node is not None and not kernel.node.signature.domain


def _scores(kernel: Kernel) -> Shape:
    """The batch, heads, queries and keys. Empty where the kernel tiles its scores."""
    scores = kernel.step.scores if kernel.step else None
    return (scores.dims or ()) if scores else ()


def _standard(kernel: Kernel) -> list[Size]:
    """The scores; the mask, unless it can be added as it is; and for float16 the scores in float, for the softmax."""
    if not (scores := _scores(kernel)):
        return []
    query, mask = kernel.inputs[0], kernel.inputs[3] if kernel.has_input(3) else None
    buffers = [query.width * product(scores)]
    has_window = any(kernel.attribute(f"{side}_window_size", -1) != -1 for side in ("left", "right"))
    is_converted = mask is not None and (mask.fact.dtype == BOOL or mask.dims[-2:] != scores[-2:])
    if is_converted or has_window or kernel.attribute("is_causal"):
        buffers.append(query.width * product((*(mask.dims[:-2] if mask else ()), *scores[-2:])))
    if query.fact.dtype == FLOAT16:
        buffers.append(_FLOAT * product(scores))
    return buffers


def _by_head(kernel: Kernel) -> list[Size]:
    """Queries, keys and values by head; a mask for each sample; the scores; and the result by head. All are float."""
    y, scores = kernel.outputs[0], _scores(kernel)
    is_projected = kernel.op_type != "MultiHeadAttention"
    if is_projected:  # the weights have a column for each element of the three
        copies = [_FLOAT * product((*y.dims[:-1], *kernel.inputs[1].dims[-1:]))]
    else:
        copies = [value.nbytes for value in kernel.inputs[:3]]
    if scores:
        copies += [_FLOAT * scores[0] * product(scores[2:]), _FLOAT * product(scores)]
    return [*copies, y.nbytes]


def _grouped(kernel: Kernel) -> list[Size]:
    """Queries and keys are copied by head, and again when they are rotated. Each head has its own keys in float."""
    operands, y, scores = kernel.inputs[:3], kernel.outputs[0], _scores(kernel)
    buffers = [value.nbytes for value in operands] * 2
    if scores:
        buffers.append(_FLOAT * product(scores))
    if scores and y.fact.dtype == FLOAT16:
        batch, _, queries, keys = scores
        buffers += [_FLOAT * batch * rows * product(y.dims[2:]) for rows in (queries, queries + keys)]
    return buffers
