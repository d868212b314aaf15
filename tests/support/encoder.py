"""A small encoder with a norm after each residual sum, and what onnxruntime makes of a model as it loads it."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime

from shapewise.rewrite.engine.names import graphs_in

from support.models import model

WIDTH, WORDS = 32, 64
_NORM = "{y} = LayerNormalization({x}, gain, bias)"
_WRITTEN_OUT = """{y}_mean = ReduceMean<axes=[-1]>({x}) {y}_centred = Sub({x}, {y}_mean)
    {y}_square = Pow({y}_centred, two)
    {y}_power = ReduceMean<axes=[-1]>({y}_square) {y}_sum = Add({y}_power, tiny) {y}_root = Sqrt({y}_sum)
    {y}_unit = Div({y}_centred, {y}_root) {y}_scaled = Mul({y}_unit, gain) {y} = Add({y}_scaled, bias)"""
_TEXT = """(int64[b,n] ids, int64[b,n] places) => (float[b,n,64] y) <float two = {{2}}, float tiny = {{0.00001}},
    float four = {{4}}, int64[4] split = {{0, 0, 2, 16}}, int64[3] merge = {{0, 0, 32}}> {{
    word = Gather(words, ids)  place = Gather(positions, places)  embedded = Add(word, place)  {first}
    q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
    q4 = Reshape(q, split)  k4 = Reshape(k, split)  v4 = Reshape(v, split)
    qh = Transpose<perm=[0,2,1,3]>(q4)  kh = Transpose<perm=[0,2,3,1]>(k4)  vh = Transpose<perm=[0,2,1,3]>(v4)
    scores = MatMul(qh, kh)  scaled = Div(scores, four)  odds = Softmax<axis=3>(scaled)  mixed = MatMul(odds, vh)
    tokens = Transpose<perm=[0,2,1,3]>(mixed)  merged = Reshape(tokens, merge)
    out = MatMul(merged, wo)  biased = Add(out, bias)  attended = Add(biased, x)  {second}
    up = MatMul(h, wu)  gate = Sigmoid(up)  active = Mul(up, gate)  down = MatMul(active, wd)
    total = Add(down, h)  {third}
    y = MatMul(z, head) }}"""


def with_weights(proto, **shapes):
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32) / 4
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return proto


def encoder(opset=17):
    """Its output layer is a transposed copy of its embedding."""
    norm = _NORM if opset >= 17 else _WRITTEN_OUT
    places = {"first": ("embedded", "x"), "second": ("attended", "h"), "third": ("total", "z")}
    proto = model(_TEXT.format(**{key: norm.format(x=x, y=y) for key, (x, y) in places.items()}), opset)
    squares = dict.fromkeys(["wq", "wk", "wv", "wo", "wu", "wd"], (WIDTH, WIDTH))
    with_weights(proto, words=(WORDS, WIDTH), positions=(16, WIDTH), gain=WIDTH, bias=WIDTH, **squares)
    words = next(each for each in proto.graph.initializer if each.name == "words")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(words).T, "head"))
    return proto


def operators_in(proto):
    return Counter(node.op_type for graph in graphs_in(proto.graph) for node in graph.node)


def operators_when_loaded(proto, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "loaded.onnx")
    options.log_severity_level = 3
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return operators_in(onnx.load(options.optimized_model_filepath))
