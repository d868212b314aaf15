"""A .pt2 file, read as a zip of JSON. Its pickles and its weights stay shut, and torch is not needed."""

from __future__ import annotations

import json
import re
import zipfile
import zlib
from collections.abc import Hashable, Iterator
from io import BytesIO
from pathlib import Path

from shapewise.errors import LimitError, ModelError
from shapewise.torch.schema import Described, Json

MAX_JSON_BYTES = 1 << 29
_SCHEMA_MAJOR = 8
_DAMAGED = (zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError, RuntimeError)


def describe_archive(file: Path | bytes, title: str) -> Described:
    try:
        with zipfile.ZipFile(file if isinstance(file, Path) else BytesIO(file)) as archive:
            return _described(archive, title)
    except _DAMAGED as error:
        raise ModelError(f"{title} is a damaged or incomplete .pt2 archive: {error}") from None


def _described(archive: zipfile.ZipFile, title: str) -> Described:
    members = archive.namelist()
    models = [found for name in members if (found := re.fullmatch(r"((?:[^/]*/)?)models/([^/]+)\.json", name))]
    if not models:
        raise ModelError(f"{title} {_what_else(members)}")
    if len(models) > 1:
        names = ", ".join(repr(found[2]) for found in models)
        raise ModelError(f"{title} holds several programs ({names}): save the one to analyse with torch.export.save")
    member, folder, model = models[0][0], models[0][1], models[0][2]
    program = _json(archive, member)
    if (major := program["schema_version"]["major"]) != _SCHEMA_MAJOR:
        raise ModelError(
            f"{title} has version {major!r} of torch's export schema, and only {_SCHEMA_MAJOR} is read: "
            "load it with torch.export.load, if you trust it, and analyse the result"
        )
    identities: dict[str, Hashable] = {}
    for kind in ("weights", "constants"):
        if (config := f"{folder}data/{kind}/{model}_{kind}_config.json") in members:
            identities.update(_identities(_json(archive, config)["config"]))
    return Described(
        program["graph_module"], program["range_constraints"], program.get("guards_code") or [], identities
    )


def _what_else(members: list[str]) -> str:
    if any("data/aotinductor/" in name for name in members):
        return "is an AOTInductor package, which holds compiled code but no graph: save one with torch.export.save"
    if any(name.endswith("serialized_exported_program.json") for name in members):
        return "is in the format of an older torch: load it with torch.export.load, if you trust it, and save it again"
    if any(name.endswith("data.pkl") for name in members):
        return "is a PyTorch checkpoint, not an exported program: write one with torch.export.save"
    return "is a zip archive that holds no exported program"


def _json(archive: zipfile.ZipFile, member: str) -> Json:
    if archive.getinfo(member).file_size > MAX_JSON_BYTES:
        raise LimitError(f"{member!r} in the archive has more than {MAX_JSON_BYTES:,} bytes")
    with archive.open(member) as stream:
        return json.loads(stream.read(MAX_JSON_BYTES))


def _identities(config: Json) -> Iterator[tuple[str, Hashable]]:
    """Tied weights share a file. So do all weights on the meta device, so their ties are unknown."""
    for path, entry in config.items():
        meta = entry["tensor_meta"]
        if meta and meta["device"]["type"] != "meta":
            place = [meta[key] for key in ("dtype", "sizes", "strides", "storage_offset")]
            yield path, (entry["path_name"], json.dumps(place))
