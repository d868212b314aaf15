"""A checkpoint's configuration and tokenizer, which go beside its export."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from shapewise.errors import ModelError, UsageError
from shapewise.graph.metadata import COMPANIONS
from shapewise.io.atomic import write_atomically
from shapewise.io.formats import require_writable
from shapewise.io.source import load
from shapewise.io.text import TEXT_SUFFIXES
from shapewise.io.weights import DataFolder

_PATTERNS = (
    *("config.json", "generation_config.json", "*processor_config.json", "chat_template.j*"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("*vocab*.json", "*vocab*.txt", "merges.txt", "bpe.codes", "normalizer.json"),
    *("tokenizer.model", "s*piece*.model", "spm*.model", "*.spm", "*.tiktoken"),
)


def model_file_for(output: str | os.PathLike[str]) -> Path:
    """A name that ends as a model's does is a file. Any other is a folder."""
    require_writable(path := Path(output))
    is_file = path.suffix.lower() in (".onnx", *TEXT_SUFFIXES) or (path.exists() and not path.is_dir())
    return path if is_file and not path.is_dir() else path / "model.onnx"


def require_room_for(model: Path) -> None:
    """Its folder must be there or be one that can be made. An export is long, so this is asked first."""
    nearest = next(each for each in model.absolute().parents if os.path.lexists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write {model}: {nearest} is {'read-only' if nearest.is_dir() else 'no folder'}")


def is_companion(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _PATTERNS)


def read_companions(config: Path) -> dict[str, bytes]:
    """A link that leads out of the checkpoint is not followed."""
    folder = DataFolder.of(config)
    files = {each.name: folder.find(each.name) for each in sorted(folder.path.iterdir()) if is_companion(each.name)}
    try:
        return {name: file.read_bytes() for name, file in files.items() if file}
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from None


def record_of(companions: Mapping[str, bytes]) -> str:
    """For the model's metadata, by which a later export to the same file knows what it may replace."""
    return json.dumps({name: _digest(data) for name, data in companions.items()}) if companions else ""


def copied_with(model: Path) -> list[Path]:
    """The files that an earlier export put beside this model, that are unchanged, and that no other model may need."""
    with suppress(ModelError, OSError, ValueError, AttributeError):
        if model.is_file() and all(each == model for each in model.parent.glob("*.onnx")):
            record = next((x.value for x in load(model).proto.metadata_props if x.key == COMPANIONS), "{}")
            files = {model.with_name(name): digest for name, digest in json.loads(record).items() if is_companion(name)}
            return [file for file, digest in files.items() if file.is_file() and _digest(file.read_bytes()) == digest]
    return []


def write_companions(companions: Mapping[str, bytes], folder: Path, outdated: Collection[Path]) -> list[str]:
    """They take the place of `outdated`. Returns the names that other files have taken, which are left alone."""
    taken = []
    for file in outdated:
        if file.name not in companions:
            file.unlink()
    for name, data in companions.items():
        if (file := folder / name) in outdated or not os.path.lexists(file):
            with write_atomically(file) as stream:
                stream.write(data)
        elif not file.is_file() or file.read_bytes() != data:
            taken.append(name)
    return taken


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
