"""ONNX element types: their numbers, names and widths."""

from __future__ import annotations

from onnx import TensorProto

UNDEFINED = 0
FLOAT, UINT8, INT8, UINT16, INT16, INT32, INT64, STRING, BOOL, FLOAT16, DOUBLE, UINT32, UINT64 = range(1, 14)
BFLOAT16 = 16

NAMES: dict[int, str] = {number: name.lower() for name, number in TensorProto.DataType.items()}


def _width(name: str) -> int | None:
    named = {"float": 32, "double": 64, "bool": 8}
    digits = "".join(letter if letter.isdigit() else " " for letter in name).split()
    return int(digits[0]) if digits else named.get(name)


BITS: dict[int, int] = {number: bits for number, name in NAMES.items() if (bits := _width(name))}
FLOATS = frozenset(number for number, name in NAMES.items() if "float" in name or name == "double")
INTEGERS = frozenset(number for number, name in NAMES.items() if "int" in name)


def name_of(dtype: int) -> str:
    return NAMES.get(dtype, f"type{dtype}")


def integer_range(dtype: int) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    count = 1 << BITS[dtype]
    return (0, count - 1) if NAMES[dtype].startswith("u") else (-count // 2, count // 2 - 1)
