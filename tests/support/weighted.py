"""Small models whose weights are random, so that a rewrite along the wrong axis shows."""

import re

import numpy as np
from onnx import numpy_helper

import shapewise as sw

from support.models import model


def weighted(inputs, nodes, opset=21, outputs="y", dtype=np.float32, **constants):
    """In `nodes`, `w4x3` is a weight of that shape between 0.5 and 1.5, `v4x3` another, and `$2.5` a scalar."""
    rng, arrays = np.random.default_rng(0), {name: np.asarray(values) for name, values in constants.items()}
    for name in sorted(set(re.findall(r"\b[t-w]\d[\dx]*\b", nodes))):
        arrays[name] = (rng.random(tuple(map(int, name[1:].split("x")))) + 0.5).astype(dtype)

    def scalar(found):
        name = f"scalar{len(arrays)}"
        arrays[name] = np.array(float(found[1])).astype(dtype)
        return name

    nodes = re.sub(r"\$([-\d.e]+)", scalar, nodes)
    proto = model(f"({inputs}) => ({outputs}) {{ {nodes} }}", opset)
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return sw.analyze(proto).annotated()
