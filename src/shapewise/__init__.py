"""The shapes, cost and memory of an ONNX model, as formulas in its input dimensions."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shapewise.collector import importing
from shapewise.errors import (
    BudgetError,
    DoubtError,
    ModelError,
    ShapeError,
    ShapewiseError,
    UndecidedError,
    UsageError,
    VerificationError,
)

if TYPE_CHECKING:
    from shapewise.analysis import Conflict, Gap, NodeInfo, Requirement, Roles, Unknown
    from shapewise.api.analysis import Analysis, analyze
    from shapewise.api.benching import bench
    from shapewise.api.comparing import compare
    from shapewise.api.diffing import diff
    from shapewise.api.exporting import Exported, export
    from shapewise.api.figures import evaluate
    from shapewise.api.listing import Listing, listing, pretty_onnx
    from shapewise.api.optimizing import Optimized, list_rules, optimize
    from shapewise.api.plotting import plot
    from shapewise.api.report import Report
    from shapewise.api.reshaping import repair, reshape
    from shapewise.dims import Dim, unpickle_dim
    from shapewise.extension import Op, Tensor, operator
    from shapewise.io.training import Training
    from shapewise.memory.plan import Plan
    from shapewise.results.bench.result import Bench
    from shapewise.results.breakdown import Breakdown
    from shapewise.results.check import Check
    from shapewise.results.compare.result import Compare
    from shapewise.results.diff.result import Diff
    from shapewise.results.fit import Fit
    from shapewise.results.latency import Latency
    from shapewise.results.lint import Lint
    from shapewise.results.llm.sizing import Llm
    from shapewise.results.memory import MemoryUse
    from shapewise.results.why import Why
    from shapewise.rewrite.engine.edit import Edit
    from shapewise.rewrite.engine.registry import rewrite_pass, rewrite_rule

__version__ = "0.3.0"  # the build reads it here

# Loaded on first use, so that `shapewise --help` does not wait for onnx.
_HOMES = {
    "shapewise.analysis": ("Conflict", "Gap", "NodeInfo", "Requirement", "Roles", "Unknown"),
    "shapewise.api.analysis": ("Analysis", "analyze"),
    "shapewise.api.benching": ("bench",),
    "shapewise.api.comparing": ("compare",),
    "shapewise.api.diffing": ("diff",),
    "shapewise.api.exporting": ("Exported", "export"),
    "shapewise.api.figures": ("evaluate",),
    "shapewise.api.listing": ("Listing", "listing", "pretty_onnx"),
    "shapewise.api.optimizing": ("Optimized", "list_rules", "optimize"),
    "shapewise.api.plotting": ("plot",),
    "shapewise.api.report": ("Report",),
    "shapewise.api.reshaping": ("repair", "reshape"),
    "shapewise.results.lint": ("Lint",),
    "shapewise.results.llm.sizing": ("Llm",),
    "shapewise.results.why": ("Why",),
    "shapewise.dims": ("Dim", "unpickle_dim"),
    "shapewise.extension": ("Op", "Tensor", "operator"),
    "shapewise.io.training": ("Training",),
    "shapewise.memory.plan": ("Plan",),
    "shapewise.results.bench.result": ("Bench",),
    "shapewise.results.breakdown": ("Breakdown",),
    "shapewise.results.check": ("Check",),
    "shapewise.results.compare.result": ("Compare",),
    "shapewise.results.diff.result": ("Diff",),
    "shapewise.results.fit": ("Fit",),
    "shapewise.results.latency": ("Latency",),
    "shapewise.results.memory": ("MemoryUse",),
    "shapewise.rewrite.engine.edit": ("Edit",),
    "shapewise.rewrite.engine.registry": ("rewrite_pass", "rewrite_rule"),
}

__all__ = [
    "Analysis",
    "Bench",
    "Breakdown",
    "BudgetError",
    "Check",
    "Compare",
    "Conflict",
    "Diff",
    "Dim",
    "DoubtError",
    "Edit",
    "Exported",
    "Fit",
    "Gap",
    "Latency",
    "Lint",
    "Listing",
    "Llm",
    "MemoryUse",
    "ModelError",
    "NodeInfo",
    "Op",
    "Optimized",
    "Plan",
    "Report",
    "Requirement",
    "Roles",
    "ShapeError",
    "ShapewiseError",
    "Tensor",
    "Training",
    "UndecidedError",
    "Unknown",
    "UsageError",
    "VerificationError",
    "Why",
    "analyze",
    "bench",
    "compare",
    "diff",
    "evaluate",
    "export",
    "list_rules",
    "listing",
    "operator",
    "optimize",
    "plot",
    "pretty_onnx",
    "repair",
    "reshape",
    "rewrite_pass",
    "rewrite_rule",
    "unpickle_dim",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            with importing():
                return getattr(importlib.import_module(home), name)
    raise AttributeError(f"module 'shapewise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
