"""GroupQueryAttention for the releases that lack `query_seqlens`.

Without that input the kernel takes a whole prompt, one token for each row, or a batch of one. An If calls it as it is
in those cases, and once for each row in the one that remains: a batch that adds several tokens to a KV cache.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.edit import Edit, Proposal, qualified_name
from shapewise.rewrite.engine.names import graphs_in
from shapewise.rewrite.engine.surgery import Replacements, commit, remove_unread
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
    for scope in workspace.scopes.values():
        proposal = Proposal(workspace, scope)
        for kernel in [node for node in scope.graph if node.op_type == _KERNEL and any(node.inputs[_QUERY_LENGTHS:])]:
            proposal.begin(f"{kernel.outputs[0].name}_part", 1)
            replacements = Replacements(zip(kernel.outputs, _without_lengths(proposal.edit, kernel)))
            remove_unread(proposal, commit(proposal, kernel, replacements))
    workspace.sweep()


def _without_lengths(edit: Edit, kernel: ir.Node) -> Sequence[ir.Value]:
    inputs, results = list(kernel.inputs[: _BIAS + 1]), list(map(edit.fact, kernel.outputs))
    while inputs[-1] is None:
        inputs.pop()
    condition = _takes_whole_batch(edit, inputs[_QUERY], inputs[_PAST_KEY])
    whole = edit.add_body(lambda: _call(edit, kernel, inputs), [], results)
    by_row = edit.add_body(lambda: row_by_row(edit, kernel, inputs, results), [], results)
    return edit.add_node("If", [condition], {"then_branch": whole, "else_branch": by_row}, len(results)).outputs


def _call(edit: Edit, kernel: ir.Node, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
    return edit.add_node(qualified_name(kernel), inputs, kernel.attributes, len(kernel.outputs)).outputs


def row_by_row(
    edit: Edit, kernel: ir.Node, inputs: Sequence[ir.Value | None], results: Sequence[Tensor]
) -> list[ir.Value]:
    """Scan takes the first axis off, so each tensor first gets a second one, as its batch of one."""
    operands = dict(enumerate(inputs))
    repeat = edit.producer(inputs[_LAST_KEYS], "Expand", shared=True)
    if repeat and edit.simplest_shape(repeat.inputs[0]) == [1]:
        operands[_LAST_KEYS] = repeat.inputs[0]
    batched = {at: x for at, x in operands.items() if x and edit.simplest_shape(x)[:1] not in ([], [1])}
    rows = [fact.with_shape([1, *fact.shape[1:]]) for fact in map(edit.fact, batched.values())]

    def one_row(*row: ir.Value) -> Sequence[ir.Value]:
        return _call(edit, kernel, list((operands | dict(zip(batched, row))).values()))

    body = edit.add_body(one_row, rows, results)
    scanned = [edit.add_with_axes("Unsqueeze", x, [1]) for x in batched.values()]
    scan = edit.add_node("Scan", scanned, {"body": body, "num_scan_inputs": len(scanned)}, len(results))
    return [edit.add_with_axes("Squeeze", each, [1]) for each in scan.outputs]


def kernel_behind(node: ir.Node) -> ir.Node | None:
    """Where the node is such an If, or one of `steps.py`, the kernel that takes the whole batch."""
    if qualified_name(node) != "If":
        return None
    whole, by_row = (node.attributes[name].as_graph() for name in ("then_branch", "else_branch"))
    others = [each.op_type for each in by_row.all_nodes() if each.op_type not in ("Unsqueeze", "Squeeze")]
    is_ours = [each.op_type for each in whole] == [_KERNEL] and others in (["Scan", _KERNEL], ["MultiHeadAttention"])
    return whole[0] if is_ours and not whole.initializers and list(whole.outputs) == list(whole[0].outputs) else None


def _takes_whole_batch(edit: Edit, query: ir.Value | None, past: ir.Value | None) -> ir.Value:
    """(batch - 1) * (seq - 1) * past == 0, which layers with the same sizes share."""
    if (key := (*edit.simplest_shape(query)[:2], edit.simplest_shape(past)[2])) not in edit.memory:
        shapes = edit.add("Concat", edit.add("Shape", query), edit.add("Shape", past), axis=0)
        sizes = edit.add("Gather", shapes, [0, 1, 5])  # of [batch, seq, _] and [_, _, past, _]
        edit.memory[key] = edit.add("Equal", edit.add("ReduceProd", edit.add("Sub", sizes, [1, 1, 0]), keepdims=0), 0)
    condition: ir.Value = edit.memory[key]
    return condition
