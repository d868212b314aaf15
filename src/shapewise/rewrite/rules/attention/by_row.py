"""GroupQueryAttention for the releases that lack `query_seqlens`.

Without that input the kernel takes a whole prompt, one token for each row, or a batch of one. An If calls it as it is
in those cases, and once for each row in the one that remains: a batch that adds several tokens to a KV cache.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import onnx_ir as ir

from shapewise.dims import Size
from shapewise.rewrite.engine.edit import qualified_name
from shapewise.rewrite.engine.names import graphs_in
from shapewise.rewrite.engine.workspace import Workspace
from shapewise.rewrite.rules.attention import releases

_KERNEL = "GroupQueryAttention"
_QUERY, _PAST_KEY, _LAST_KEYS, _BIAS, _QUERY_LENGTHS = 0, 3, 5, 10, 16


def drop_query_lengths(workspace: Workspace) -> None:
    """Remove `query_seqlens` from the kernels that the Attention rule made, where every row has the same length."""
    if workspace.options.oldest_release(workspace.program.opsets.get("", 1)) >= releases.QUERY_LENGTHS:
        return
    given = (node for graph in graphs_in(workspace.program.source.proto.graph) for node in graph.node)
    if any(node.op_type == _KERNEL and any(node.input[_QUERY_LENGTHS:]) for node in given):
        return  # the model needed a newer release to begin with
    nodes = (node for graph in workspace.graphs() for node in graph)
    conditions: dict[Hashable, ir.Value] = {}
    for kernel in [node for node in nodes if node.op_type == _KERNEL and any(node.inputs[_QUERY_LENGTHS:])]:
        _Lowering(workspace, kernel).replace(conditions)


class _Lowering:
    def __init__(self, workspace: Workspace, kernel: ir.Node) -> None:
        assert kernel.graph is not None
        self._workspace, self._kernel, self._graph = workspace, kernel, kernel.graph
        self._nonempty = workspace.scopes[kernel.graph].nonempty
        self._inputs = list(kernel.inputs[: _BIAS + 1])
        while self._inputs[-1] is None:
            self._inputs.pop()
        self._nodes: list[ir.Node] = []  # of the graph that is being written

    def replace(self, conditions: dict[Hashable, ir.Value]) -> None:
        """Layers with the same sizes share one of the `conditions`."""
        kernel, graph = self._kernel, self._graph
        branches = {"then_branch": self._body([], self._call(self._inputs)), "else_branch": self._row_by_row()}
        key = graph, self._dims(self._inputs[_QUERY])[:2], self._dims(self._inputs[_PAST_KEY])[2]
        if key not in conditions:
            conditions[key] = self._takes_whole_batch()
        outputs = self._add("If", [conditions[key]], len(kernel.outputs), **branches)
        self._nodes[-1].metadata_props.update(kernel.metadata_props)
        unread = [kernel.inputs[_QUERY_LENGTHS]]
        ir.convenience.replace_nodes_and_values(graph, kernel, [kernel], self._nodes, kernel.outputs, outputs)
        self._workspace.facts.update(zip(outputs, map(self._workspace.fact_of, kernel.outputs)))
        while unread:
            node = value.producer() if (value := unread.pop()) else None
            if node and node.graph and not any(each.uses() or each.is_graph_output() for each in node.outputs):
                unread += node.inputs
                node.graph.remove(node, safe=True)

    def _takes_whole_batch(self) -> ir.Value:
        """(batch - 1) * (seq - 1) * past == 0"""
        shapes = self._one("Concat", *(self._one("Shape", self._inputs[at]) for at in (_QUERY, _PAST_KEY)), axis=0)
        sizes = self._one("Gather", shapes, self._constant([0, 1, 5]))  # of [batch, seq, _] and [_, _, past, _]
        product = self._one("ReduceProd", self._one("Sub", sizes, self._constant([1, 1, 0])), keepdims=0)
        return self._one("Equal", product, self._constant(0))

    def _row_by_row(self) -> ir.Graph:
        """Scan takes the first axis off, so each tensor first gets a second one, as its batch of one."""
        inputs = list(self._inputs)
        repeat = last_keys.producer() if (last_keys := inputs[_LAST_KEYS]) else None
        if repeat and repeat.op_type == "Expand" and self._dims(repeat.inputs[0]) == (1,):
            inputs[_LAST_KEYS] = repeat.inputs[0]
        places = [at for at, x in enumerate(inputs) if x is not None and self._dims(x)[:1] not in ((), (1,))]
        rows = {at: self._declared(self._value(), inputs[at]) for at in places}
        body = self._body(list(rows.values()), self._call([rows.get(at, x) for at, x in enumerate(inputs)]))
        scanned = [self._on_second_axis("Unsqueeze", inputs[at]) for at in places]
        stacks = self._add("Scan", scanned, len(self._kernel.outputs), body=body, num_scan_inputs=len(scanned))
        return self._body([], [self._on_second_axis("Squeeze", each) for each in stacks])

    def _call(self, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
        return self._add(qualified_name(self._kernel), inputs, len(self._kernel.outputs), **self._kernel.attributes)

    def _body(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
        """A graph of the nodes that were added since the last one."""
        nodes, self._nodes = self._nodes, []
        outputs = list(map(self._declared, outputs, self._kernel.outputs))
        return ir.Graph(inputs, outputs, nodes=nodes, name=outputs[0].name)

    def _declared(self, value: ir.Value, like: ir.Value | None) -> ir.Value:
        """With the type and the rank of `like`, which a Scan needs."""
        assert like is not None
        value.dtype = ir.DataType(self._workspace.fact_of(like).dtype)
        value.shape = ir.Shape([None] * len(self._dims(like)))
        return value

    def _dims(self, value: ir.Value | None) -> tuple[Size, ...]:
        assert value is not None
        return tuple(map(self._nonempty.simplest, self._workspace.fact_of(value).dims or ()))

    def _on_second_axis(self, op_type: str, x: ir.Value | None) -> ir.Value:
        if self._workspace.program.opsets[""] < 13:
            return self._one(op_type, x, axes=[1])
        return self._one(op_type, x, self._constant([1]))

    def _constant(self, data: int | list[int]) -> ir.Value:
        return self._one("Constant", value=ir.tensor(data, ir.DataType.INT64))

    def _one(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self._add(op_type, inputs, 1, **attributes)[0]

    def _add(
        self, operator: str, inputs: Sequence[ir.Value | None], outputs: int, **attributes: Any
    ) -> Sequence[ir.Value]:
        domain, _, op_type = operator.rpartition(".")
        module, slash, _ = (self._kernel.name or "").rpartition("/")
        name = self._workspace.names.fresh(f"{module}{slash}{op_type}")
        values = [self._value() for _ in range(outputs)]
        self._nodes.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=values, name=name))
        return values

    def _value(self) -> ir.Value:
        return ir.Value(name=self._workspace.names.fresh(f"{self._kernel.outputs[0].name}_part"))
