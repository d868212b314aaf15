"""How a transformers model is exported, where its user gives no inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import torch

from shapewise.errors import ModelError, UsageError, not_found
from shapewise.exporting.decoders import PAST, PRESENT, Decoder, NoCacheError
from shapewise.exporting.exportable import AsModule, Exportable
from shapewise.exporting.forward import Forward
from shapewise.exporting.parts import DecoderPart, EncoderPart
from shapewise.exporting.weights import load_checkpoint
from shapewise.io.checkpoint import Location
from shapewise.torch.checkpoints.building import fetching_nothing, levels_of
from shapewise.torch.checkpoints.inputs import content_of, parameters_of
from shapewise.torch.checkpoints.tracing import is_decoder
from shapewise.torch.exporting import blaming_its_line
from shapewise.torch.snapshot import Snapshot

_PARTS = {"encoder": EncoderPart, "decoder": DecoderPart}
_MASKS = {"pixel_values": "pixel_mask", "input_values": "attention_mask", "input_features": "attention_mask"}
_IN_PARTS = "Each call runs the encoder too. To generate, export --part encoder and --part decoder, with a KV cache"


def exportable_of(model: Any, part: str | None) -> Exportable:
    has_parts = model.config.is_encoder_decoder and model.can_generate()
    if part is not None and part not in _PARTS:
        raise not_found("part", part, _PARTS)
    if part and not has_parts:
        raise UsageError(f"{type(model).__name__} is no encoder-decoder that generates, so it has no parts")
    with Snapshot(model).restored(), fetching_nothing():  # the settings stay with the result, and not with the model
        # Only the plain form has all of a model's attention, such as a cap on its scores. The optimiser fuses it.
        with blaming_its_line(f"cannot export {type(model).__name__}"):
            model.set_attn_implementation("eager")
        for level in levels_of(model.config):
            level.return_dict = True
        if part:
            return _PARTS[part](model)
        exportable = _whole(model)
    exportable.notes = [_IN_PARTS] if has_parts else list(_left_out(model, exportable.inputs))
    return exportable


def _left_out(model: Any, inputs: Collection[str]) -> Iterator[str]:
    if left := [name for name in content_of(model) if name not in inputs and "decoder_" not in name]:
        yield f"It takes no {' or '.join(left)}, which the model can"
    for content, mask in _MASKS.items():
        if content in inputs and mask not in inputs and mask in parameters_of(model):
            yield f"It takes no {mask}, so padding counts as content: batch only inputs of one size"


def module_like(export: Collection[str], checkpoint: Location) -> torch.nn.Module:
    """The checkpoint, with the interface of the export that has these inputs and outputs."""
    model, loading = load_checkpoint(checkpoint)
    if missing := loading.missing:
        raise ModelError(f"{checkpoint.address} has no weights for {min(missing)}")
    markers = {"decoder": f"{PAST}.0.decoder.key", "encoder": f"{PRESENT}.0.encoder.key"}
    part = next((part for part, name in markers.items() if name in export), None)
    return AsModule(exportable_of(model, part if model.config.is_encoder_decoder else None))


def _whole(model: Any) -> Exportable:
    if is_decoder(model):
        with suppress(NoCacheError):
            return Decoder(model)
    return Forward(model)
