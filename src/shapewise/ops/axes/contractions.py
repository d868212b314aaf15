"""Products, convolutions and attention kernels."""

from __future__ import annotations

from collections.abc import Iterator

from shapewise.opkit.axes import NodeAxes, axes_of
from shapewise.opkit.indexing import Link


@axes_of("MatMul", "MatMulInteger")
@axes_of("FusedMatMul", domain="com.microsoft")
def matmul(node: NodeAxes) -> Iterator[Link]:
    left, right = node.input(0).rank, node.input(1).rank
    many = [at for at in node.given[2:] if node.input(at).size != 1]  # zero points
    has_many_zero_points = any(at == 2 or node.input(at).rank > 1 for at in many)
    if min(left, right) < 2 or has_many_zero_points or node.attribute("transBatchA") or node.attribute("transBatchB"):
        return
    yield from node.all_but([-2, -1], (0, 1))
    yield node.link(node.rank - 2, {0: left - (1 if node.attribute("transA") else 2)})
    yield node.link(node.rank - 1, {1: right - (2 if node.attribute("transB") else 1), **dict.fromkeys(many, 0)})


@axes_of("MatMulNBits", "MatMulBnb4", domain="com.microsoft")
def packed_matmul(node: NodeAxes) -> Iterator[Link]:
    return node.all_but([-1])


@axes_of("Gemm")
def gemm(node: NodeAxes) -> Iterator[Link]:
    for axis, own in enumerate((int(bool(node.attribute("transA"))), int(not node.attribute("transB")))):
        yield node.link(axis, {axis: own, **node.aligned(axis, [2]).inputs})._replace(broadcasts=True)


@axes_of("Einsum")
def einsum(node: NodeAxes) -> Iterator[Link]:
    terms, arrow, result = node.attribute("equation").decode().replace(" ", "").partition("->")
    operands = [_letters(term, node.input(at).rank) for at, term in enumerate(terms.split(","))]
    for axis, letter in enumerate(_letters(result, node.rank) if arrow else ()):
        if all(letters.count(letter) <= 1 for letters in operands):
            yield node.link(axis, {at: each.index(letter) for at, each in enumerate(operands) if letter in each})


def _letters(term: str, rank: int) -> list[str | int]:
    """An ellipsis stands for numbers that count from its end."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


@axes_of("LSTM", "GRU", "RNN")
def recurrent(node: NodeAxes) -> Iterator[Link]:
    if not node.attribute("layout"):
        inputs = node.link(1, {0: 1, 4: 0, 5: 1, 6: 1}).inputs
        yield Link(inputs, {at: 1 if at else 2 for at in node.made})


@axes_of("ConvInteger", "QLinearConv")
def integer_convolution(node: NodeAxes) -> list[Link]:
    return [node.link(0, {0: 0})]


@axes_of("Conv", "ConvTranspose")
def convolution(node: NodeAxes) -> Iterator[Link]:
    yield node.link(0, {0: 0})
    count = node.rank - 2
    pads, strides = node.attribute("pads") or [0] * 2 * count, node.attribute("strides") or [1] * count
    for at, size in enumerate(node.input(1).shape[2:] if node.node.op_type == "Conv" else ()):
        if size == 1 and strides[at] == 1 and not any(pads[at::count]):
            yield node.link(at + 2, {0: at + 2})


@axes_of("Attention")
def attention(node: NodeAxes) -> Iterator[Link]:
    mask = node.input(3).rank if 3 in node.given else 0
    yield node.link(0, dict.fromkeys((0, 1, 2, 4, 5, 6), 0) | {3: mask - 4})
    counts_positions = node.attribute("is_causal") or any("window" in name for name in node.node.signature.attributes)
    if node.made == [0] and 6 not in node.given and not counts_positions:
        yield node.link(node.rank - 2, {0: node.rank - 2, 3: mask - 2})


@axes_of("MultiHeadAttention", domain="com.microsoft")
def multi_head_attention(node: NodeAxes) -> Iterator[Link]:
    if node.input(0).rank == 3 and set(node.given) <= {0, 1, 2, 3, 5, 6, 7}:
        yield node.link(0, dict.fromkeys((0, 1, 2, 5, 6, 7), 0))
        if node.made == [0] and not node.attribute("unidirectional"):
            yield node.link(1, {0: 1, 5: 2})


@axes_of("RotaryEmbedding")
def rotary(node: NodeAxes) -> Iterator[Link]:
    positions = [3] if 3 in node.given else [1, 2]
    yield node.link(0, dict.fromkeys((0, *positions), 0))
    yield node.link(node.rank - 2, {0: node.rank - 2, **dict.fromkeys(positions, 1)})


@axes_of("RotaryEmbedding", domain="com.microsoft")
def runtime_rotary(node: NodeAxes) -> Iterator[Link]:
    if node.input(1).rank == 2:
        yield node.link(0, {0: 0, 1: 0})


@axes_of("GroupQueryAttention", domain="com.microsoft")
def grouped_attention(node: NodeAxes) -> Iterator[Link]:
    if set(node.given) <= {*range(12), 16}:
        yield node.link(0, dict.fromkeys((0, 1, 2, 3, 4, 5, 9, 10, 16), 0))


@axes_of("Attention", domain="com.microsoft")
def projecting_attention(node: NodeAxes) -> Iterator[Link]:
    """A mask of rank 1 may hold several lists of lengths, one after the other."""
    has_plain_mask = 3 not in node.given or node.input(3).shape[0] == node.output()[0]
    if node.made == [0] and set(node.given) <= {0, 1, 2, 3, 5} and has_plain_mask:
        yield node.link(0, dict.fromkeys((0, 3, 5), 0))
