"""Legal parts of a model that onnx_ir cannot hold. Each is swapped for a token, and put back at the end."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, EncodeError, Message
from onnx import AttributeProto, GraphProto, ModelProto, TypeProto, ValueInfoProto, helper

from shapewise.graph.metadata import write_entries
from shapewise.io import wire
from shapewise.rewrite.engine.names import graphs_in

_TOKEN = "\0stand-in "
_TYPE_KEY = f"{_TOKEN}type"
_SPARSE_INITIALIZER = "StandInForSparseInitializer"
_SPARSE = (AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS)
_TYPES = (AttributeProto.TYPE_PROTO, AttributeProto.TYPE_PROTOS)


class StandIns:
    """Equal parts get one token, so nodes that were alike stay alike."""

    def __init__(self) -> None:
        self._tokens: dict[bytes, str] = {}

    def _token(self, content: bytes) -> str:
        return self._tokens.setdefault(content, f"{_TOKEN}{len(self._tokens)}")

    def hide(self, model: ModelProto) -> None:
        """Swap each such part for a token. Nodes keep their indices, since new ones go at the end."""
        for graph in list(graphs_in(model.graph)):
            for sparse in graph.sparse_initializer:
                graph.node.append(helper.make_node(_SPARSE_INITIALIZER, [], [sparse.values.name], value=sparse))
            graph.ClearField("sparse_initializer")
            for value in _declarations(graph):
                if _holds_map(value.type):
                    write_entries(value, {_TYPE_KEY: self._token(value.type.SerializeToString())})
                    value.ClearField("type")
            for attribute in (each for node in graph.node for each in node.attribute if _is_unsupported(each)):
                token = self._token(attribute.SerializeToString())
                attribute.CopyFrom(helper.make_attribute(attribute.name, token))
        for message, field in () if _is_all_utf8(model) else _text_fields(model):
            if isinstance(text := getattr(message, field.name), bytes):  # how protobuf hands over what is not UTF-8
                setattr(message, field.name, self._token(text))

    def restore(self, model: ModelProto) -> None:
        if not self._tokens:
            return
        contents = {token: content for content, token in self._tokens.items()}
        for message, field in _text_fields(model):
            text = getattr(message, field.name)
            if text in contents and getattr(message, "key", None) != _TYPE_KEY:
                message.MergeFromString(wire.header(field.number, len(contents[text])) + contents[text])
        for graph in list(graphs_in(model.graph)):
            for value in _declarations(graph):
                for token in [entry.value for entry in value.metadata_props if entry.key == _TYPE_KEY]:
                    value.type.ParseFromString(contents[token])
                    write_entries(value, {_TYPE_KEY: ""})
            for attribute in (each for node in graph.node for each in node.attribute):
                if attribute.s.startswith(_TOKEN.encode()) and attribute.s.decode() in contents:
                    attribute.ParseFromString(contents[attribute.s.decode()])
            for at in reversed([at for at, node in enumerate(graph.node) if node.op_type == _SPARSE_INITIALIZER]):
                graph.sparse_initializer.insert(0, graph.node[at].attribute[0].sparse_tensor)
                graph.sparse_initializer[0].values.name = graph.node[at].output[0]
                del graph.node[at]


def _declarations(graph: GraphProto) -> tuple[ValueInfoProto, ...]:
    return *graph.input, *graph.output, *graph.value_info


def _holds_map(kind: TypeProto) -> bool:
    """Whether the type holds a map or an opaque type, which older releases of onnx_ir drop."""
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return _holds_map(getattr(kind, which).elem_type)
    return which in ("map_type", "opaque_type")


def _is_unsupported(attribute: AttributeProto) -> bool:
    if (kind := attribute.type) == AttributeProto.STRINGS:
        return any(text.decode(errors="replace").encode() != text for text in attribute.strings)
    return kind in _SPARSE or (kind in _TYPES and any(map(_holds_map, (attribute.tp, *attribute.type_protos))))


def _is_all_utf8(model: ModelProto) -> bool:
    try:
        _strict_model().FromString(model.SerializeToString())
    except (DecodeError, EncodeError, ValueError):  # or it is over 2 GB
        return False
    return True


@cache
def _strict_model() -> type[Message]:
    """ModelProto in proto3, whose parser checks every string, many times faster than a walk in Python."""
    file = descriptor_pb2.FileDescriptorProto.FromString(ModelProto.DESCRIPTOR.file.serialized_pb)
    file.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(ModelProto.DESCRIPTOR.full_name))


@cache
def _fields(descriptor: Any) -> tuple[list[Any], list[Any]]:
    """A message's fields of one string, and those of messages."""
    texts = [each for each in descriptor.fields if each.type == each.TYPE_STRING and each.has_presence]
    return texts, [each for each in descriptor.fields if each.message_type]


def _text_fields(message: Message) -> Iterator[tuple[Any, Any]]:
    """Every field of one string, at any depth, with the message that has it."""
    pending: list[Any] = [message]
    while pending:
        current = pending.pop()
        texts, inner = _fields(current.DESCRIPTOR)
        for field in texts:
            yield current, field
        for field in inner:
            if not field.has_presence:
                pending += getattr(current, field.name)
            elif current.HasField(field.name):
                pending.append(getattr(current, field.name))
