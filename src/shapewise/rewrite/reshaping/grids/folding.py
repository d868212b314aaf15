"""The values of a grid that the graph puts together from constants, so that it is judged as a stored one is."""

from __future__ import annotations

from itertools import zip_longest
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from shapewise.analysis.flow import Flow
from shapewise.graph.dtypes import FLOATS
from shapewise.graph.records import Node
from shapewise.infer.kernels import compute, has_kernel
from shapewise.io.source import Source
from shapewise.rewrite.reshaping.constants import stored_array
from shapewise.rewrite.reshaping.stated import is_data
from shapewise.rewrite.reshaping.visit import is_known

_LARGEST = 2**23  # elements
_MOST_NODES = 2000
_COLUMNS = 4  # of a box
# These go on as they began. A Clip, a Mod or a part of a longer table may count evenly only up to the old size.
_ARRANGING = "Identity Reshape Flatten Squeeze Unsqueeze Transpose Concat Expand Tile Pad ConstantOfShape Range"
_ARITHMETIC = ("Add", "Sub", "Mul", "Neg")
_PICKING = ("Slice", "Gather", "Split")


class Folder:
    def __init__(self, flow: Flow, source: Source, opset: int) -> None:
        self._flow, self._source, self._opset = flow, source, opset
        self._arrays: dict[str, NDArray[Any] | None] = {}

    def array(self, name: str) -> NDArray[Any] | None:
        """None where the tensor is too large, or depends on an input or on a node that is not known to be even."""
        flow, names, nodes = self._flow, [name], set[Node]()
        for each in (x for x in names if x not in self._arrays):
            node = flow.producer.get(each)
            dims = flow.shape(each) if each in flow.fixed else None
            if dims is None or not all(isinstance(x, int) for x in dims) or prod(map(int, dims)) > _LARGEST:
                return None
            if node and node.op_type != "Constant" and node not in nodes:
                if not self._is_even(node) or len(nodes) > _MOST_NODES:
                    return None
                nodes.add(node)
                names += [x for at, x in enumerate(node.inputs) if x and not self._is_given(node, at)]
        for node in sorted(nodes, key=flow.position.__getitem__):
            self._compute(node)
        return self._read(name)

    def _is_even(self, node: Node) -> bool:
        flow, op_type = self._flow, node.signature.qualified_name
        if op_type in _PICKING:  # of the columns of points or boxes
            before, after = flow.dims(node.inputs[0]), flow.dims(node.outputs[0])
            if op_type == "Gather":
                return not flow.dims(node.inputs[1])
            return all(a == b or (isinstance(a, int) and a <= _COLUMNS and b in (1, 2)) for a, b in zip(before, after))
        if op_type in ("Div", "Cast"):  # which must not round down
            return flow.facts[node.outputs[0]].dtype in FLOATS or (
                op_type == "Cast" and flow.facts[node.inputs[0]].dtype not in FLOATS
            )
        return op_type in (*_ARRANGING.split(), *_ARITHMETIC)

    def _is_given(self, node: Node, at: int) -> bool:
        """Whether the input is a size or one number, whose value the analysis has."""
        fact = self._flow.facts[node.inputs[at]]
        is_numeric = is_known(fact) and all(isinstance(each, int | float) for each in fact.values or ())
        return is_numeric and (not is_data(node.op_type, at) or len(fact.values or ()) == 1)

    def _read(self, name: str) -> NDArray[Any] | None:
        if name not in self._arrays:
            self._arrays[name] = stored_array(self._flow, self._source, name, _LARGEST)
        return self._arrays[name]

    def _input(self, node: Node, at: int) -> NDArray[Any] | None:
        if not self._is_given(node, at):
            return self._read(node.inputs[at])
        fact = self._flow.tensor(node.inputs[at])
        return np.array(fact.values, helper.tensor_dtype_to_np_dtype(fact.dtype)).reshape(list(map(int, fact.shape)))

    def _compute(self, node: Node) -> None:
        given = {at: self._input(node, at) for at, name in enumerate(node.inputs) if name}
        inputs, outputs = ([self._flow.tensor(x) for x in names if x] for names in (node.inputs, node.outputs))
        results = None
        if all(each is not None for each in given.values()) and has_kernel(node.op_type, inputs, outputs):
            results = compute(node.proto, [given.get(at) for at in range(len(node.inputs))], outputs, self._opset)
        self._arrays.update(zip_longest(node.outputs, results or ()))
