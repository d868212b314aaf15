"""How a model is traced: a decoder with its KV cache, and any other model as one call of `forward`."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

import torch
from onnx import helper

from shapewise.errors import ModelError
from shapewise.io.checkpoint import NO_CACHE_KEY
from shapewise.io.source import Source
from shapewise.ops.aten.call import DOMAIN
from shapewise.torch.checkpoints.building import fetching_nothing
from shapewise.torch.checkpoints.calls import Call
from shapewise.torch.checkpoints.decoders import trace_decoder
from shapewise.torch.checkpoints.inputs import content_of, value_assumptions
from shapewise.torch.checkpoints.layers import NotRepeatableError
from shapewise.torch.checkpoints.marks import is_mark, replace_nodes
from shapewise.torch.checkpoints.probing import Signature, find_signature
from shapewise.torch.checkpoints.values import Values
from shapewise.torch.exporting import Calling, blaming_its_line
from shapewise.torch.renaming import rename_outputs
from shapewise.torch.tracer import ModuleTracer

_ONE_TOKEN = "it has recurrent state, so the graph is a step of one token, with no `seq`: llm sizes a whole prompt"


def trace_model(model: Any) -> Source:
    """Every parameter is an initializer, whether or not the trace reads it."""
    with fetching_nothing():
        if not is_decoder(model):
            return _trace_forward(model)
        try:
            source = trace_decoder(model)
            has_seq = source.proto.graph.input[0].type.tensor_type.shape.dim[1].HasField("dim_param")
            return source if has_seq else _with_findings([_ONE_TOKEN], "", source)
        except ModelError as error:
            with suppress(ModelError):
                return _trace_forward(model, without_cache=str(error))
            raise


def is_decoder(model: Any) -> bool:
    return bool(model.can_generate() and not model.config.is_encoder_decoder and model.main_input_name == "input_ids")


def _trace_forward(model: Any, without_cache: str = "") -> Source:
    call = Call(model)
    signature = find_signature(call)
    assumptions = [f"no `{name}` is given" for name in content_of(model) if name not in signature.inputs]
    if signature.reads_values:
        assumptions += value_assumptions(signature.inputs)
    if call.no_overflow.was_asked:
        assumptions.append("no value overflows")
    if without_cache:
        assumptions.append(f"it runs without a KV cache, since with one shapewise {without_cache}")
    try:
        source = _Forward(call, signature).trace()
    except (ModelError, NotRepeatableError) as error:
        if not isinstance(error.__cause__ or error, NotRepeatableError):
            raise
        source = _Forward(call, replace(signature, layers=None)).trace()
    return source.then(partial(_with_findings, assumptions, without_cache))


def _with_findings(assumptions: list[str], without_cache: str, source: Source) -> Source:
    graph = source.proto.graph
    if without_cache:
        graph.metadata_props.add(key=NO_CACHE_KEY, value=without_cache)
    if assumptions:
        graph.node.append(helper.make_node("guard", [], [], "checkpoint", domain=DOMAIN, assumptions=assumptions))
    return source


class _Forward(Calling):
    def __init__(self, call: Call, signature: Signature) -> None:
        super().__init__(call.model)
        self._call, self._signature = call, signature
        self._layers_differ = Event()  # an export undoes changes to a module's own attributes

    def trace(self) -> Source:
        source = ModuleTracer(self, self._signature.inputs, "meta", [self._signature.examples]).first()
        if self._layers_differ.is_set():  # the tracer hid the error by fixing sizes
            raise NotRepeatableError
        return source.then(self._finished)

    def _finished(self, source: Source) -> Source:
        graph, title = source.proto.graph, f"cannot trace {type(self.module).__name__}"
        if layers := self._signature.layers:
            with blaming_its_line(title):
                layers.fill_in(graph)
            replace_nodes(graph, [node for node in graph.node if not is_mark(node)])
        if len(graph.output) != len(self._signature.outputs):
            raise ModelError(f"{title}: its outputs cannot be told apart")
        rename_outputs(graph, list(self._signature.outputs))
        return source

    def call(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        signature = self._signature
        sizes = {name: each.shape[axis] for each, names in zip(tensors, self.axes) for axis, name in names.items()}
        for name, most in signature.limits.items():
            if sizes[name] > most:
                raise ModelError(f"it has positions for a {name} of at most {most}")
        values = Values(answers=True) if signature.reads_values else None
        repeating = signature.layers.tracing(None) if signature.layers else nullcontext()
        try:
            with self._call.experts.only_the_chosen(), repeating:
                made = self._call(dict(zip(signature.inputs, tensors)), values)
        except NotRepeatableError:
            self._layers_differ.set()
            raise
        # A tensor has one name in the graph, so a field that repeats another is a view of it.
        return [torch.ops.aten.alias(made[x]) if repeats else made[x] for x, repeats in signature.outputs.items()]
