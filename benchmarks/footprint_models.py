"""Small networks of the kinds that the corpus lacks, with random weights. Each has one free size, `n`."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

TYPES = {"float": np.float32, "float16": np.float16}


class Net:
    """Writes a graph in ONNX's text form, one node at a time."""

    def __init__(self, dtype="float", opset=17):
        self.dtype, self.opset, self.lines, self.weights = dtype, opset, [], []
        self.random = np.random.default_rng(0)

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), name := f"w{len(self.weights)}"))
        return name

    def weight(self, *shape):
        return self.constant((self.random.standard_normal(shape) / 32).astype(TYPES[self.dtype]))

    def __call__(self, operator, *inputs):
        self.lines.append(f"t{len(self.lines)} = {operator}({', '.join(inputs)})")
        return f"t{len(self.lines) - 1}"

    def conv(self, x, depth, filters, window=3, axes=2, dilation=1, stride=1):
        pads = [dilation * (window // 2)] * 2 * axes
        operator = f"Conv<pads={pads}, dilations={[dilation] * axes}, strides={[stride] * axes}>"
        return self(operator, x, self.weight(filters, depth, *[window] * axes), self.weight(filters))

    def model(self, shape, y):
        header = f'<ir_version: 10, opset_import: ["": {self.opset}]>'
        model = onnx.parser.parse_model(f"{header} net ({self.dtype}[{shape}] x) => ({y}) {{ {' '.join(self.lines)} }}")
        model.graph.initializer.extend(self.weights)
        return model


def pixel_shuffle_upscaler(dtype="float"):
    net = Net(dtype)
    y = net("PRelu", net.conv("x", 3, 48), net.weight(48, 1, 1))
    for _ in range(2):
        y = net("PRelu", net.conv(y, 48, 48), net.weight(48, 1, 1))
    y = net('DepthToSpace<blocksize=3, mode="CRD">', net.conv(y, 48, 27))
    return net.model("1, 3, n, 320", net("Add", y, net("Resize", "x", '""', net.constant(np.float32([1, 1, 3, 3])))))


def dense_upscaler():
    net = Net()
    features = [net.conv("x", 3, 32)]
    for layer in range(3):
        features.append(net("LeakyRelu", net.conv(net("Concat<axis=1>", *features), 32 + 16 * layer, 16)))
    y = net("Add", net.conv(net("Concat<axis=1>", *features), 80, 32), features[0])
    nearest = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
    for _ in range(2):
        y = net("LeakyRelu", net.conv(net(nearest, y, '""', net.constant(np.float32([1, 1, 2, 2]))), 32, 32))
    return net.model("1, 3, n, 160", net.conv(y, 32, 3))


def vocoder():
    net, depth = Net(), 128
    y = net.conv("x", 80, depth, 7, axes=1)
    for stride in (8, 8, 2):
        operator = f"ConvTranspose<strides=[{stride}], pads={[stride // 2] * 2}>"
        y = net(operator, net("LeakyRelu", y), net.weight(depth, depth // 2, 2 * stride))
        depth //= 2
        for dilation in (1, 3):
            inner = net.conv(net("LeakyRelu", y), depth, depth, axes=1, dilation=dilation)
            y = net("Add", net.conv(net("LeakyRelu", inner), depth, depth, axes=1), y)
    return net.model("1, 80, n", net("Tanh", net.conv(y, depth, 1, 7, axes=1)))


def volume_segmenter():
    net = Net()
    skip = net("Relu", net("InstanceNormalization", net.conv("x", 1, 8, axes=3), net.weight(8), net.weight(8)))
    y = net("Relu", net.conv(skip, 8, 16, axes=3, stride=2))
    y = net("Concat<axis=1>", skip, net("ConvTranspose<strides=[2, 2, 2]>", y, net.weight(16, 8, 2, 2, 2)))
    return net.model("1, 1, n, 64, 64", net("ArgMax<axis=1>", net("Softmax<axis=1>", net.conv(y, 16, 4, axes=3))))


def group_norm_decoder():
    net = Net(opset=21)
    y = net.conv("x", 4, 64)
    for _ in range(2):
        normal = net("GroupNormalization<num_groups=8>", y, net.weight(64), net.weight(64))
        y = net("Add", net.conv(net("Mul", normal, net("Sigmoid", normal)), 64, 64, 1), y)
        y = net("Resize", y, '""', net.constant(np.float32([1, 1, 2, 2])))
    return net.model("1, 4, n, 64", net.conv(y, 64, 3))


def recurrent(operator, gates, directions, dtype="float"):
    net, y, depth = Net(dtype), "x", 40
    direction = "bidirectional" if directions == 2 else "forward"
    for _ in range(2):
        weights = net.weight(directions, gates * 64, depth), net.weight(directions, gates * 64, 64)
        y = net(f'{operator}<hidden_size=64, direction="{direction}">', y, *weights)
        y, depth = net("Reshape", net("Transpose<perm=[0, 2, 1, 3]>", y), net.constant([0, 0, -1])), 64 * directions
    return net.model("n, 16, 40", net("LogSoftmax", net("MatMul", y, net.weight(depth, 32))))


def quantized_classifier():
    net = Net()
    scale, zero = net.constant(np.float32(0.1)), net.constant(np.uint8(128))

    def rounded(x):
        return net("DequantizeLinear", net("QuantizeLinear", x, scale, zero), scale, zero)

    def conv(x, depth, filters, groups=1, stride=1):
        stored = net.constant(net.random.integers(-9, 9, (filters, depth // groups, 3, 3), np.int8))
        operator = f"Conv<pads=[1, 1, 1, 1], group={groups}, strides={[stride] * 2}>"
        return rounded(net(operator, x, net("DequantizeLinear", stored, scale, net.constant(np.int8(0)))))

    y = conv(rounded("x"), 3, 32)
    y = rounded(net("Add", conv(conv(y, 32, 32, groups=32), 32, 32), y))
    return net.model("n, 3, 224, 224", rounded(net("GlobalAveragePool", conv(y, 32, 64, stride=2))))


BUILT = {
    "pixel-shuffle upscaler": pixel_shuffle_upscaler,
    "the same in float16": lambda: pixel_shuffle_upscaler("float16"),
    "dense upscaler": dense_upscaler,
    "vocoder": vocoder,
    "3-D segmenter": volume_segmenter,
    "GroupNorm decoder": group_norm_decoder,
    "bidirectional LSTM": lambda: recurrent("LSTM", 4, 2),
    "GRU in float16": lambda: recurrent("GRU", 3, 1, "float16"),
    "QDQ classifier": quantized_classifier,
}
