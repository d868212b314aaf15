"""Models for the tests of reading and writing files."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WEIGHT = np.arange(6, dtype=np.float32)
BIG = np.arange(270_000, dtype=np.float32)  # makes a file large enough to be walked rather than parsed
TEXT = """# a comment
<ir_version: 9, opset_import: ["" : 17]>
g (float[N] x) => (float[N] y) {
    y = Relu(x)
}
"""


def adder(weight=WEIGHT):
    """y = x + w."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None]) for name in "xy")
    add = helper.make_node("Add", ["x", "w"], ["y"])
    graph = helper.make_graph([add], "adder", [x], [y], [numpy_helper.from_array(weight, "w")])
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


def everywhere():
    """Twelve large tensors: one in each kind of place and in each packed field."""

    def ramp(start, dtype=np.float32):
        return numpy_helper.from_array(np.arange(start, start + 2000).astype(dtype), f"t{start}")

    model = adder(BIG)
    for kind in (
        TensorProto.FLOAT,
        TensorProto.DOUBLE,
        TensorProto.INT32,
        TensorProto.INT64,
        TensorProto.UINT64,
    ):
        model.graph.initializer.append(helper.make_tensor(f"k{kind}", kind, [3000], list(range(3000))))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(ramp(1), ramp(2, np.int64), [9000]))
    branch = helper.make_graph([helper.make_node("Constant", [], ["c"], value=ramp(3))], "b", [], [], [ramp(4)])
    model.graph.node.append(helper.make_node("Custom", [], ["z"], body=branch, many=[ramp(5)]))
    model.functions.add(name="f").node.append(helper.make_node("Constant", [], ["c"], value=ramp(6)))
    return model


def write(model, path):
    path.write_bytes(model.SerializeToString())
    return path


def with_external_data(folder, weight=WEIGHT):
    """An adder in m.onnx, with its weight in w.bin."""
    folder.mkdir(exist_ok=True)
    onnx.save(adder(weight), folder / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    return folder / "m.onnx"
