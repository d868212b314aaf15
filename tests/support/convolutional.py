"""Random convolutional networks, with one to three spatial axes, for tiles with halos."""

import random

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from support.runtime import is_refusal

AXES = ("depth", "height", "width")
COORDINATES = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")


class Network:
    """Each layer takes and gives a tensor's name. `channels` has the number for each."""

    def __init__(self, seed):
        self.rng, self.weights = random.Random(seed), np.random.default_rng(seed)
        self.rank, self.opset = self.rng.choice((1, 2, 2, 2, 3)), self.rng.choice((11, 13, 17, 18, 19, 21))
        self.axes, self.nodes, self.stored, self.channels = AXES[-self.rank :], [], [], {"x": 2}
        self.doublings = 0
        x = self.same_conv("x", 8)
        outputs = [self.same_conv(x, 1)] if self.rng.random() < 0.15 else []
        for _ in range(self.rng.randint(1, 5)):
            x = self.layer(x)
        if self.rng.random() < 0.2:
            outputs.append(self.add("ArgMax", x, axis=1, keepdims=self.rng.randint(0, 1)))
        else:
            outputs.append(self.same_conv(x, 1))
        image = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 2, *self.axes])
        graph = helper.make_graph(self.nodes, "network", [image], [onnx.ValueInfoProto(name=y) for y in outputs])
        graph.initializer.extend(self.stored)
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)

    def add(self, op_type, *inputs, channels=None, **attributes):
        names = [each if isinstance(each, str) else self.store(each) for each in inputs]
        name = f"{op_type.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [name], **attributes))
        self.channels[name] = channels or self.channels.get(names[0])
        return name

    def store(self, data):
        array = np.asarray(data)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.stored.append(numpy_helper.from_array(array, f"w{len(self.stored)}"))
        return self.stored[-1].name

    def noise(self, *shape):
        return self.weights.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))

    def each(self, *choices):
        return [self.rng.choice(choices) for _ in self.axes]

    def layer(self, x, depth=0):
        resizing = [self.conv, self.conv, self.pool, self.pad, self.crop]
        resizing += [self.conv_transpose, self.resize, self.shuffle] if self.doublings < 2 else []
        keeping = [self.same_conv, self.activation, self.norm, self.excite]
        keeping += [self.residual, self.skip] if depth < 2 else []
        chosen = self.rng.choice(resizing + keeping)
        self.doublings += chosen in resizing[5:]
        return chosen(x, depth + 1) if chosen in keeping[4:] else chosen(x)

    # Layers that change the size

    def conv(self, x, filters=None, kernel=None, **window):
        filters, kernel = filters or self.rng.choice((4, 8, 12)), kernel or self.each(1, 2, 3, 4)
        if not window:
            window = {"strides": self.each(1, 1, 2, 3)}
            if self.rng.random() < 0.3:
                window["auto_pad"] = self.rng.choice(("SAME_UPPER", "SAME_LOWER", "VALID"))
            else:
                window |= {"dilations": self.each(1, 1, 2), "pads": self.each(0, 1, 2) + self.each(0, 1, 3)}
        group = self.rng.choice((1, 1, 2)) if filters % 2 == self.channels[x] % 2 == 0 else 1
        weights = self.noise(filters, self.channels[x] // group, *kernel)
        return self.add("Conv", x, weights, self.noise(filters), channels=filters, group=group, **window)

    def conv_transpose(self, x):
        kernel, strides, group = self.each(1, 2, 3, 4), self.each(1, 2, 2, 3), self.rng.choice((1, 2))
        window = {"strides": strides, "output_padding": [self.rng.randrange(each) for each in strides]}
        if self.rng.random() < 0.3:
            window["auto_pad"] = self.rng.choice(("SAME_UPPER", "SAME_LOWER"))
        else:
            window |= {"dilations": self.each(1, 1, 2), "pads": self.each(0, 1) + self.each(0, 1)}
        weights = self.noise(self.channels[x], 4 // group, *kernel)
        return self.add("ConvTranspose", x, weights, self.noise(4), channels=4, group=group, **window)

    def pool(self, x):
        kind, kernel = self.rng.choice(("Max", "Average", "Lp")), self.each(2, 3)
        window = {"kernel_shape": kernel, "strides": self.each(1, 2, 2, 3)}
        if self.rng.random() < 0.2:
            window["auto_pad"] = "SAME_UPPER"
        else:
            window["pads"] = self.each(0, 1) + self.each(0, 1)
            window |= {"ceil_mode": self.rng.randint(0, 1)} if kind != "Lp" else {}
        window |= {"count_include_pad": self.rng.randint(0, 1)} if kind == "Average" else {}
        return self.add(f"{kind}Pool", x, **window)

    def pad(self, x, amounts=(-1, 0, 1, 2, 5), mode=None):
        mode = mode or self.rng.choice(("constant", "reflect", "edge", *["wrap"] * 2 * (self.opset >= 19)))
        amounts = [each for each in amounts if each >= 0] if mode == "wrap" else amounts
        return self.add("Pad", x, [0, 0, *self.each(*amounts), 0, 0, *self.each(*amounts)], 0.5, mode=mode)

    def crop(self, x):
        axes = range(2, 2 + self.rank)
        return self.add("Slice", x, self.each(0, 1, 3), self.each(-1, -2, 2**31 - 1, 23), axes, self.each(1, 1, 2))

    def resize(self, x, like=None):
        mode = self.rng.choice(("nearest", "linear", "cubic")[: 2 + (self.rank == 2)])
        options = {"mode": mode, "coordinate_transformation_mode": self.rng.choice(COORDINATES)}
        options["nearest_mode"] = self.rng.choice(("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"))
        nothing = np.zeros(0)
        if like is None:
            return self.add("Resize", x, nothing, [1.0, 1.0, *self.each(2.0, 2.0, 3.0, 1.5, 0.5, 1.0)], **options)
        parts = self.add("Slice", self.add("Shape", x), [0], [2]), self.add("Slice", self.add("Shape", like), [2], [9])
        return self.add("Resize", x, nothing, nothing, self.add("Concat", *parts, axis=0), **options)

    def shuffle(self, x):
        if self.rank != 2:
            return self.resize(x)
        x, form = self.same_conv(x, 16), self.rng.choice(("DCR", "CRD", "Reshape", "back"))
        if form == "back":
            return self.add("SpaceToDepth", x, blocksize=2, channels=64)
        if form != "Reshape":
            return self.add("DepthToSpace", x, blocksize=2, mode=form, channels=4)
        sizes = self.add("Slice", self.add("Shape", x), [2], [4])
        x = self.add("Reshape", x, self.add("Concat", [0, 4, 2, 2], sizes, axis=0))
        x = self.add("Transpose", x, perm=[0, 1, 4, 2, 5, 3])
        return self.add("Reshape", x, self.add("Concat", [0, 4], self.add("Mul", sizes, 2), axis=0), channels=4)

    # Layers that keep it

    def same_conv(self, x, filters=None):
        reach, dilation = self.rng.choice((0, 1, 1, 2)), self.rng.choice((1, 1, 2))
        window, pads = {"dilations": [dilation] * self.rank}, [reach * dilation] * 2 * self.rank
        if self.rng.random() < 0.15:
            x = self.pad(x, pads[:1])
        else:
            window["pads"] = pads
        return self.conv(x, filters, [2 * reach + 1] * self.rank, **window)

    def activation(self, x):
        return self.add("Mul", x, self.add("Sigmoid", x)) if self.rng.random() < 0.5 else self.add("LeakyRelu", x)

    def norm(self, x):
        count, form = self.channels[x], self.rng.choice(("instance", "reshaped", "group"))
        if form == "instance":
            return self.add("InstanceNormalization", x, self.noise(count), self.noise(count), epsilon=0.1)
        if form == "group" and self.opset >= 21:
            return self.add("GroupNormalization", x, self.noise(count), self.noise(count), num_groups=2, epsilon=0.1)
        groups = self.add("InstanceNormalization", self.add("Reshape", x, [0, 2, -1]), *self.noise(2, 2), epsilon=0.1)
        return self.add("Reshape", groups, self.add("Shape", x))

    def excite(self, x):
        kind = self.rng.choice(("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMin"))
        axes = [*range(2, 2 + self.rank)][self.rng.randrange(self.rank) :]
        if kind.startswith("Global"):
            pooled = self.add(kind, x)
        else:
            pooled = self.add(kind, x, axes) if self.opset >= 18 else self.add(kind, x, axes=axes)
        if len(self.nodes) % 2:
            pooled = self.conv(pooled, self.channels[x], [1] * self.rank, strides=[1] * self.rank)
        return self.add("Mul", x, self.add("Sigmoid", pooled))

    def residual(self, x, depth):
        inner = self.skip(x, depth) if self.rng.random() < 0.2 else self.same_conv(x)
        y = self.same_conv(self.activation(inner), self.channels[x])
        return self.add("Add", x, y)

    def skip(self, x, depth):
        low = self.conv(x, 4, [3] * self.rank, strides=[2] * self.rank, pads=[1] * 2 * self.rank)
        form = self.rng.choice(("resize", "crop", "concat", "add"))
        low = self.layer(low, depth) if form == "resize" else self.same_conv(low, self.channels[x])
        if form == "resize":
            up = self.resize(low, like=x)
        else:
            up = self.add("Resize", low, np.zeros(0), [1.0, 1.0, *[2.0] * self.rank])
        if form == "add":
            return self.add("Add", x, up)
        if form == "crop":
            ends = self.add("Slice", self.add("Shape", x), [2], [9])
            up = self.add("Slice", up, [0] * self.rank, ends, range(2, 2 + self.rank))
        return self.add("Concat", x, up, axis=1, channels=self.channels[x] + self.channels[up])


def runner(model, *, optimised=False):
    """A function from an input to the outputs in onnxruntime, or to None where that refuses it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(x):
        try:
            return session.run(None, {"x": x})
        except Exception as error:
            if not is_refusal(error):
                raise
            return None

    return run


def assert_agree(expected, actual):
    """ArgMax may pick another class where two are equal but for rounding, which is rare."""
    assert (expected is None) == (actual is None), "only one of the models runs"
    for want, got in zip(expected or (), actual or (), strict=True):
        assert (want.shape, want.dtype) == (got.shape, got.dtype)
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4 * (1 + np.abs(want).max(initial=0)))
        else:
            assert np.sum(want != got) <= want.size // 2000
