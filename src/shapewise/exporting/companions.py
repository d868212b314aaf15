"""A checkpoint's configuration and tokenizer, which go beside its export."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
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
    *("tokenizer.model*", "s*piece*.model", "spm*.model", "*.spm", "*.tiktoken"),
)


def model_file_for(output: str | os.PathLike[str], part: str | None) -> Path:
    """A name that ends as a model's does is a file. Any other is a folder."""
    require_writable(path := Path(output))
    is_file = path.suffix.lower() in (".onnx", *TEXT_SUFFIXES) and not path.is_dir()
    return path if is_file else path / (f"{part}_model.onnx" if part else "model.onnx")


def require_room_for(model: Path) -> None:
    """Its folder must be there or be one that can be made. An export is long, so this is asked first."""
    nearest = next(each for each in model.absolute().parents if os.path.lexists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        problem = "read-only" if nearest.is_dir() else "neither a folder nor an .onnx file"
        raise UsageError(f"cannot write {model}: {nearest} is {problem}")


def is_companion(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _PATTERNS)


def read_companions(config: Path) -> tuple[dict[str, bytes], list[str]]:
    """Their contents, and the names of links that lead out of the checkpoint, which are not followed."""
    folder = DataFolder.of(config)
    files = {each.name: folder.find(each.name) for each in sorted(folder.path.iterdir()) if is_companion(each.name)}
    try:
        contents = {name: file.read_bytes() for name, file in files.items() if file}
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from None
    return contents, [name for name in files if name not in contents]


def _copied_with(model: Path) -> list[Path]:
    """The files that an earlier export put beside this model, that are unchanged, and that no other model may need."""
    with suppress(ModelError, OSError, ValueError, AttributeError):
        if model.is_file() and all(each == model for each in model.parent.glob("*.onnx")):
            record = next((x.value for x in load(model).proto.metadata_props if x.key == COMPANIONS), "{}")
            files = {model.with_name(name): digest for name, digest in json.loads(record).items() if is_companion(name)}
            return [file for file, digest in files.items() if file.is_file() and _digest(file.read_bytes()) == digest]
    return []


class Placement:
    """Which companions go beside a model. A file that no export of that model put there is never touched."""

    def __init__(self, companions: Mapping[str, bytes], model: Path) -> None:
        self._folder, self._outdated = model.parent, _copied_with(model) if companions else []
        files = {name: model.with_name(name) for name in companions}
        self._own = {
            x: companions[x] for x, file in files.items() if file in self._outdated or not os.path.lexists(file)
        }
        others = (name for name in companions if name not in self._own)
        self.taken = [x for x in others if not files[x].is_file() or files[x].read_bytes() != companions[x]]

    @property
    def record(self) -> str:
        """For the model's metadata, by which a later export to the same file knows what it may replace."""
        return json.dumps({name: _digest(data) for name, data in self._own.items()}) if self._own else ""

    def write(self) -> None:
        for name, data in self._own.items():
            with write_atomically(self._folder / name) as stream:
                stream.write(data)
        for file in (each for each in self._outdated if each.name not in self._own):
            file.unlink()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
