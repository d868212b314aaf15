"""MultiHeadAttention for the steps of a decoder whose heads share no keys.

GroupQueryAttention fills each present with zeros, on one thread, before it copies the past there. Where it saves no
repetition of keys, that makes a step slower than the nodes that it replaced. An If keeps it for long prompts, for which
it makes no tensor of scores.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shapewise.graph.dtypes import INT64
from shapewise.rewrite.engine.edit import Edit, Proposal, qualified_name
from shapewise.rewrite.engine.surgery import Replacements, commit, remove_unread
from shapewise.rewrite.engine.workspace import Workspace
from shapewise.rewrite.rules.attention.bias import LOWEST
from shapewise.rewrite.rules.operands import input_at

_MARK = "has_steps"
_QUERY, _PAST_KEY, _PAST_VALUE, _BIAS = 0, 3, 4, 10
# Tokens. With more, GroupQueryAttention is as fast or faster, since it skips the keys after each query.
_LONGEST_STEP, _LONGEST_STEP_WITH_BIAS = 384, 640


def mark_for_steps(kernel: ir.Node) -> None:
    """It must be causal, in float and without a soft cap, and read the whole past. Any bias has the causal mask."""
    kernel.meta[_MARK] = True


def add_step_kernels(workspace: Workspace) -> None:
    """After the last rule, so that the rules see one form of each kernel."""
    for scope in workspace.scopes.values():
        proposal = Proposal(workspace, scope)
        for kernel in [node for node in scope.graph if node.meta.get(_MARK)]:
            proposal.begin(f"{kernel.outputs[0].name}_part", 1)
            replacements = Replacements(zip(kernel.outputs, _either_kernel(proposal.edit, kernel)))
            remove_unread(proposal, commit(proposal, kernel, replacements))
    workspace.sweep()


def _either_kernel(edit: Edit, kernel: ir.Node) -> Sequence[ir.Value]:
    results, bias = list(map(edit.fact, kernel.outputs)), input_at(kernel, _BIAS)

    def for_prompt() -> Sequence[ir.Value]:
        inputs = [*kernel.inputs[:_BIAS], bias] if bias else [each for each in kernel.inputs[:_BIAS] if each]
        return edit.add_node(qualified_name(kernel), inputs, kernel.attributes, len(results)).outputs

    def for_step() -> Sequence[ir.Value]:
        inputs = [*kernel.inputs[:_PAST_KEY], None, None, bias, kernel.inputs[_PAST_KEY], kernel.inputs[_PAST_VALUE]]
        attributes = {name: kernel.attributes[name].value for name in ("num_heads", "scale")}
        if bias is None:
            attributes |= {"unidirectional": 1, "mask_filter_value": LOWEST}
        return edit.add_node("com.microsoft.MultiHeadAttention", inputs, attributes, len(results)).outputs

    longest_step = _LONGEST_STEP_WITH_BIAS if bias else _LONGEST_STEP
    condition = _is_long_prompt(edit, kernel.inputs[_QUERY], kernel.inputs[_PAST_KEY], longest_step)
    prompt, step = edit.add_body(for_prompt, [], results), edit.add_body(for_step, [], results)
    return edit.add_node("If", [condition], {"then_branch": prompt, "else_branch": step}, len(results)).outputs


def _is_long_prompt(edit: Edit, query: ir.Value | None, past: ir.Value | None, longest_step: int) -> ir.Value:
    """Many tokens, in one row or without a past, as every release takes them. Also none, which crash the other kernel.

    That is seq * ((batch - 1) * past + is_short) == 0, which layers with the same sizes share.
    """
    if (
        key := ("is long", longest_step, *edit.simplest_shape(query)[:2], edit.simplest_shape(past)[2])
    ) not in edit.memory:
        shapes = edit.add("Concat", edit.add("Shape", query), edit.add("Shape", past), axis=0)
        batch, seq, cached = (edit.add("Gather", shapes, at) for at in (0, 1, 5))  # of [batch, seq, _, _, _, past, _]
        is_short = edit.add("Cast", edit.add("Less", seq, longest_step + 1), to=INT64)
        obstacles = edit.add("Add", edit.add("Mul", edit.add("Sub", batch, 1), cached), is_short)
        edit.memory[key] = edit.add("Equal", edit.add("Mul", seq, obstacles), 0)
    condition: ir.Value = edit.memory[key]
    return condition
