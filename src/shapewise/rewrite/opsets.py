"""Raising a model's opset. ONNX's converter drops much of a model, so only its nodes are taken."""

from __future__ import annotations

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, defs, helper, version_converter

from shapewise.analysis import Analysis
from shapewise.errors import UsageError
from shapewise.graph.build import build_graph, opsets_of, standard
from shapewise.graph.metadata import subgraphs
from shapewise.graph.records import Graph
from shapewise.ops.tensor import Tensor

_OPAQUE = "shapewise.opaque"  # a domain that the converter passes over
_RESIZE_MODES, _SINGLE_AXIS = 11, 13  # the opsets at which Resize and Hardmax changed their meaning
_FLATTENING = ("Softmax", "LogSoftmax", "Hardmax")  # what the converter may put between a Flatten and a Reshape
_ALLOW_ZERO = 14


def raise_opset(proto: ModelProto, analysis: Analysis, opset: int) -> None:
    """Convert `proto`, a copy of the analysed model, in place."""
    current, newest = analysis._program.opsets.get(""), defs.onnx_opset_version()
    if type(opset) is not int or not 1 <= opset <= newest:
        raise UsageError(f"the opset must be a whole number from 1 to {newest}, not {opset!r}")
    if current is not None and opset < current:
        raise UsageError(f"the model's opset is {current}, which can be raised but not lowered to {opset}")
    if opset == current:
        return
    if proto.training_info:
        raise UsageError("cannot raise the opset of a model that has training graphs")
    if current is None:
        proto.opset_import.add(domain="", version=opset)
    else:
        # The converter goes by declared shapes, so it gets ours.
        _Conversion(current, opset, analysis).graph(proto.graph, analysis._annotated(False, False, False))
    for function in proto.functions:
        if (own := opsets_of(function.opset_import).get("", opset)) < opset:
            _Conversion(own, opset, None).function(function, proto.ir_version)
    for entry in (*proto.opset_import, *(each for function in proto.functions for each in function.opset_import)):
        if not standard(entry.domain):
            entry.version = max(entry.version, opset)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)], ignore_unknown=True)
    proto.ir_version = max(proto.ir_version, needed)


class _Conversion:
    def __init__(self, old: int, new: int, analysis: Analysis | None) -> None:
        self._old, self._new, self._analysis = old, new, analysis

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"cannot raise the opset from {self._old} to {self._new}: {reason}")

    def graph(self, graph: GraphProto, model: ModelProto) -> None:
        """`model` holds the same graph, and is used up."""
        _make_convertible(model.graph, build_graph(model.graph))
        model.opset_import.add(domain=_OPAQUE, version=1)
        for sparse in model.graph.sparse_initializer:
            model.graph.input.append(
                helper.make_tensor_value_info(sparse.values.name, sparse.values.data_type, sparse.dims)
            )
        model.graph.ClearField("sparse_initializer")
        try:
            converted = version_converter.convert_version(model, self._new)
        except Exception as error:  # its errors share no base class
            raise self._refusal(" ".join(str(error).split()).rpartition("failed: ")[2]) from None
        self._graft(graph, converted.graph)

    def function(self, function: FunctionProto, ir_version: int) -> None:
        inputs, outputs = ([ValueInfoProto(name=name) for name in each] for each in (function.input, function.output))
        graph = GraphProto(name=function.name, node=function.node, input=inputs, output=outputs)
        self.graph(graph, ModelProto(ir_version=ir_version, opset_import=function.opset_import, graph=graph))
        constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
        del function.node[:]
        function.node.extend([*constants, *graph.node])

    def _graft(self, graph: GraphProto, converted: GraphProto) -> None:
        if [value.name for value in graph.output] != [value.name for value in converted.output]:
            raise self._refusal(f"ONNX's converter renames an output of graph {graph.name!r}")
        originals = {name: node for node in graph.node for name in node.output if name}
        names = {node.name for node in converted.node}
        for node in converted.node:
            if original := next((originals[name] for name in node.output if name in originals), None):
                self._restore(node, original)
                if original.name not in names:  # where one node became several, another may have it
                    node.name = original.name
        stored = {tensor.name for tensor in graph.initializer}
        graph.initializer.extend(tensor for tensor in converted.initializer if tensor.name not in stored)
        del graph.node[:]
        graph.node.extend(converted.node)

    def _restore(self, node: NodeProto, original: NodeProto) -> None:
        bodies = dict(subgraphs(node.attribute))
        for name, body in subgraphs(original.attribute):
            self._graft(body, bodies[name])
            bodies[name].CopyFrom(body)
        if standard(node.domain) or original.op_type == "Constant":
            node.CopyFrom(original)
            return
        if any(attribute.ref_attr_name for attribute in original.attribute):
            if _form(original.op_type, self._old) != _form(original.op_type, self._new):
                raise self._refusal(f"{original.op_type} changed, and takes an attribute from its function's caller")
            node.CopyFrom(original)
        if original.op_type in ("Resize", "Upsample") and self._old < _RESIZE_MODES <= self._new:
            self._keep_sampling(node, original)
        if node.op_type == "Hardmax" and self._old < _SINGLE_AXIS <= self._new:
            self._keep_axis(node, original)
        if node.op_type == "Reshape" and original.op_type in _FLATTENING and self._new >= _ALLOW_ZERO:
            _set(node, allowzero=1)  # it restores the input's shape, in which a 0 is a size
        node.doc_string = original.doc_string
        for field in ("metadata_props", "device_configurations"):
            node.ClearField(field)  # type: ignore[arg-type, unused-ignore]
            getattr(node, field).extend(getattr(original, field))

    def _fact(self, name: str) -> Tensor | None:
        fact = self._analysis._trace.facts.get(name) if self._analysis else None
        return fact if isinstance(fact, Tensor) else None

    def _keep_sampling(self, node: NodeProto, original: NodeProto) -> None:
        """The converter leaves the new attributes at their defaults, which sample other pixels."""
        rounding = "floor"
        linear = any(each.name == "mode" and each.s != b"nearest" for each in original.attribute)
        if original.op_type == "Resize" and not linear:  # which rounded up on an axis that shrinks
            fact = self._fact(original.input[1])
            scales = None if fact is None or fact.values is None else np.asarray(fact.array(), float)
            if scales is None or scales.min() < 1 < scales.max():
                raise self._refusal(f"Resize {original.output[0]!r} rounds in a way that later opsets lack")
            rounding = "ceil" if scales.min() < 1 else "floor"
        _set(node, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)

    def _keep_axis(self, node: NodeProto, original: NodeProto) -> None:
        """It worked on all the axes from `axis` on, which older converters overlook."""
        axis, fact = next((each.i for each in original.attribute), 1), self._fact(original.input[0])
        if axis != -1 and (fact is None or fact.dims is None or axis != len(fact.dims) - 1):
            raise self._refusal(f"Hardmax {original.output[0]!r} may span several axes")
        _set(node, axis=-1)


def _set(node: NodeProto, **attributes: str | int) -> None:
    kept = [each for each in node.attribute if each.name not in attributes]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(*each) for each in attributes.items())])


def _form(op_type: str, opset: int) -> object:
    schema = defs.get_schema(op_type, opset)
    defaults = {name: each.default_value.SerializeToString() for name, each in schema.attributes.items()}
    return [each.name for each in schema.inputs], defaults


def _make_convertible(proto: GraphProto, graph: Graph) -> None:
    """The converter needs the nodes in running order, and fails on what onnxruntime adds to the standard domain."""
    for node in graph.nodes:
        if not node.signature.domain and not defs.has(node.op_type):
            node.proto.domain = _OPAQUE
        for name, body in subgraphs(node.proto.attribute):
            _make_convertible(body, node.signature.bodies[name])
    if any(node.index != at for at, node in enumerate(graph.nodes)):
        ordered = GraphProto(node=[node.proto for node in graph.nodes])
        del proto.node[:]
        proto.node.extend(ordered.node)
