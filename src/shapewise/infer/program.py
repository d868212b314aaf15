"""A model made ready for walking, which may be walked many times, at different sizes."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from functools import cached_property

from onnx import FunctionProto

from shapewise.graph.build import build_graph, opsets_of, standard
from shapewise.infer.indices import StoredIndices
from shapewise.infer.inputs import read_inputs
from shapewise.io.source import Source


class Program:
    def __init__(self, source: Source, unknown_names: Mapping[str, str] | None = None) -> None:
        self.source = source
        self.unknown_names = unknown_names or {}  # in place of the names that the walk makes up
        self.graph = build_graph(source.proto.graph)
        self.opsets = opsets_of(source.proto.opset_import)
        self.indices = StoredIndices(self.graph, self.opsets, source)
        self.inputs, self.symbols, self.name_assumptions = read_inputs(source, self.graph.initializers)

    def without_formula_names(self) -> Program:
        """The same, but an axis whose name reads as a formula has a symbol of its own."""
        other = copy(self)
        inputs = read_inputs(self.source, self.graph.initializers, trust_formulas=False)
        other.inputs, other.symbols, other.name_assumptions = inputs
        return other

    @cached_property
    def functions(self) -> dict[tuple[str, str, str], FunctionProto]:
        """By domain, name and overload."""
        return {(standard(f.domain), f.name, f.overload): f for f in self.source.proto.functions}
