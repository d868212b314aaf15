"""Small models to tile."""

from functools import partial

import numpy as np
import onnx

import shapewise as sw

from support.models import model

KIB = 1024
in_arena = partial(sw.optimize, runtime="arena")


def with_weights(text, opset=21, **shapes):
    proto, rng = model(text, opset), np.random.default_rng(0)
    for name, shape in shapes.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, "f") / 4, name))
    return sw.analyze(proto).annotated()


def mlp(opset=21):
    text = "(float[b,n,4] x) => (y) { h = MatMul(x, up) a = Relu(h) y = MatMul(a, down) }"
    return with_weights(text, opset, up=(4, 256), down=(256, 4))
