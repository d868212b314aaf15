"""From an exported program to ONNX, by torch's exporter. For transformers' models, their exporter's fixes apply."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch

from shapewise.errors import import_extra

Lower = Callable[[Any, int], ir.Model]  # of a program and an opset


def is_transformers_model(module: torch.nn.Module) -> bool:
    transformers = sys.modules.get("transformers")  # whoever holds such a model has imported it
    return transformers is not None and isinstance(module, transformers.PreTrainedModel)


@contextmanager
def lowering(*, for_transformers: bool) -> Iterator[Lower]:
    """The program must be traced within this context too."""
    import_extra("onnxscript", "export")
    if not for_transformers:
        yield lambda program, opset: _lowered(program, opset).model
        return
    exporter = import_extra("transformers.exporters.exporter_onnx", "export")

    def lower(program: Any, opset: int) -> ir.Model:
        exporter.apply_fx_node_fixes("onnx", program.graph_module)
        lowered = _lowered(program, opset, exporter._ONNX_TRANSLATION_TABLE)
        exporter.apply_onnx_ir_fixes(lowered)
        return lowered.model  # type: ignore[no-any-return]

    with exporter.apply_patches("onnx"):
        yield lower


def _lowered(program: Any, opset: int, translations: Any = None) -> Any:
    """onnxscript's optimiser is slow, and ours does its work."""
    return torch.onnx.export(
        program, opset_version=opset, custom_translation_table=translations, optimize=False, verbose=False
    )
