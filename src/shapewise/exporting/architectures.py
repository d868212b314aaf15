"""How a transformers model is exported, where its user gives no inputs."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from shapewise.errors import UsageError, not_found
from shapewise.exporting.decoders import Decoder, NoCacheError
from shapewise.exporting.exportable import Exportable
from shapewise.exporting.forward import Forward
from shapewise.exporting.parts import DecoderPart, EncoderPart
from shapewise.torch.checkpoints.building import fetching_nothing
from shapewise.torch.checkpoints.inputs import content_of
from shapewise.torch.checkpoints.tracing import is_decoder
from shapewise.torch.snapshot import Snapshot

_PARTS = {"encoder": EncoderPart, "decoder": DecoderPart}
_IN_PARTS = "Each call runs the encoder too. To generate, export --part encoder and --part decoder, with a KV cache"


def exportable_of(model: Any, part: str | None) -> Exportable:
    has_parts = model.config.is_encoder_decoder and model.can_generate()
    if part is not None and part not in _PARTS:
        raise not_found("part", part, _PARTS)
    if part and not has_parts:
        raise UsageError(f"{type(model).__name__} is no encoder-decoder that generates, so it has no parts")
    with Snapshot(model).restored(), fetching_nothing():  # the settings stay with the result, and not with the model
        # Only the plain form has all of a model's attention, such as a cap on its scores. The optimiser fuses it.
        model.set_attn_implementation("eager")
        if part:
            return _PARTS[part](model)
        exportable = _whole(model)
    if has_parts:
        exportable.notes = [_IN_PARTS]
    elif left := [name for name in content_of(model) if name not in exportable.inputs and "decoder_" not in name]:
        exportable.notes = [f"It takes no {' or '.join(left)}, which the model can"]
    return exportable


def _whole(model: Any) -> Exportable:
    if is_decoder(model):
        with suppress(NoCacheError):
            return Decoder(model)
    return Forward(model)
