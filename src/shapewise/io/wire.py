"""Find and replace the tensors of a serialised model without parsing the rest."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator, Sized
from typing import Any, TypeVar

from onnx import ModelProto

Buffer = bytes | mmap.mmap
Piece = TypeVar("Piece", bound=Sized)

MAX_NESTING = 100  # protobuf's own limit; each level of subgraph takes three
VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5

# For each kind of message, the fields that may lead to a tensor.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_ATTRIBUTE_LISTS = (7, 8, 9)  # floats, ints and strings: one field an element, millions in a tree ensemble


class WireError(Exception):
    """The bytes are not a protobuf message."""


class OverrunError(WireError):
    """A field runs past the end of its message."""


class NestingError(WireError):
    """Messages nest past MAX_NESTING."""


def _varint(data: Buffer, at: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if at >= end:
            raise OverrunError
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise WireError


def fields(data: Buffer, at: int, end: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Each field of a message: its number and wire type, where it and its payload start, and its end."""
    while at < end:
        tag, body = data[at], at + 1
        if tag >= 0x80:
            tag, body = _varint(data, at, end)
        wire_type = tag & 7
        if wire_type == DELIMITED:
            length, body = _varint(data, body, end)
            stop = body + length
        elif wire_type == VARINT:
            stop = _varint(data, body, end)[1]
        elif wire_type in (FIXED32, FIXED64):
            stop = body + (4 if wire_type == FIXED32 else 8)
        else:
            raise WireError
        if tag < 8:
            raise WireError
        if stop > end:
            raise OverrunError
        yield tag >> 3, wire_type, at, body, stop
        at = stop


def header(number: int, length: int) -> bytes:
    """The bytes that precede a delimited field's payload."""
    encoded = bytearray()
    for value in (number << 3 | DELIMITED, length):
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def replace_tensors(
    data: Buffer,
    worth_entering: Callable[[int, int], bool],
    replace: Callable[[int, int], list[bytes | Piece] | None],
) -> list[bytes | Piece]:
    """The pieces of a model in which `replace` has given new bodies to the tensors that it wants to.

    Both functions take a message's start and end. All that lies between two changes is one slice.
    """

    def rewritten(kind: str, start: int, end: int, depth: int) -> list[bytes | Piece] | None:
        if depth > MAX_NESTING:
            raise NestingError
        if kind == "tensor":
            return replace(start, end)
        routes = _ROUTES[kind]
        pieces: list[bytes | Piece] = []
        copied = start
        for number, wire_type, at, body, stop in fields(data, start, end):
            if number not in routes:
                if kind == "attribute" and number in _ATTRIBUTE_LISTS:
                    break
            elif wire_type == DELIMITED and worth_entering(body, stop):
                inner = rewritten(routes[number], body, stop, depth + 1)
                if inner is not None:
                    pieces += [data[copied:at], header(number, sum(map(len, inner))), *inner]
                    copied = stop
        return [*pieces, data[copied:end]] if pieces else None

    return rewritten("model", 0, len(data), 0) or [data[:]]


def nests_too_deeply(data: Buffer) -> bool:
    """Whether messages nest past the limit. Some versions of protobuf refuse such a model without saying why."""
    pending: list[tuple[Any, int, int, int]] = [(ModelProto.DESCRIPTOR, 0, len(data), 0)]
    try:
        while pending:
            message, start, end, depth = pending.pop()
            if depth > MAX_NESTING:
                return True
            for number, wire_type, _, body, stop in fields(data, start, end):
                field = message.fields_by_number.get(number)
                has_room = stop - body >= 2 * (MAX_NESTING - depth)  # a level takes two bytes or more
                if has_room and wire_type == DELIMITED and field and field.message_type:
                    pending.append((field.message_type, body, stop, depth + 1))
    except WireError:
        return False
    return False
