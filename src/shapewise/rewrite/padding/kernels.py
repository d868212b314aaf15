"""The attention kernels whose treatment of padding is known, in the forms in which it is."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from shapewise.analysis.flow import Flow
from shapewise.analysis.roles.masks import HIDING
from shapewise.dims import Dim, Size
from shapewise.graph.records import Node

QUERIES, KEYS, VALUES = 0, 1, 2


class Kernel(NamedTuple):
    bias: int  # the input
    causal: str  # the attribute
    attributes: Collection[str]  # the others that it may have
    inputs: Collection[int] = ()  # the others that it may have
    is_causal_by_default: bool = False
    lengths: int | None = None  # the input that holds each row's last key
    # It makes queries, keys and values from its first input, and its bias from a mask: of [batch, seq], or lengths.
    projects: bool = False


_OF_RUNTIME = "num_heads", "scale", "mask_filter_value"
_KERNELS = {
    "Attention": Kernel(3, "is_causal", ("q_num_heads", "kv_num_heads", "scale", "softmax_precision")),
    "com.microsoft.MultiHeadAttention": Kernel(5, "unidirectional", _OF_RUNTIME, inputs=[3]),
    "com.microsoft.GroupQueryAttention": Kernel(
        10, "causal", (*_OF_RUNTIME, "kv_num_heads", "softcap"), [5, 6], is_causal_by_default=True, lengths=5
    ),
    "com.microsoft.Attention": Kernel(3, "unidirectional", (*_OF_RUNTIME, "qkv_hidden_sizes"), projects=True),
    "com.microsoft.QAttention": Kernel(5, "unidirectional", _OF_RUNTIME, inputs=[3, 4, 6, 7], projects=True),
}
_OFF_AT_ZERO = "softcap", "qk_matmul_output_mode", "do_rotary"


def kernel_of(flow: Flow, node: Node) -> Kernel | None:
    """For attention with a bias, and with no KV cache, window or other mask that would hide more keys."""
    if (kernel := _KERNELS.get(node.signature.qualified_name)) is None:
        return None
    attributes = {name for name in node.signature.attributes if name not in _OFF_AT_ZERO or node.attribute(name)}
    given, needed = {at for at, name in enumerate(node.inputs) if name}, {QUERIES, KEYS, VALUES, kernel.bias}
    if not attributes <= {kernel.causal, *kernel.attributes} or not needed <= given <= needed.union(kernel.inputs):
        return None
    queries, keys, bias = (flow.dims(node.inputs[at]) for at in (QUERIES, KEYS, kernel.bias))
    if kernel.projects:
        fits = len(queries) == 3 and len(bias) in (1, 2) and all(map(flow.same, bias, queries))
        return kernel if fits and node.attribute("mask_filter_value", HIDING) <= HIDING else None
    if {len(queries), len(keys)} - {3, 4} or not bias or not flow.same(bias[-1], keys[-2]):
        return None
    if is_causal(node, kernel) and not flow.same(queries[-2], keys[-2]):
        return None
    has_all_keys = kernel.lengths is None or _is_filled_with(flow, node.inputs[kernel.lengths], keys[-2] - 1)
    return kernel if has_all_keys else None


def _is_filled_with(flow: Flow, name: str, size: Size) -> bool:
    while not flow.facts[name].values and flow.made_by(name) in ("Expand", "Gather"):
        name = flow.producer[name].inputs[0]
    return all(isinstance(each, int | Dim) and flow.same(each, size) for each in flow.facts[name].values or [None])


def is_causal(node: Node, kernel: Kernel) -> bool:
    return bool(node.attribute(kernel.causal, kernel.is_causal_by_default))


def unrepeated(flow: Flow, bias: str) -> str:
    """The one row of a bias that is an Expand of it for each query. Any other bias as it is."""
    if flow.made_by(bias) == "Expand":
        row = flow.producer[bias].inputs[0]
        old, new = flow.dims(row), flow.dims(bias)
        if len(old) == len(new) == 4 and old[2] == 1 and flow.same(old[3], new[3]):
            return row
    return bias


def nan_guard(flow: Flow, node: Node) -> tuple[Node, Node] | None:
    """The two nodes of `Where(IsNaN(y), number, y)`, where nothing else reads the kernel's result `y`."""
    y, readers = node.outputs[0], flow.consumers[node.outputs[0]]
    if y in flow.outputs or [each.signature.qualified_name for each in readers] != ["IsNaN", "Where"]:
        return None
    test, choice = readers
    flags, number, kept = choice.inputs
    is_only_use = flags not in flow.outputs and flow.consumers.get(flags) == [choice]
    is_number = number in flow.fixed and flow.facts[number].dims == ()
    return (test, choice) if (flags, kept) == (test.outputs[0], y) and is_only_use and is_number else None
