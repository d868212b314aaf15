"""What the standard says of an operator, so that a pattern which could never match is refused when it is built."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache

from onnx import defs, helper

from shapewise.errors import UsageError, not_found
from shapewise.opkit.registry import registered


@cache
def schema_at(op_type: str, opset: int) -> defs.OpSchema | None:
    opset = min(opset, defs.onnx_opset_version())
    return defs.get_schema(op_type, opset) if defs.has(op_type, opset) else None


@cache
def _versions(op_type: str) -> list[defs.OpSchema]:
    """The newest first."""
    found: list[defs.OpSchema] = []
    while schema := schema_at(op_type, found[-1].since_version - 1 if found else defs.onnx_opset_version()):
        found.append(schema)
    return found


def check_call(op_types: Sequence[str], inputs: int, is_open_ended: bool, attributes: Collection[str]) -> None:
    """Some version of some of the operators must take these. Nothing is known of one outside the standard."""
    for op_type in op_types:
        if "." not in op_type and not _versions(op_type) and ("", op_type) not in registered():
            raise not_found("operator", op_type, sorted({each.name for each in defs.get_all_schemas()}))
    if not all(map(_versions, op_types)):
        return
    schemas = [schema for op_type in op_types for schema in _versions(op_type)]
    if not any(inputs <= each.max_input and (is_open_ended or inputs >= each.min_input) for each in schemas):
        raise UsageError(f"no {' or '.join(op_types)} takes {inputs} inputs: end them with `...` to allow more")
    known = sorted({name for schema in schemas for name in schema.attributes})
    if strangers := [name for name in attributes if name not in known]:
        raise not_found("attribute", strangers[0], known)


@cache
def default_of(op_type: str, attribute: str, opset: int) -> object:
    """None where it has none."""
    schema = schema_at(op_type, opset)
    default = schema.attributes[attribute].default_value if schema and attribute in schema.attributes else None
    value = helper.get_attribute_value(default) if default and default.type else None
    return value.decode() if isinstance(value, bytes) else value
