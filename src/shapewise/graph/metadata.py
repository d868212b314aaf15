"""The metadata keys that shapewise writes, and the form of their values."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

NODE_TAG, VALUE_TAG = "onnx_light.node_tag", "onnx_light.value_tag"
INPLACE_REUSE, RELEASE_AFTER = "onnx_light.inplace_reuse", "onnx_light.release_after"
WHOLE_RELEASE_AFTER = "shapewise.release_after"
MACS, FLOPS, TRAFFIC = "shapewise.macs", "shapewise.flops", "shapewise.traffic"
SIZE_NAME = "shapewise.size="  # starts a node's doc string, since nodes have metadata only from IR version 10
SETTLED = "shapewise.settled"  # of a model: a line of JSON for each doubt of `reshape` that its user settled
COMPANIONS = "shapewise.companions"  # of an export, in JSON: the SHA-256 of each file that was copied beside it
NO_PADDING = "shapewise.no_padding"  # of a model: the masks that must be all ones
QUANTIZED = "shapewise.quantized"  # of a model: int8 or int4
ZEROED = "shapewise.skip_padding"  # of a model: the outputs that are 0 at padded positions
SHARED_CACHE = "shapewise.shared_cache"  # of a model, in JSON: the mask, and the pairs that may be one buffer

_REUSE = re.compile(r"([0-9]{1,9}):([0-9]{1,9}):(\w+)")


def subgraphs(attributes: Iterable[AttributeProto]) -> Iterator[tuple[str, GraphProto]]:
    """A node's bodies, under the names that they have in `Signature.bodies`."""
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from ((f"{attribute.name}[{at}]", graph) for at, graph in enumerate(attribute.graphs))


def as_text(text: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")


def read_entry(node: NodeProto, key: str) -> str:
    return next((as_text(entry.value) for entry in node.metadata_props if entry.key == key), "")


def size_name(node: NodeProto) -> str:
    """What the node calls the size that it takes from the data, or ""."""
    text = as_text(node.doc_string)
    return name if text.startswith(SIZE_NAME) and (name := text.removeprefix(SIZE_NAME)).isidentifier() else ""


def write_entries(holder: ModelProto | NodeProto | TensorProto | ValueInfoProto, entries: Mapping[str, str]) -> None:
    """Set each key where it stands, or at the end. An empty value removes its key."""
    props, unwritten, stale = holder.metadata_props, dict(entries), []
    for at, entry in enumerate(props):
        if value := unwritten.pop(entry.key, ""):
            entry.value = value
        elif entry.key in entries:
            stale.append(at)
    for at in reversed(stale):
        del props[at]
    for key, value in unwritten.items():
        if value:
            props.add(key=key, value=value)


def reuse_entries(reuse: tuple[int, int, str] | None, released: Sequence[str]) -> dict[str, str]:
    # onnx-light's list has no escape, and a reader that split a name at its `;` would free the wrong tensors.
    plain = [name for name in released if ";" not in name]
    return {
        INPLACE_REUSE: ":".join(map(str, reuse or ())),
        RELEASE_AFTER: ";".join(plain),
        WHOLE_RELEASE_AFTER: json.dumps(released, ensure_ascii=False) if len(plain) < len(released) else "",
    }


def read_reuses(node: NodeProto) -> list[tuple[int, int, str]]:
    """Each output, the input whose buffer it takes, and the kind. What is not in that form is passed over."""
    matches = map(_REUSE.fullmatch, read_entry(node, INPLACE_REUSE).split(";"))
    return [(int(match[1]), int(match[2]), match[3]) for match in matches if match]


def read_released(node: NodeProto) -> list[str]:
    plain = [name for name in read_entry(node, RELEASE_AFTER).split(";") if name]
    try:
        whole = json.loads(read_entry(node, WHOLE_RELEASE_AFTER) or "null")
    except (ValueError, RecursionError):
        return plain
    if not isinstance(whole, list) or not all(isinstance(name, str) for name in whole):
        return plain
    # The two differ where another tool has since rewritten onnx-light's list.
    return whole if [name for name in whole if ";" not in name] == plain else plain
