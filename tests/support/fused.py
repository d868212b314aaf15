"""An attention block, optimised and compared with its original in onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import shapewise as sw

from support.attention import MASKS, Spec
from support.rewrites import assert_same, outputs_of

RUNTIME, STANDARD = {"target": "onnxruntime"}, {"opset": 23}
INSTALLED = {"target": f"onnxruntime:{onnxruntime.__version__}"}
EITHER = pytest.mark.parametrize("options", [RUNTIME, STANDARD], ids=["onnxruntime", "standard"])
DECODER = Spec(kind="cache", kv_heads=2, mask="both", rotary=True)


def fused(spec, masks=MASKS, **options):
    proto = spec.model()
    result = sw.optimize(proto, **options)
    onnx.checker.check_model(result.model, full_check=True)
    before, after = outputs_of(proto), outputs_of(result.model)
    for feeds in spec.every_feed(masks):
        assert_agree(spec, before(feeds), after(feeds))
    assert result.attention.fused + len(result.attention.left) == 1
    return result


def assert_agree(spec, expected, actual):
    """Within what the block's own type rounds: float16, or a float score beside a bias of several thousand."""
    if not (spec.half or spec.slope):
        return assert_same(expected, actual, tolerance=1e-3)
    for old, new in zip(expected, actual, strict=True):
        assert (old.dtype, old.shape) == (new.dtype, new.shape)
        largest = float(np.abs(old[np.isfinite(old)]).max(initial=0))
        np.testing.assert_allclose(new.astype(float), old.astype(float), atol=largest * (1e-2 if spec.half else 1e-3))
    return None


def nodes_in(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_in(attribute.g)


def kernel_of(result):
    """Where an If chooses between two, the one that takes the whole batch."""
    kernels = (node for node in nodes_in(result.model.graph) if "Attention" in node.op_type)
    return next(kernels)
