"""A transformers checkpoint, analysed without its weights."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from shapewise.io.checkpoint import Checkpoint
from shapewise.io.checkpoint_files import CheckpointFiles
from shapewise.io.source import Source
from shapewise.torch.checkpoints.building import build_model, configurations_opened, context_limit, entries_in
from shapewise.torch.checkpoints.inputs import content_of
from shapewise.torch.checkpoints.settings import float_type, quantization_settings
from shapewise.torch.checkpoints.storage import not_by_headers, read_storage
from shapewise.torch.checkpoints.tracing import is_decoder, trace_model

_TIMM_SOURCE = re.compile(rb"hf[-_]hub:|local-dir:")  # names for which timm reads a configuration itself
_TEXT_ALONE = (
    "It is sized for text. Its towers count in the parameters and the weights, but the memory that they use for an"
    " image or a sound does not."
)


def read_checkpoint(files: CheckpointFiles) -> Source:
    """No weight is read, and no code but transformers' own runs."""
    model, checkpoint = describe_checkpoint(files)
    source = trace_model(model)
    source.proto.graph.name = files.location.name
    return replace(source, checkpoint=checkpoint)


def describe_checkpoint(files: CheckpointFiles) -> tuple[Any, Checkpoint]:
    """Its model on the meta device, and all that is known of it without a trace."""
    location, (headers, fault) = files.location, files.tensors()
    entries = entries_in(files.config, location.config)
    settings = quantization_settings(entries, files.quantizer_files)
    notes = [not_by_headers(fault)] if fault else []
    dtype, taken = float_type(entries, settings, headers)
    with configurations_opened() as places:
        model = build_model(entries, location.config, dtype)
    is_self_contained = len(places) <= 1 and not _TIMM_SOURCE.search(files.config)
    if is_decoder(model) and any(name != "input_ids" for name in content_of(model)):
        taken.append(_TEXT_ALONE)
    storage = read_storage(model, settings, headers, [*notes, *taken])
    return model, Checkpoint(location.address, type(model).__name__, context_limit(model), storage, is_self_contained)
