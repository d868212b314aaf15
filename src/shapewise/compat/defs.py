"""onnx-light's `onnx.defs`: the names of onnx's own module, and the one that onnx-light adds."""

from __future__ import annotations

from typing import Any

import onnx.defs


def register_onnx_operator_set_schema() -> None:
    """There is nothing to do: onnx registers its schemas when it is imported."""


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(onnx.defs, name)
