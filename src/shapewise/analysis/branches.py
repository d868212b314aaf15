"""A model that is mostly one If on an input, analysed as two models: one for each branch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, helper

from shapewise.analysis.model import SizedModel, model_of
from shapewise.errors import ShapeError, UsageError
from shapewise.graph.dtypes import BOOL
from shapewise.graph.records import Node

_HANDING_ON = ("Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape")


class Branch(NamedTuple):
    name: str  # "then" or "else"
    option: str  # what to give --value for it
    model: SizedModel | None  # with the branch's nodes in the main graph; None where it cannot run at the given sizes


def branches_of(model: SizedModel) -> list[Branch]:
    """The two branches. Empty unless most of the graph is in an If on one input, which has no value yet."""
    graph = model.trace.graph
    for node, step in zip(graph.nodes, model.trace.steps):
        inside = sum(len(body.nodes) for body in node.signature.bodies.values())
        if node.op_type == "If" and len(step.bodies) == 2 and inside > len(graph.nodes) and model.source.is_onnx:
            return list(_each_branch(model, node))
    return []


def at_larger_branches(model: SizedModel) -> SizedModel:
    """The model with each size on which the branches of an If differ set to the larger of the two."""
    free, unknowns = model.free, model.trace.findings.unknowns
    bounds = {str(size): bound for size, node, bound, _ in unknowns if node.op_type == "If" and bound is not None}
    for name in (each for each in bounds if each in free):  # in running order, since a bound may name earlier ones
        with suppress(ShapeError, UsageError):  # a later node may refuse that size
            model = model.at({name: model.sized(bounds[name])})
    return model


def _each_branch(model: SizedModel, choice: Node) -> Iterator[Branch]:
    producers = {name: node for node in model.trace.graph.nodes for name in node.outputs}
    name, compared = choice.inputs[0], None
    while node := producers.get(name):
        if node.op_type == "Equal" and compared is None and isinstance(item := _item(model, node.inputs[1]), int):
            compared = item
        elif node.op_type not in _HANDING_ON:
            return
        name = node.inputs[0]
    if name not in model.inputs or (compared is None and model.dtype(name) != BOOL):
        return
    for key, value in (("then", 1 if compared is None else compared), ("else", int(compared == 0))):
        is_any_other = compared is not None and key == "else"
        spelt = f"(not {compared})" if is_any_other else str(value if compared is not None else bool(value)).lower()
        shape = [1] * len(model.shape(name) or ())
        array, narrowed = np.full(shape, value, helper.tensor_dtype_to_np_dtype(model.dtype(name))), None
        with suppress(ShapeError, UsageError):
            narrowed = _opened(model, choice, f"{key}_branch").narrowed(model.asked, {name: array})
        yield Branch(key, f"{name}={spelt}", narrowed)


def _item(model: SizedModel, name: str) -> object:
    values = model.walked(name).values
    return values[0] if values and len(values) == 1 else None


def _opened(model: SizedModel, choice: Node, key: str) -> SizedModel:
    proto, body = ModelProto(), choice.signature.attributes[key].g
    proto.CopyFrom(model.source.proto)
    graph = proto.graph
    copies = [
        helper.make_node("Identity", [inner.name], [outer])
        for inner, outer in zip(body.output, choice.outputs)
        if outer and outer != inner.name
    ]
    nodes = GraphProto(node=[*graph.node[: choice.index], *body.node, *copies, *graph.node[choice.index + 1 :]]).node
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(body.initializer)
    return model_of(replace(model.source, proto=proto, traced=None))
