"""Giving two models the same random draws.

A seed is not enough: onnxruntime's generators move on with every run. So each node that draws is replaced by nodes
that read a stored table of draws, repeated to whatever shape is wanted. Every run then gives the same outputs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, inliner, shape_inference

from shapewise.graph.build import standard
from shapewise.graph.dtypes import FLOAT, INT32, INT64
from shapewise.graph.metadata import subgraphs
from shapewise.runtime.stand_ins import StandIn, all_nodes, attributes_of, copy_of, graphs_in, opset_in, replace_nodes

_DRAWING = frozenset(
    ["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"]
)
_TABLE = 4093  # a prime, so that the rows of a tensor do not repeat each other
_STRIDE = 1009  # how far each iteration of a Loop moves along the table
_RANGE_FROM, _CAST_LIKE_FROM = 11, 15  # opsets


class _Draw(NamedTuple):
    output: str
    name: str
    distribution: str


class Draws:
    """`Draws(a).fixed(a)` and `Draws(a).fixed(b)` draw the same numbers in every run."""

    def __init__(self, original: ModelProto) -> None:
        opened = _opened(original)
        self._own = _draws_in(opened)
        self.are_stored = bool(self._own) and opset_in(opened) >= _RANGE_FROM
        self.outputs = _outputs_after_draws(opened.graph) if self._own else []  # those that may depend on them

    def fixed(self, proto: ModelProto) -> ModelProto:
        """A copy with stored draws, or the model itself if it has none to store.

        Dropout in training mode, other domains' operators and models before opset 11 go on drawing.
        """
        draws = _draws_in(proto := _opened(proto))
        if not draws or opset_in(proto) < _RANGE_FROM:
            return proto
        copy, seeds = copy_of(proto), iter(self._seeds(draws))
        _Tables(proto, seeds).store(copy.graph, ())
        return copy

    def _seeds(self, draws: Sequence[_Draw]) -> list[int]:
        """Pair each draw with one of the original's: by its output, then by its node's name, then in order."""
        unpaired, seeds = dict(enumerate(self._own)), dict[int, int]()
        for field in range(len(_Draw._fields)):
            for at, draw in enumerate(draws):
                alike = [seed for seed, own in unpaired.items() if draw[field] and own[field] == draw[field]]
                if alike and at not in seeds:
                    seeds[at] = alike[0]
                    del unpaired[alike[0]]
        return [seeds.get(at, len(self._own) + at) for at in range(len(draws))]


def _is_draw(node: NodeProto) -> bool:
    return node.op_type in _DRAWING and not standard(node.domain)


def _draws_in(proto: ModelProto) -> list[_Draw]:
    nodes = filter(_is_draw, all_nodes(proto.graph.node))
    return [_Draw(node.output[0], node.name, node.op_type.removesuffix("Like")) for node in nodes]


def _outputs_after_draws(graph: GraphProto) -> list[str]:
    reached = set[str]()
    for node in graph.node:
        if any(_is_draw(each) or not reached.isdisjoint(each.input) for each in all_nodes([node])):
            reached.update(filter(None, node.output))
    return [output.name for output in graph.output if output.name in reached]


def _opened(proto: ModelProto) -> ModelProto:
    """Each call of a function draws for itself, so functions that draw are inlined."""
    draws = any(_is_draw(node) for function in proto.functions for node in all_nodes(function.node))
    return inliner.inline_local_functions(proto) if draws else proto


class _Tables:
    def __init__(self, proto: ModelProto, seeds: Iterator[int]) -> None:
        self._proto, self._seeds = proto, seeds

    def store(self, graph: GraphProto, counters: tuple[str, ...]) -> None:
        """`counters` name the iterations of the Loops around it. One that draws until it succeeds must still end."""

        def stand_in(node: NodeProto) -> StandIn | None:
            for _, body in subgraphs(node.attribute):
                self.store(body, (*counters, body.input[0].name) if node.op_type == "Loop" else counters)
            return self._stand_in(node, counters) if _is_draw(node) else None

        replace_nodes(graph, stand_in)

    def _stand_in(self, node: NodeProto, counters: tuple[str, ...]) -> StandIn | None:
        new, given = StandIn(node), attributes_of(node)
        # A node's own seed makes its draws repeatable, so a model with another one, or with none, differs.
        rng = np.random.default_rng([next(self._seeds), *str(given.get("seed", "")).encode()])

        def drawn(table: Any, shape: str) -> str:
            # To Reshape, 0 means another thing. So an empty axis has one element until the end.
            filled = new.add("Add", shape, new.add("Cast", new.add("Equal", shape, np.int64(0)), to=INT64))
            count = new.add("ReduceProd", filled, keepdims=0)
            places = new.add("Range", np.int64(0), count, np.int64(1))
            for counter in counters:
                places = new.add("Add", places, new.add("Mul", counter, np.int64(_STRIDE)))
            # Not Mod, with which a session would need a process of its own.
            whole = new.add("Mul", new.add("Div", places, np.int64(_TABLE)), np.int64(_TABLE))
            flat = new.add("Gather", np.float32(table), new.add("Sub", places, whole))
            return new.add("Expand", new.add("Reshape", flat, filled), shape)

        shape = new.add("Shape", node.input[0]) if node.input else new.constant(np.array(given["shape"], np.int64))
        if node.op_type == "Multinomial":  # the greatest of the logits plus Gumbel noise is a sample
            rows, classes = (new.add("Gather", shape, np.array([at], np.int64)) for at in (0, 1))
            shape = new.add("Concat", np.array([given.get("sample_size", 1)], np.int64), rows, classes, axis=0)
            scores = new.add("Add", new.add("Cast", node.input[0], to=FLOAT), drawn(rng.gumbel(size=_TABLE), shape))
            values = new.add("Transpose", new.add("ArgMax", scores, axis=2, keepdims=0))
            given.setdefault("dtype", INT32)
        elif node.op_type == "Bernoulli":
            values = new.add("Less", drawn(rng.random(_TABLE), shape), new.add("Cast", node.input[0], to=FLOAT))
        elif "Normal" in node.op_type:
            values = drawn(given.get("mean", 0) + given.get("scale", 1) * rng.standard_normal(_TABLE), shape)
        else:
            low, high = given.get("low", 0), given.get("high", 1)
            values = drawn(low + (high - low) * rng.random(_TABLE), shape)

        if "dtype" in given or not node.input:
            return new.giving(new.add("Cast", values, to=given.get("dtype", FLOAT)))
        if opset_in(self._proto) >= _CAST_LIKE_FROM:
            return new.giving(new.add("CastLike", values, node.input[0]))
        dtype = self._types.get(node.output[0])
        return new.giving(new.add("Cast", values, to=dtype)) if dtype else None

    @cached_property
    def _types(self) -> dict[str, int]:
        graphs = graphs_in(shape_inference.infer_shapes(self._proto).graph)
        return {x.name: x.type.tensor_type.elem_type for graph in graphs for x in (*graph.value_info, *graph.output)}
