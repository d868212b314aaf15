"""Fused kernels beside the nodes apart, in the onnxruntime that is installed: microseconds for 128 tokens.

python benchmarks/token_kernels.py
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from common import print_header, print_row
from runs import times_in_turn

LAYERS, TOKENS = 12, 128
NORMS = {
    "SkipLayerNormalization": "{y} = com.microsoft.SkipLayerNormalization<epsilon=1e-5>({x}, skip, w, w, w)",
    "The nodes apart": """{y}_biased = Add({x}, w)  {y}_sum = Add({y}_biased, skip)  {y}_same = Reshape({y}_sum, same)
        {y} = LayerNormalization({y}_same, w, w)""",
}
GELUS = {"BiasGelu": "{y} = com.microsoft.BiasGelu({x}, w)", "Gelu": "{y} = com.microsoft.Gelu({x})"}


def chain(layer, width):
    nodes = " ".join(layer.format(x=f"x{at}", y=f"x{at + 1}") for at in range(LAYERS))
    tensor = f"float[b,n,{width}]"
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 17, "com.microsoft": 1]>
        chain ({tensor} x0, {tensor} skip) => ({tensor} x{LAYERS}) <int64[3] same = {{0, 0, 0}}> {{ {nodes} }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.linspace(0, 1, width, dtype=np.float32), "w"))
    return model


def microseconds(layers, width, folder):
    paths = [folder / f"{at}.onnx" for at in range(len(layers))]
    for layer, path in zip(layers.values(), paths):
        onnx.save(chain(layer, width), path)
    x, skip = np.random.default_rng(0).standard_normal((2, 1, TOKENS, width), np.float32)
    return [f"{1000 * each / LAYERS:.0f}" for each in times_in_turn(paths, {"x0": x, "skip": skip})]


if __name__ == "__main__":
    print_header("Release", *NORMS, *GELUS)
    with tempfile.TemporaryDirectory() as name:
        print_row(
            onnxruntime.__version__, *microseconds(NORMS, 384, Path(name)), *microseconds(GELUS, 1536, Path(name))
        )
