"""The pass behind `--quantize`."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import cast

from shapewise.analysis import SizedModel
from shapewise.errors import ModelError, VerificationError, not_found
from shapewise.graph.dtypes import BITS
from shapewise.graph.metadata import QUANTIZED
from shapewise.progress import working_on
from shapewise.rewrite.options import ONNXRUNTIME
from shapewise.rewrite.quantizing.forms import quantizers
from shapewise.rewrite.quantizing.quantizer import Quantizer
from shapewise.rewrite.quantizing.report import InFloat, Quantization
from shapewise.rewrite.request import Done, Request
from shapewise.runtime.deviation import Unmeasured, deviation
from shapewise.runtime.session import operators_in

_TYPES = ("int8", "int4")


def require_quantizable(request: Request) -> None:
    """Refuse what is known to fail, before the rules take their time."""
    if not isinstance(request.quantize, str) or request.quantize not in _TYPES:
        raise not_found("type to quantise to", request.quantize, _TYPES)
    quantizers()
    if missing := request.before.source.missing_files():
        raise ModelError(f"cannot quantise: the weights' file is missing ({', '.join(missing)})")


def quantize_weights(model: SizedModel, request: Request) -> Done | None:
    """After the rules, which fuse more in float, and before tiling, so that a budget holds for these weights."""
    if request.quantize is None:
        return None
    with working_on("Quantising"):
        quantizer = Quantizer(model, request)
        quantizer.run()
        quantizer.editor.metadata[QUANTIZED] = request.quantize
        result = quantizer.editor.finish() if quantizer.products or quantizer.tables else model
    in_float = (
        InFloat(stored.name, prod(stored.tensor.dims) * BITS[stored.tensor.data_type] // 8, reason)
        for stored, reason in quantizer.reasons.items()
    )
    added = operators_in(result.source.proto) - operators_in(model.source.proto)
    report = Quantization(
        request.quantize,
        quantizer.products,
        quantizer.partly_in_float,
        quantizer.tables,
        quantizer.tied,
        tuple(sorted(in_float, key=lambda each: -each.bytes)),
        request.before.weight_bytes,
        result.weight_bytes,
        tuple(sorted(name for domain, name in added if domain and request.options.runtime != ONNXRUNTIME)),
    )
    return Done(result, report, is_approximate=report.has_changed)


@working_on("Measuring the error of quantising")
def with_error(done: Done, original: SizedModel, result: SizedModel, request: Request) -> Done:
    """It waits for the last pass, so that the model that is measured is the one that is written."""
    report = cast(Quantization, done.report)
    try:
        return replace(done, report=replace(report, deviation=deviation(original, result, request.inputs)))
    except Unmeasured as reason:
        return replace(done, report=replace(report, unmeasured=str(reason)))


def judged(done: Done) -> list[str]:
    """For `--verify`: raises where quantising destroyed the model, and otherwise lists what is not known."""
    report = cast(Quantization, done.report)
    if report.damage:
        raise VerificationError(report.damage)
    if report.unmeasured:
        return [f"the error of quantising is not known: {report.unmeasured}"]
    return [] if report.worst else ["no output of floats kept its shape, so the error of quantising was not judged"]
