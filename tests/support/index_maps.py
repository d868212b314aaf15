"""One node's index map, held against a runtime."""

import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import shapewise as sw
from shapewise.opkit.node_map import NodeMap

from support.runtime import is_refusal, session


class Sample:
    """A model of one node, and an array for each of its inputs. The analysis knows the values of the small ones."""

    def __init__(self, model, arrays):
        (node,) = model.graph.node
        self.operator = node.domain, node.op_type
        self.inputs = [arrays.get(name) for name in node.input]
        node = _with_own_inputs(node)
        self._names, self._made = list(node.input), list(node.output)
        given = self._feeds(self.inputs)
        small = {name: x for name, x in given.items() if x.size <= 8 and (x.ndim <= 1 or x.dtype == np.int64)}
        (self.step,) = sw.analyze(_model(model, node, given, small, True)).inner.trace.steps
        self._model = _model(model, node, given, {}, False)
        self._runner, self._rng = None, np.random.default_rng(0)

    def _feeds(self, inputs):
        return {name: np.array(x, order="C") for name, x in zip(self._names, inputs) if name}

    def _run(self, inputs):
        with warnings.catch_warnings(action="ignore"):
            results = iter(self._runner.run([name for name in self._made if name], self._feeds(inputs)))
        return [np.asarray(next(results)) if name else None for name in self._made]

    def check_regions(self, index_map):
        """What lies outside the region that the map names does not move the output. Gives the number of trials."""
        outputs, trials = self.outputs(), 0
        shapes = [[None if x is None else x.shape for x in each] for each in (self.inputs, outputs)]
        for output, box in _boxes(shapes[1]):
            needed = NodeMap(index_map, *shapes).needed(box, output)
            outside = [None if x is None else _outside(x, region) for x, region in zip(self.inputs, needed)]
            for sign in (1, -1) if any(mask is not None and mask.any() for mask in outside) else ():
                inputs = [
                    None if x is None else np.where(mask, self._other(x, sign), x)
                    for x, mask in zip(self.inputs, outside)
                ]
                new, old = _cut(self._run(inputs)[output], box), _cut(outputs[output], box)
                assert _agree(new, old), f"{box} of output {output} reads more than {needed}"
                trials += 1
        return trials

    def check_links(self, index_map):
        """A tile of the inputs gives that tile of every output. Gives the number of trials."""
        trials = 0
        for link in index_map.links:
            inputs, outputs = self.inputs, self.outputs()
            assert set(link.outputs) == {at for at, name in enumerate(self._made) if name}, f"{link} omits an output"
            (size,) = {outputs[at].shape[axis] for at, axis in link.outputs.items()}
            if index_map.is_view and inputs[0].shape[link.inputs[0]] != size:
                continue  # merged with other axes, so a tile of it is no run of the output's
            allowed = {size, 1} if link.broadcasts else {size}
            assert {inputs[at].shape[axis] for at, axis in link.inputs.items()} <= allowed, f"{link} joins other sizes"
            if size == 1:
                inputs, size = self._doubled(link), 2
                outputs = self._run(inputs)
            for span in [(0, 1), (1, size)] if size else ():
                if (tile := _tile(inputs, link, span, size)) is not None:
                    results = self._run(tile)
                    for at, axis in link.outputs.items():
                        assert _agree(results[at], _cut(outputs[at], {axis: span})), f"{link} gives another tile"
                    trials += 1
        return trials

    def outputs(self):
        """onnx's reference evaluator stands in where onnxruntime has no kernel for the node."""
        if self._runner is None:
            try:
                self._runner = session(self._model)
                return self._run(self.inputs)
            except Exception as error:
                if not is_refusal(error):
                    raise
                self._runner = ReferenceEvaluator(self._model)
        return self._run(self.inputs)

    def _doubled(self, link):
        """An axis of size 1 has no tiles, so it gets a second position, as it would from a batch."""
        inputs = list(self.inputs)
        for at, axis in link.inputs.items():
            inputs[at] = np.concatenate([inputs[at], self._other(inputs[at], 1)], axis)
        return _with_size(inputs, link, 2)

    def _other(self, x, sign):
        """Other values that the node can take. Whole numbers may be indices, so they are drawn from its own."""
        drawn = self._rng.choice(x.ravel(), x.shape) if x.size else x
        if x.dtype.kind == "f":
            return (drawn + sign * self._rng.uniform(1, 2, x.shape)).astype(x.dtype)
        return np.asarray(drawn, x.dtype)


def _with_own_inputs(node):
    """A tensor that the node takes twice may be cut in two ways."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = [name and f"input{at}" for at, name in enumerate(node.input)]
    return copy


def _model(like, node, inputs, constants, has_shapes):
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape if has_shapes else None)
        for name, x in inputs.items()
        if name not in constants
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    stored = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph([node], "sample", declared, outputs, stored)
    return helper.make_model(graph, opset_imports=like.opset_import, ir_version=10)


def _boxes(shapes):
    """The first, the middle and the last position along each axis of each output."""
    for output, shape in enumerate(shapes):
        for axis, size in enumerate(shape or ()):
            for start in sorted({0, size // 2, size - 1}) if size else ():
                yield output, {axis: (start, start + 1)}


def _slices(box, rank):
    return tuple(slice(*box.get(axis, (None,))) for axis in range(rank))


def _cut(x, box):
    return x[_slices(box, x.ndim)]


def _outside(x, box):
    mask = np.ones(x.shape, bool)
    mask[_slices(box, x.ndim)] = False
    return mask


def _tile(inputs, link, span, size):
    """None where the node lacks the input that would say where the tile starts."""
    tile = list(inputs)
    for at, axis in link.inputs.items():
        if tile[at].shape[axis] == size:
            tile[at] = _cut(tile[at], {axis: span})
    if link.shifted:
        at, sign = link.shifted
        if at >= len(tile) or tile[at] is None:
            return None
        tile[at] = tile[at] + sign * span[0]
    return _with_size(tile, link, span[1] - span[0])


def _with_size(inputs, link, size):
    if link.stated:
        at, element = link.stated
        inputs[at] = inputs[at].copy()
        inputs[at][element] = size
    return inputs


def _agree(left, right):
    if left.shape != right.shape or left.dtype.kind != "f":
        return np.array_equal(left, right)
    tolerance = 1e-2 if left.dtype == np.float16 else 1e-4
    return np.allclose(left, right, rtol=tolerance, atol=tolerance, equal_nan=True)
