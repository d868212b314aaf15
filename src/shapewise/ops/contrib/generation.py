"""onnxruntime's text generators. Their outputs are padded to a known length, but their cost depends on the data."""

from __future__ import annotations

from shapewise.dims import Size, le, lt
from shapewise.graph.dtypes import INT32, UNDEFINED
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.opkit.trace import UNKNOWN_FACTOR

_DECODER_ONLY = 0


def _generate(op: Op, prompt: Tensor) -> tuple[Size, Size]:
    """The batch and the greatest length."""
    op.macs(UNKNOWN_FACTOR)
    op.reads(0, UNKNOWN_FACTOR)
    longest = op.size_from(1)
    if op.attribute("model_type", _DECODER_ONLY) == _DECODER_ONLY:  # whose output starts with the prompt
        op.require(lt(op.shape_of(prompt, 2)[1], longest))
    return prompt.shape[0], longest


@operator("GreedySearch", domain="com.microsoft")
@operator("Sampling", domain="com.microsoft", random=True)
def single_search(op: Op, prompt: Tensor) -> list[Tensor]:
    batch, longest = _generate(op, prompt)
    return [Tensor(INT32, (batch, longest)), Tensor(UNDEFINED, None)]


@operator("BeamSearch", "WhisperBeamSearch", domain="com.microsoft")
def beam_search(op: Op, prompt: Tensor) -> list[Tensor]:
    batch, longest = _generate(op, prompt)
    returned = op.size_from(4)
    op.require(le(returned, op.size_from(3)))
    # The scores have the type of the decoder's logits, and the other outputs are for debugging.
    return [
        Tensor(INT32, (batch, returned, longest)),
        Tensor(UNDEFINED, (batch, returned)),
        *[Tensor(UNDEFINED, None)] * 3,
    ]
