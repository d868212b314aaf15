"""A model that rounds a little differently in each run, which shows how far it magnifies rounding errors."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, NodeProto, helper

from shapewise.graph.dtypes import FLOAT
from shapewise.opkit.trace import Trace
from shapewise.runtime.stand_ins import StandIn, copy_of, graphs_in, replace_nodes
from shapewise.runtime.varied import Arrays

_FACTOR, _INVERSE = "shapewise.factor", "shapewise.inverse"
_FACTORS = 1.13, 1.37, 1.61, 1.83
# Two right kernels for one of these differ in their last bits. Plain arithmetic is exact, and may compute a size.
_INEXACT = """
    MatMul Gemm Einsum Conv ConvTranspose FusedMatMul FusedGemm FusedConv MatMulNBits LSTM GRU RNN STFT DFT
    Attention MultiHeadAttention GroupQueryAttention Softmax LogSoftmax ReduceMean ReduceL2 AveragePool
    GlobalAveragePool LayerNormalization SimplifiedLayerNormalization SkipLayerNormalization RMSNormalization
    SkipSimplifiedLayerNormalization InstanceNormalization GroupNormalization BatchNormalization
    Erf Gelu Tanh Sigmoid Sin Cos
"""


def jittered(proto: ModelProto, trace: Trace) -> ModelProto:
    """Each inexact float32 result is multiplied by a factor and by its inverse, which moves some last bits."""
    proto, floats, inexact = copy_of(proto), _floats_in(trace), _INEXACT.split()

    def stand_in(node: NodeProto) -> StandIn | None:
        if node.op_type not in inexact or not node.output or node.output[0] not in floats:
            return None
        new = StandIn(node)
        return new.giving(new.add("Mul", new.add("Mul", new.itself(), _FACTOR), _INVERSE))

    for graph in graphs_in(proto.graph):
        replace_nodes(graph, stand_in)
    proto.graph.input.extend(helper.make_tensor_value_info(name, FLOAT, ()) for name in (_FACTOR, _INVERSE))
    return proto


def jitters() -> Iterator[Arrays]:
    """For each run of a jittered model, the inputs to add."""
    for factor in _FACTORS:
        yield {_FACTOR: np.array(factor, np.float32), _INVERSE: np.array(1 / factor, np.float32)}


def _floats_in(trace: Trace) -> set[str]:
    """Two bodies may use one name, for tensors of different types."""
    traces = [trace]
    for each in traces:
        traces += [body.trace for step in each.steps for body in step.bodies]
    types = [(name, fact.dtype) for each in traces for name, fact in each.facts.items()]
    return {name for name, dtype in types if dtype == FLOAT} - {name for name, dtype in types if dtype != FLOAT}
