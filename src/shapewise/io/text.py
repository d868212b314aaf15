"""ONNX's text syntax, with guards around the parser and printer that onnx provides."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable

import onnx
import onnx.parser
import onnx.printer
from google.protobuf.message import DecodeError

from shapewise.errors import LimitError, ModelError, UsageError
from shapewise.io.tensors import all_tensors, decode, is_external, location_of
from shapewise.io.wire import MAX_NESTING

TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")

_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+)*+<\s*\w+\s*:")
_BRACKET_STRING_OR_COMMENT = re.compile(r'[(){}]|"(?:[^"\\]++|\\.)*+"?|#[^\n]*', re.DOTALL)


def starts_like_text(head: bytes) -> bool:
    """Whether the bytes open with the header of a model in ONNX text, `<ir_version: ...`."""
    return _OPENING.match(head) is not None


def too_deep(label: str) -> LimitError:
    """The error for a model past the nesting limit, in either format."""
    return LimitError(f"{label} nests too deeply: the limit is {MAX_NESTING} levels, about 30 subgraphs")


def parse_text(data: bytes, label: str) -> onnx.ModelProto:
    """The model that `data` spells out; `label` names it in errors."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's `>` writes
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{label} is not ONNX text: byte {error.start} is not valid Unicode") from None
    if not text.strip():
        raise ModelError(f"{label} is empty")
    if _brackets_too_deep(text):
        raise too_deep(label)
    try:
        return onnx.parser.parse_model(text)
    except DecodeError:  # the parser hands over its result as protobuf, which has the tighter limit
        raise too_deep(label) from None
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError, OverflowError) as error:
        raise ModelError(f"{label} has a syntax error in its ONNX text{_reason(error)}") from None


def _brackets_too_deep(text: str) -> bool:
    """Whether brackets nest so deep that onnx's recursive C++ parser would overflow the stack."""
    depth = 0
    for match in _BRACKET_STRING_OR_COMMENT.finditer(text):
        first = text[match.start()]
        if first in "({":
            depth += 1
            if depth > MAX_NESTING:
                return True
        elif first in ")}":
            depth = max(depth - 1, 0)
    return False


def _reason(error: Exception) -> str:
    """The position and last line of the parser's message; the source line in between can be huge."""
    message = error.args[0] if error.args else ""
    message = message.decode(errors="replace") if isinstance(message, bytes) else str(message)
    position = re.search(r"line: (\d+) column: (\d+)", message)
    if position is None:
        return ": a number is malformed or out of range"
    last_line = message.strip().rpartition("\n")[2][:200]
    printable = "".join(letter if letter.isprintable() else "?" for letter in last_line)
    return f" at line {position[1]}, column {position[2]}: {printable}"


def print_text(model: onnx.ModelProto) -> bytes:
    """The model as text, which is read back because the printer drops what it cannot spell.

    Subgraphs and attribute tensors are renamed in place where the parser would reject their names.
    """
    _simplify_labels(model.graph.node)
    for function in model.functions:
        _simplify_labels(function.node)
    try:
        text = onnx.printer.to_text(model).encode()
        reread = list(all_tensors(parse_text(text, "the text")))
    except (ModelError, UnicodeDecodeError):
        reread = None
    tensors = list(all_tensors(model))
    if reread is None or len(reread) != len(tensors) or not all(map(_same_data, tensors, reread)):
        raise UsageError(
            "ONNX text cannot hold this model exactly (sparse, complex and 4-bit tensors are the usual "
            "cause): write a .onnx file"
        )
    return text


def _simplify_labels(nodes: Iterable[onnx.NodeProto]) -> None:
    """The printer quotes these names and the parser wants them bare; nothing refers to them."""
    for attribute in (each for node in nodes for each in node.attribute):
        graphs = [attribute.g] if attribute.HasField("g") else attribute.graphs
        labelled: list[onnx.GraphProto | onnx.TensorProto] = [attribute.t, *attribute.tensors, *graphs]
        for each in labelled:
            if each.name:
                each.name = re.sub(r"^(?=\d)|\W", "_", each.name, flags=re.ASCII)
        for graph in graphs:
            _simplify_labels(graph.node)


def _same_data(one: onnx.TensorProto, other: onnx.TensorProto) -> bool:
    if is_external(one) or is_external(other):
        return location_of(one) == location_of(other)
    if one.data_type == onnx.TensorProto.STRING:
        return one.string_data == other.string_data
    return decode(one).tobytes() == decode(other).tobytes()
