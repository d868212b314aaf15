"""The types in which weights and the KV cache may be stored, with the scales that the narrow ones need."""

from __future__ import annotations

from typing import NamedTuple

from shapewise.dims import Size, ceil_divide
from shapewise.errors import not_found

GROUP, SCALE_BYTES = 128, 2


class Format(NamedTuple):
    name: str
    bits: int
    has_scales: bool = False

    @property
    def is_narrow(self) -> bool:
        return self.bits < 16

    def nbytes(self, count: Size, group: int = GROUP) -> Size:
        return ceil_divide(count * self.bits, 8) + self.scale_bytes(count, group)

    def scale_bytes(self, count: Size, group: int = GROUP) -> Size:
        return SCALE_BYTES * ceil_divide(count, max(group, 1)) * self.has_scales


_FORMATS = {
    each.name: each
    for each in (
        *(Format("float32", 32), Format("float16", 16), Format("bfloat16", 16), Format("float8", 8)),
        *(Format("int8", 8, True), Format("int4", 4, True), Format("float4", 4, True)),
    )
}
_ALIASES = {
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp8": "float8",
    "fp4": "float4",
}


def read_format(given: object) -> Format | None:
    if given is None:
        return None
    name = str(given).strip().lower().removeprefix("torch.")
    if (found := _FORMATS.get(_ALIASES.get(name, name))) is None:
        raise not_found("type", given, _FORMATS)
    return found
