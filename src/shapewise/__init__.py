"""The shapes, cost and memory of an ONNX model, as formulas in its input dimensions."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shapewise.errors import ModelError, ShapeError, ShapewiseError, UndecidedError, UsageError, VerificationError

if TYPE_CHECKING:
    from shapewise.analysis import Analysis, Conflict, Gap, NodeInfo, Requirement, Unknown, analyze
    from shapewise.dims import Dim
    from shapewise.extension import Op, Tensor, operator
    from shapewise.memory.plan import Plan
    from shapewise.render.listing import pretty_onnx
    from shapewise.rewrite import Edit, Optimized, optimize, rewrite_rule

# Loaded on first use, so that `shapewise --help` does not wait for onnx.
_HOMES = {
    "shapewise.analysis": ("Analysis", "Conflict", "Gap", "NodeInfo", "Requirement", "Unknown", "analyze"),
    "shapewise.dims": ("Dim",),
    "shapewise.extension": ("Op", "Tensor", "operator"),
    "shapewise.memory.plan": ("Plan",),
    "shapewise.render.listing": ("pretty_onnx",),
    "shapewise.rewrite": ("Edit", "Optimized", "optimize", "rewrite_rule"),
}

__all__ = [
    "Analysis",
    "Conflict",
    "Dim",
    "Edit",
    "Gap",
    "ModelError",
    "NodeInfo",
    "Op",
    "Optimized",
    "Plan",
    "Requirement",
    "ShapeError",
    "ShapewiseError",
    "Tensor",
    "UndecidedError",
    "Unknown",
    "UsageError",
    "VerificationError",
    "analyze",
    "operator",
    "optimize",
    "pretty_onnx",
    "rewrite_rule",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(home), name)
    raise AttributeError(f"module 'shapewise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
