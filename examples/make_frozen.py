"""Writes frozen.onnx: a small image classifier with untrained weights, as it is exported from one example image."""

from pathlib import Path

import numpy as np
import onnx

WEIGHTS = {"first": (8, 3, 3, 3), "second": (16, 8, 3, 3), "classes": (16, 10)}


def frozen():
    # The batch of 1 stands in the Reshape's target too, so editing the input's shape would not be enough.
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        classifier (float[1, 3, 224, 224] image) => (float[1, 10] logits) <int64[2] flat = {1, -1}> {
            ["/first/Conv"] edges = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (image, first)
            ["/first/Relu"] active = Relu (edges)
            ["/second/Conv"] parts = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (active, second)
            ["/head/GlobalAveragePool"] pooled = GlobalAveragePool (parts)
            ["/head/Reshape"] features = Reshape (pooled, flat)
            ["/head/MatMul"] logits = MatMul (features, classes)
        }
    """)
    rng = np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 8, name))
    return model


if __name__ == "__main__":
    onnx.save(frozen(), Path(__file__).with_name("frozen.onnx"))
