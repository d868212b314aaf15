"""From an exported program to ONNX, by torch's exporter. For transformers' models, their exporter's fixes apply."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch

from shapewise.errors import ModelError, import_extra
from shapewise.torch.patches.internals import imported_models, transformers_attributes

Lower = Callable[[Any, int], ir.Model]  # of a program and an opset


def is_transformers_model(module: torch.nn.Module) -> bool:
    transformers = sys.modules.get("transformers")  # whoever holds such a model has imported it
    return transformers is not None and isinstance(module, transformers.PreTrainedModel)


@contextmanager
def lowering(*, for_transformers: bool) -> Iterator[Lower]:
    """The program must be traced within this context too."""
    import_extra("onnxscript", "export")
    with _whole_recurrent_layers(), _with_fixes() if for_transformers else nullcontext(_plainly) as lower:
        yield lower


def _plainly(program: Any, opset: int) -> ir.Model:
    return _lowered(program, opset).model  # type: ignore[no-any-return]


@contextmanager
def _with_fixes() -> Iterator[Lower]:
    exporter = import_extra("transformers.exporters.exporter_onnx", "export")

    def lower(program: Any, opset: int) -> ir.Model:
        exporter.apply_fx_node_fixes("onnx", program.graph_module)
        lowered = _lowered(program, opset, exporter._ONNX_TRANSLATION_TABLE)
        exporter.apply_onnx_ir_fixes(lowered)
        return lowered.model  # type: ignore[no-any-return]

    # This helper of its models makes a number of any size, unless TorchScript traces.
    helpers = [(each, "torch_int", torch.sym_int) for each in imported_models() if "torch_int" in vars(each)]
    with exporter.apply_patches("onnx"), transformers_attributes(*helpers):
        yield lower


def _lowered(program: Any, opset: int, translations: Any = None) -> Any:
    """onnxscript's optimiser is slow, and ours does its work."""
    try:
        return torch.onnx.export(
            program, opset_version=opset, custom_translation_table=translations, optimize=False, verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        causes: list[BaseException] = [error]  # the outermost is only advice on how to file a report
        while causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        called = re.search(r"target=(?:torch\.ops\.)?([\w.]+)", " ".join(map(str, causes[1:])))
        what = f"torch cannot convert {called[1] if called else 'it'} to ONNX"
        raise ModelError(f"{what}: {str(causes[-1]).strip()}") from causes[-1]


@contextmanager
def _whole_recurrent_layers() -> Iterator[None]:
    """torch would unroll an LSTM or a GRU to find its shapes, which pins the length. ONNX has both as one node."""

    def shapes(x: Any, states: Any, *others: Any) -> tuple[Any, ...]:
        states, is_bidirectional = states if isinstance(states, list | tuple) else [states], others[-2]
        output = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + is_bidirectional))
        return output, *(each.new_empty(each.shape) for each in states)

    with ExitStack() as stack:
        for layer in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            stack.callback(layer._dispatch_cache.clear)
            stack.enter_context(
                import_module("torch.export._patches")._register_rnn_while_loop_decomposition(layer, shapes)
            )
            layer._dispatch_cache.clear()
        yield


@contextmanager
def plain_transformer_layers() -> Iterator[None]:
    """torch's layers read a mask's values to take shortcuts, one of which writes zeros at the padded positions."""
    layers, was_fast = torch.nn.modules.transformer, torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with patch.object(layers, "_detect_is_causal_mask", lambda mask, is_causal=None, size=None: bool(is_causal)):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Without what torch.compile and data parallelism put around it."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)
