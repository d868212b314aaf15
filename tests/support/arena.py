"""Executes a memory plan: onnxruntime's kernels read and write every activation at its planned place."""

import numpy as np
import onnx
from onnx import helper

from support.runtime import session

VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}


def runs_as_planned(model, analysis, feeds, plan=None):
    """Whether every node's result, and at the end every input and output, is what onnxruntime gives by itself."""
    plan = plan or analysis.plan()
    runner = session(model)
    expected = {**feeds, **dict(zip((out.name for out in runner.get_outputs()), runner.run(None, feeds)))}
    expected |= {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    memory = np.full(plan.size + 128, 0xAB, np.uint8)
    arena = memory[-memory.ctypes.data % 64 :]

    def placed(name):
        if name not in plan.offsets:  # a weight, or made from weights alone
            return np.array(expected[name])
        like, start = expected[name], plan.offsets[name]
        assert start % plan.alignment == 0 and start + like.nbytes <= plan.size and like.nbytes == plan.nbytes[name]
        return np.ndarray(like.shape, like.dtype, arena, start)

    def intact(name):
        return np.allclose(placed(name), expected[name], rtol=1e-4, atol=1e-5, equal_nan=True)

    for name, value in feeds.items():
        placed(name)[...] = value
    for node in analysis.inner.trace.graph.nodes:
        outputs = [name for name in node.outputs if name]
        if not any(name in plan.offsets for name in outputs):
            continue
        for name in plan.offsets.keys() - expected.keys():  # what its bodies use while it runs
            if name.startswith(f"{node.name}/"):
                arena[plan.offsets[name] :][: plan.nbytes[name]] = 0xCD
        if node.op_type not in VIEWS or node.inputs[0] not in plan.offsets:
            _run_node(
                model, node.proto, {name: placed(name) for name in node.reads}, {name: placed(name) for name in outputs}
            )
        if not all(map(intact, outputs)):
            return False
    return all(map(intact, [*feeds, *analysis.outputs]))


def _run_node(model, node, inputs, outputs):
    def declared(arrays):
        return [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), None) for n, x in arrays.items()
        ]

    graph = helper.make_graph([node], "node", declared(inputs), declared(outputs))
    alone = helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=model.ir_version, functions=model.functions
    )
    runner = session(alone)
    if any(x.size == 0 for x in (*inputs.values(), *outputs.values())):  # an empty array has no address to bind
        for target, result in zip(outputs.values(), runner.run(list(outputs), inputs)):
            target[...] = result
        return
    binding = runner.io_binding()
    for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, x in arrays.items():
            bind(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    runner.run_with_iobinding(binding)
