"""Writes upscaler.onnx: a small network that doubles an image's size, with untrained weights."""

from pathlib import Path

import numpy as np
import onnx

WIDTH = 32
FILTERS = {"head": (WIDTH, 3), "inner": (WIDTH, WIDTH), "outer": (WIDTH, WIDTH), "tail": (12, WIDTH)}


def upscaler():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        upscaler (float[batch, 3, height, width] image) => (float[batch, 3, "2*height", "2*width"] large) {
            ["/head/Conv"] features = Conv <pads = [1, 1, 1, 1]> (image, head)
            ["/block/inner/Conv"] mixed = Conv <pads = [1, 1, 1, 1]> (features, inner)
            ["/block/Relu"] active = Relu (mixed)
            ["/block/outer/Conv"] detail = Conv <pads = [1, 1, 1, 1]> (active, outer)
            ["/block/Add"] refined = Add (features, detail)
            ["/tail/Conv"] subpixels = Conv <pads = [1, 1, 1, 1]> (refined, tail)
            ["/tail/DepthToSpace"] large = DepthToSpace <blocksize = 2, mode = "CRD"> (subpixels)
        }
    """)
    rng = np.random.default_rng(0)
    for name, (outputs, inputs) in FILTERS.items():
        weights = rng.standard_normal((outputs, inputs, 3, 3), np.float32) / np.float32(3 * inputs**0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


if __name__ == "__main__":
    onnx.save(upscaler(), Path(__file__).with_name("upscaler.onnx"))
