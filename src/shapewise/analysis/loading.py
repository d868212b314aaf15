"""Tells an exported program from an ONNX model, without importing torch or the reader for the latter."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from shapewise.collector import collector_paused, importing
from shapewise.errors import ModelError, UsageError, import_extra
from shapewise.io.checkpoint import Location
from shapewise.io.hub import CONFIG, HubAddress, is_hub_address
from shapewise.io.sniff import HEAD_BYTES, is_exported_program
from shapewise.io.source import Source, load
from shapewise.io.training import Training
from shapewise.progress import working_on

if TYPE_CHECKING:
    from shapewise.io.checkpoint_files import CheckpointFiles


def load_step(model: object, inputs: object, training: Training) -> Source:
    """One step of training an nn.Module or a checkpoint."""
    if _is_module(model):
        from shapewise.torch.training.modules import read_module_step

        return read_module_step(model, inputs, training)
    if (found := checkpoint_at(model)) is None:
        if isinstance(model, str | os.PathLike):
            load_any(model)  # it says what is wrong with a path that is no model at all
        raise UsageError("training needs an nn.Module or a checkpoint: an exported model has no backward pass")
    if inputs is not None:
        raise UsageError("inputs go with an nn.Module: a checkpoint's are found, with its labels")
    return _load_checkpoint(found, training)


@collector_paused()
def _load_checkpoint(location: Location, training: Training | None = None) -> Source:
    from shapewise.io.trace_cache.recall import traced_once

    return traced_once(location, training, partial(_trace_checkpoint, training=training))


@collector_paused()
def _trace_checkpoint(files: CheckpointFiles, training: Training | None) -> Source:
    with working_on(f"{'Building' if training else 'Exporting'} the checkpoint, without its weights"):
        import_extra("torch", "transformers")
        if training is None:
            from shapewise.torch.checkpoints import read_checkpoint

            return read_checkpoint(files)
        from shapewise.torch.training.checkpoints import read_checkpoint_step

        return read_checkpoint_step(files, training)


def _is_module(model: object) -> TypeGuard[Any]:
    torch = sys.modules.get("torch")  # whoever holds a module has imported it
    return torch is not None and isinstance(model, torch.nn.Module)


def load_any(model: object, inputs: object = None) -> Source:
    """Read what `load` does, or an ExportedProgram, a .pt2 archive, an nn.Module or a checkpoint's configuration."""
    if _is_module(model):
        from shapewise.torch.modules import read_module

        return read_module(model, inputs)
    if inputs is not None:
        raise UsageError("inputs go with an nn.Module: for any other model, call with_inputs on its analysis")
    if found := checkpoint_at(model):
        return _load_checkpoint(found)
    program = _as_program(model)
    if program is None:
        return load(model)
    from shapewise.torch.reader import read_program

    return read_program(program)


def checkpoint_at(model: object, extra: str = "transformers") -> Location | None:
    """None for anything but a checkpoint's folder, its config.json or its address on the hub.

    `extra` has all that the caller needs for a checkpoint, and is named if the hub's client is missing.
    """
    if is_hub_address(model):
        with importing():  # the hub's client
            address = HubAddress.parse(str(model), extra)
            fetched = address.fetch_configuration()
        if fetched is None:
            return None
        config, config_path = fetched
        return Location(config_path, address.repository, str(model), config)
    if isinstance(model, str | os.PathLike):
        with suppress(OSError, ValueError):
            path = Path(given := os.fsdecode(model))
            config_path = path / CONFIG if path.is_dir() else path
            if config_path.name == CONFIG and config_path.is_file():
                name = os.fsencode(config_path.parent.resolve().name).decode(errors="replace")  # protobuf needs UTF-8
                return Location(config_path, name, given)
            if (path / "adapter_config.json").is_file():
                raise ModelError(f"{given} holds an adapter, and no model: name the checkpoint that it adapts")
    return None


def _as_program(model: object) -> object:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model) if is_exported_program(bytes(model[:HEAD_BYTES])) else None
    if isinstance(model, str | os.PathLike):
        path = Path(os.fsdecode(model))
        with suppress(OSError, ValueError):  # `load` says what is wrong with the path
            if path.is_file():
                with path.open("rb") as stream:
                    return path if is_exported_program(stream.read(HEAD_BYTES), path.suffix) else None
        return None
    export = sys.modules.get("torch.export")  # whoever holds a program has imported it
    return model if export is not None and isinstance(model, export.ExportedProgram) else None
