"""Raising a model's opset, one node and one version at a time.

ONNX's version converter is not used: it refuses many files that run, loses most of a model, and changes the meaning
of several operators.

This writes protos, and does not go through an Editor. An Editor checks each node at the model's one opset, and a model
that is half converted has two. Nor does it open local functions, which must be converted too.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnx import FunctionProto, GraphProto, NodeProto, defs, helper

from shapewise.analysis import SizedModel
from shapewise.analysis.annotate import walked_bodies
from shapewise.analysis.lazy import opset_of, with_proto
from shapewise.errors import UsageError
from shapewise.graph.build import opsets_of, standard
from shapewise.graph.dtypes import UNDEFINED, name_of
from shapewise.graph.metadata import subgraphs
from shapewise.opkit.tensor import Fact
from shapewise.opkit.trace import Trace
from shapewise.results.pass_report import Tally
from shapewise.rewrite.engine.names import Names
from shapewise.rewrite.engine.preparation import plain_copy
from shapewise.rewrite.passes.opset_adapters import ADAPTERS, Inconvertible, Upgrade
from shapewise.rewrite.passes.opset_kernels import with_kernels
from shapewise.rewrite.pattern.schemas import schema_at
from shapewise.rewrite.request import Done, Request

FREE_INITIALIZERS = 4  # the IR version from which an initializer need not be an input


def raise_opset(model: SizedModel, request: Request) -> Done | None:
    opset, why_lower = with_kernels(model.source.proto, request.opset, request.options)
    if opset is None:
        return None
    raised = at_opset(model, opset)
    request.options.require_loadable(opset_of(model), opset)
    return Done(raised, Tally(skipped={"opset": why_lower} if why_lower else {}))


def at_opset(model: SizedModel, opset: int) -> SizedModel:
    current, newest = opsets_of(model.source.proto.opset_import).get(""), defs.onnx_opset_version()
    if type(opset) is not int or not 1 <= opset <= newest:
        raise UsageError(f"the opset must be a whole number from 1 to {newest}, not {opset!r}")
    if current is not None and opset < current:
        raise UsageError(f"the model's opset is {current}, which can be raised but not lowered to {opset}")
    if opset == current:
        return model
    proto = plain_copy(model.source.proto)
    if proto.training_info:
        raise UsageError("cannot raise the opset of a model that has training graphs")
    names = Names.of(proto)
    if current is None:
        proto.opset_import.add(domain="", version=opset)
    else:
        _Conversion(current, opset, names).convert(proto.graph, model.trace)
    for function in proto.functions:
        if (own := opsets_of(function.opset_import).get("", opset)) < opset:
            _Conversion(own, opset, names).convert(function, None)
    for entry in (*proto.opset_import, *(each for function in proto.functions for each in function.opset_import)):
        if not standard(entry.domain):
            entry.version = max(entry.version, opset)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)], ignore_unknown=True)
    proto.ir_version = max(proto.ir_version, needed)
    if proto.ir_version < FREE_INITIALIZERS:  # its weights must still be listed as inputs
        del proto.graph.input[:]
        proto.graph.input.extend(model.source.proto.graph.input)
    return with_proto(model, proto)


class _Conversion:
    def __init__(self, old: int, new: int, names: Names) -> None:
        self._old, self._new, self._names = old, new, names

    def convert(self, graph: GraphProto | FunctionProto, trace: Trace | None) -> None:
        traces = _body_traces(graph, trace)
        converted = GraphProto()
        for index, node in enumerate(graph.node):
            for at, (_, body) in enumerate(subgraphs(node.attribute)):
                self.convert(body, traces.get((index, at)))
            try:
                converted.node.extend(self._raised(node, self._old, trace.facts if trace else {}))
            except Inconvertible as reason:
                place = node.name or next(filter(None, node.output), "")
                raise UsageError(
                    f"cannot raise the opset from {self._old} to {self._new}: {node.op_type} {place!r} {reason}"
                ) from None
        del graph.node[:]
        graph.node.extend(converted.node)

    def _raised(self, node: NodeProto, opset: int, facts: Mapping[str, Fact]) -> Iterator[NodeProto]:
        """The nodes that mean at the new opset what this one means at `opset`."""
        if standard(node.domain):
            yield node
            return
        version = next((each for each in range(opset + 1, self._new + 1) if (node.op_type, each) in ADAPTERS), None)
        if version is None:
            _require_fit(node, opset, self._new, facts)
            yield node
            return
        upgrade = Upgrade(node, version, self._new, facts, self._names)
        ADAPTERS[node.op_type, version](upgrade)
        for each in upgrade.nodes():
            yield from self._raised(each, upgrade.version, facts)


def _body_traces(graph: GraphProto | FunctionProto, trace: Trace | None) -> dict[tuple[int, int], Trace]:
    """By the node's index and the body's place among its bodies."""
    if trace is None or not isinstance(graph, GraphProto):
        return {}
    return {
        (node.index, at): step.bodies[walk].trace
        for node, step in zip(trace.graph.nodes, trace.steps)
        for at, (_, walk) in enumerate(walked_bodies(graph, node, step))
        if walk is not None
    }


def _require_fit(node: NodeProto, old_opset: int, new_opset: int, facts: Mapping[str, Fact]) -> None:
    """Carry a node over versions that need no adapter, and refuse a change that no adapter knows."""
    old, new = schema_at(node.op_type, old_opset), schema_at(node.op_type, new_opset)
    if new is None or (old is not None and old.since_version == new.since_version):
        return
    given = {attribute.name: attribute for attribute in node.attribute}
    if "consumed_inputs" in given:  # a hint about buffers, which opset 6 dropped
        node.attribute.remove(given.pop("consumed_inputs"))
    if gone := [name for name in given if name not in new.attributes]:
        raise Inconvertible(f"has the attribute {gone[0]!r}, which later opsets lack")
    if old and any(name in old.attributes and old.attributes[name].type != new.attributes[name].type for name in given):
        raise Inconvertible("has an attribute whose type has changed")
    if any(each.required and name not in given for name, each in new.attributes.items()):
        raise Inconvertible("lacks an attribute that later opsets require")
    if not new.min_input <= len(node.input) <= new.max_input or len(node.output) > new.max_output:
        raise Inconvertible("has inputs or outputs that later opsets lack")
    allowed = {each.type_param_str: each.allowed_type_strs for each in new.type_constraints}
    for name, formal in zip(node.input, new.inputs):
        fact = facts.get(name)
        is_typed = fact is not None and fact.dims is not None and fact.dtype != UNDEFINED and formal.type_str in allowed
        if fact and is_typed and f"tensor({name_of(fact.dtype)})" not in allowed[formal.type_str]:
            raise Inconvertible(f"takes {name_of(fact.dtype)}, which later opsets do not allow")
