"""onnxruntime's matrix products with a transposition or an activation built in, and its mixtures of experts."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import Size, le, product
from shapewise.graph.dtypes import FLOAT
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Shape, Tensor
from shapewise.ops.common.heads import SOFTMAX_FLOPS
from shapewise.ops.common.shapes import add_bias
from shapewise.ops.onnx.matmul import gemm_product, link_gemm, link_product, matrix_product

_ACTIVATION_FLOPS = {"": 0, "none": 0, "identity": 0, "sigmoid": 3, "silu": 4, "swiglu": 5, "geglu": 2}  # others: 1


def _activation_flops(name: str) -> int:
    return _ACTIVATION_FLOPS.get(name.lower(), 1)


def _activated(op: Op, result: Tensor) -> Tensor:
    op.flops(_activation_flops(op.attribute("activation", "")), result)
    return result


def _turned(op: Op, x: Tensor, side: str) -> Shape:
    shape = x.shape
    if op.attribute(f"transBatch{side}"):
        if x.rank < 3 or op.inputs[0].rank != op.inputs[1].rank:
            raise CannotRun("transposing a batch needs two inputs of the same rank, at least 3")
        shape = (*shape[1:-1], shape[0], shape[-1])
    return (*shape[:-2], *reversed(shape[-2:])) if op.attribute(f"trans{side}") else shape


@operator("FusedMatMul", "TransposeMatMul", domain="com.microsoft", index_map="stated")
@operator("FusedMatMulActivation", domain="com.microsoft")
def fused_matmul(op: Op, a: Tensor, b: Tensor, *, alpha: float = 1) -> Tensor:
    result = a.with_shape(matrix_product(op, _turned(op, a, "A"), _turned(op, b, "B")))
    if not op.attribute("transBatchA") and not op.attribute("transBatchB"):
        link_product(op, 0, 1)
    if alpha != 1:
        op.flops(result)
    return _activated(op, result)


@operator("FusedGemm", domain="com.microsoft", index_map="stated")
@operator("GemmFloat8", domain="com.microsoft")
def fused_gemm(
    op: Op, a: Tensor, b: Tensor, c: Tensor | None = None, *, transA: int = 0, transB: int = 0, dtype: int = FLOAT
) -> Tensor:
    shape = gemm_product(op, a, b, c, transA, transB)
    link_gemm(op, transA, transB)
    return _activated(op, Tensor(dtype if op.op_type == "GemmFloat8" else a.dtype, shape))


@operator("GemmFastGelu", domain="com.microsoft", flops=1)
def gemm_gelu(op: Op, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return add_bias(op, x.with_shape(matrix_product(op, x.shape, weight.shape)), bias)


def _mix(op: Op, x: Tensor, router: Tensor, layers: Sequence[tuple[int, int, Size]]) -> Tensor:
    """Each token goes through k experts. A layer is (its first input, its last input, one expert's weight count)."""
    tokens, hidden, k = product(x.shape[:-1]), x.shape[-1], op.attribute("k", 1)
    op.require_equal(tokens, op.shape_of(router, 2)[0])
    experts = op.require_equal(router.shape[1], *(op.inputs[first].shape[0] for first, _, _ in layers))
    op.require(le(k, experts))
    most_used = op.minimum(experts, tokens * k)
    for first, last, weights in layers:
        op.macs(tokens, k, weights)
        for at, stored in enumerate(op.inputs[first : last + 1], first):
            if stored is not None:
                op.reads(at, most_used, *stored.shape[1:])
                if at == last:  # the bias
                    op.flops(tokens, k, *stored.shape[1:])
    inner = layers[1][2] // hidden
    op.flops(tokens, k, inner, _activation_flops(op.attribute("activation_type", "relu")) + (len(layers) == 3))
    op.flops(SOFTMAX_FLOPS, router)
    op.flops(2, k, x)  # the weighted sum
    return x.blank()


@operator("MoE", domain="com.microsoft")
def mixture_of_experts(op: Op, x: Tensor, router: Tensor) -> Tensor:
    present = [at for at in (2, 4, 6) if any(op.inputs[at : at + 1])]
    return _mix(op, x, router, [(at, at + 1, product(op.inputs[at].shape[1:])) for at in present])


@operator("QMoE", domain="com.microsoft")
def quantised_mixture_of_experts(op: Op, x: Tensor, router: Tensor, *, expert_weight_bits: int = 4) -> Tensor:
    layers = []
    for layer, at in enumerate((2, 5, 8), 1):
        if any(op.inputs[at : at + 1]):
            experts, *stored = op.inputs[at].shape
            weights = product(stored) * 8 // (op.attribute(f"fc{layer}_expert_weight_bits") or expert_weight_bits)
            op.packed(at, experts * weights)
            layers.append((at, at + 2, weights))
    return _mix(op, x, router, layers)
