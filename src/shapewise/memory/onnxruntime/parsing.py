"""What the file's data takes once protobuf has parsed it, where that is more than its tensors' bytes."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from onnx import AttributeProto, SparseTensorProto, TensorProto

from shapewise.graph.dtypes import BITS
from shapewise.graph.records import Signature
from shapewise.io.source import Source
from shapewise.io.tensors import PACKED_FIELDS

_STRING = 56  # bytes beside the characters: a pointer, a std::string and the heap's headers
_WIDTHS = {"int32_data": 4, "uint64_data": 8}  # the fields that hold narrower types too
# The model's, the node's, the checker's, the kernel's, and what the kernel builds of it. Freed ones stay in the heap.
_ATTRIBUTE_COPIES = 5
_KEYS = ("keys_", "cats_", "pool_", "stopwords", "string_vocabulary", "int64_vocabulary")
_ENTRY = 128  # bytes for each key, in a hash map that has just grown or in a trie
_LEAST_COUNTED = 1024  # bytes. Less is part of what every node takes


def widened_bytes(source: Source, tensor: TensorProto | SparseTensorProto) -> int:
    """Of a tensor whose elements are stored in a wider field, as int8 and float16 may be. Otherwise 0."""
    if isinstance(tensor, SparseTensorProto):
        return 0
    skipped = source.skipped_span(tensor)
    for field, width in _WIDTHS.items():
        is_used = PACKED_FIELDS[skipped.field] == field if skipped else len(getattr(tensor, field)) > 0
        if is_used and BITS.get(tensor.data_type, 0) < 8 * width:
            return width * prod(tensor.dims)
    return 0


def attribute_bytes(signature: Signature) -> int:
    """For a node's lists and tables, such as the trees of an ensemble."""
    nbytes = 0
    for name, attribute in signature.attributes.items():
        count, parsed = _parsed(attribute)
        if parsed >= _LEAST_COUNTED:
            nbytes += _ATTRIBUTE_COPIES * parsed + (_ENTRY * count if name.startswith(_KEYS) else 0)
    return nbytes


def _parsed(attribute: AttributeProto) -> tuple[int, int]:
    """Its elements, and their bytes."""
    if attribute.HasField("t"):
        tensor = attribute.t
        count = prod(tensor.dims)
        return count, _of_strings(tensor.string_data) or count * max(BITS.get(tensor.data_type, 0) // 8, 4)
    ints, floats, strings = attribute.ints, attribute.floats, attribute.strings
    nbytes = 8 * len(ints) + 4 * len(floats) + _of_strings(strings) + len(attribute.s)
    return len(ints) + len(floats) + len(strings), nbytes


def _of_strings(strings: Sequence[bytes]) -> int:
    return _STRING * len(strings) + sum(map(len, strings))
