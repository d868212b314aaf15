"""The choice of a kernel for an attention block, and the nodes that feed it.

docs/attention.md has the reasons for the choice, and what each kernel does with a fully masked row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from shapewise.dims import Size, le
from shapewise.graph.dtypes import FLOAT, FLOAT16, INT32
from shapewise.rewrite.engine.edit import Edit, Operand, Refusal
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.surgery import Replacements, dead_after
from shapewise.rewrite.options import ONNXRUNTIME, RUNTIME_FROM, STANDARD_FROM, has_attention_kernel
from shapewise.rewrite.rules.attention import releases
from shapewise.rewrite.rules.attention.bias import ABSORBING, LOWEST, Bias, scalar
from shapewise.rewrite.rules.attention.block import Block, block_around
from shapewise.rewrite.rules.attention.feeds import Feeds
from shapewise.rewrite.rules.attention.report import conclude
from shapewise.rewrite.rules.attention.steps import mark_for_steps
from shapewise.rewrite.rules.layout.factors import Layout, ValueWithLayout, size_of

_Attributes = dict[str, Size | float | None]


# A kernel's mask and scores can be tiled along fewer axes than the nodes that it replaces.
@rule("Attention", "Softmax", rounds=True, hinders_tiling=True, conclude=conclude)
def attention(edit: Edit, node: ir.Node) -> Replacements:
    """Fuse MatMul, Softmax and MatMul, with their scales, biases and masks, from opset 23 or for onnxruntime."""
    block = block_around(edit, node)
    is_for_runtime = edit.options.runtime == ONNXRUNTIME
    if not has_attention_kernel(edit.options, edit.opset):
        advice = f"--opset {RUNTIME_FROM}" if is_for_runtime else f"--target onnxruntime, or --opset {STANDARD_FROM}"
        raise Refusal(f"it needs {advice}")
    fusion = _Fusion(edit, block)
    replacements = fusion.for_runtime() if is_for_runtime else fusion.standard()
    dead = dead_after(replacements)
    if node not in dead or block.products[0] not in dead:
        raise Refusal("its scores are needed elsewhere too")
    edit.place_after(block.result.value)
    return replacements


class _Fusion:
    def __init__(self, edit: Edit, block: Block) -> None:
        self.edit, self.block, self.feeds = edit, block, Feeds(edit, block)
        self.release = edit.options.oldest_release(edit.opset)
        self.arrange, self.bias, self.softcap = self.feeds.arrange, self.feeds.bias, self.feeds.softcap

    # The standard operator

    def standard(self) -> Replacements:
        """In float: the float16 kernel rounds its scores, and before 1.25 its sums too."""
        feeds, bias = self.feeds, self.bias
        if self.softcap and bias is not None and self.release < releases.CAP_BEFORE_MASK:
            raise Refusal(
                f"onnxruntime before {releases.CAP_BEFORE_MASK} is wrong where standard Attention has both a soft cap"
                " and a mask: try --target onnxruntime"
            )
        feeds.use_type(FLOAT)
        # 1.23.0 is right for one head of keys with a KV cache too, though it refuses a bias for each head there.
        has_bias_by_head = bias is not None and bool(feeds.arranged_bias().layout[1])
        is_safe_anywhere = bool(feeds.caches) and not feeds.roles.groups and not has_bias_by_head
        shares_heads = self.release >= releases.SHARED_HEADS or is_safe_anywhere
        is_folded = not shares_heads and feeds.unshare_heads()
        roles = feeds.roles
        kv_heads = roles.groups if shares_heads else roles.heads
        is_causal = bias is not None and bias.is_only_causal and feeds.has_a_key_for_each_query and not is_folded
        mask = None if bias is None or is_causal else feeds.for_each_score(self._without_empty_rows(bias))
        attributes: _Attributes = {"scale": feeds.scale, "softcap": self.softcap, "is_causal": 1 if is_causal else None}
        if feeds.is_by_head:
            layout: Layout = roles.batch, roles.heads, roles.queries, roles.value_width
            inputs = [feeds.typed(feeds.q, *layout[:3], roles.width), *feeds.keys_and_values_by_head(kv_heads), mask]
        else:
            layout, inputs = self._by_token, [*feeds.by_token(kv_heads), mask, *feeds.pasts]
            attributes |= {"q_num_heads": size_of(roles.heads), "kv_num_heads": size_of(kv_heads)}
        node = self._kernel("Attention", inputs, attributes)
        y = node.outputs[0] if mask is None or self.release >= releases.ZERO_ROWS else self._guarded(node.outputs[0])
        return self._replacing(ValueWithLayout(y, layout), node)

    def _without_empty_rows(self, bias: Bias) -> ValueWithLayout:
        """From 1.28, onnxruntime gives zeros for a row whose mask is all -inf or all the lowest number.

        A Softmax gives NaNs for the first and equal weights for the second, so the second is raised by one ulp.
        """
        edit, mask = self.edit, self.feeds.arranged_bias()
        gives_nan = bias.may_hold(-math.inf) and not self.block.is_guarded
        if not (gives_nan or bias.may_hold(LOWEST)):
            return mask
        step = float(np.nextafter(np.float32(LOWEST), np.float32(0))) - LOWEST
        top, zero = edit.add_with_axes("ReduceMax", mask.value, [3]), scalar(edit, 0)
        otherwise = edit.add("Mul", top, zero) if gives_nan else zero
        raised = edit.add("Where", edit.add("Equal", top, scalar(edit, LOWEST)), scalar(edit, step), otherwise)
        return ValueWithLayout(edit.add("Add", mask.value, raised), mask.layout)

    # onnxruntime's operators

    def for_runtime(self) -> Replacements:
        feeds, bias = self.feeds, self.bias
        is_causal = bias is not None and _is_causal_in_effect(bias)
        # In float16 it still adds the bias in float, so all that could be lost is in the bias itself.
        may_be_narrow = bias is None or bias.is_only_causal or bias.fits_float16
        feeds.use_type(FLOAT16 if feeds.cache_type == FLOAT16 and may_be_narrow else FLOAT)
        width, value_width = size_of(feeds.roles.width), size_of(feeds.roles.value_width)
        fits_grouped = feeds.has_a_key_for_each_query and width == value_width and width % 8 == 0
        if fits_grouped and is_causal:
            return self._grouped(is_causal=True)
        # Without a causal mask it does not accept `query_seqlens`.
        fits_grouped = fits_grouped and not self._needs_query_lengths()
        if fits_grouped and self.release >= releases.NOT_CAUSAL and (self.softcap or feeds.roles.repeats):
            return self._grouped(is_causal=False)
        if self.softcap and fits_grouped:
            raise Refusal(f"a soft cap without a causal mask needs --target onnxruntime:{releases.NOT_CAUSAL}")
        if self.softcap:
            raise Refusal("only GroupQueryAttention has a soft cap, and it does not take these shapes with this mask")
        return self._multi_head()

    def _needs_query_lengths(self) -> bool:
        """Without `query_seqlens`, GroupQueryAttention can append only one token to the KV cache of a batch."""
        roles = self.feeds.roles
        return bool(self.feeds.caches and roles.queries) and not self.edit.holds(le(size_of(roles.batch), 1))

    def _grouped(self, *, is_causal: bool) -> Replacements:
        """For a release that lacks `query_seqlens`, `by_row.py` removes that input once all rules are done."""
        edit, feeds, bias, sizes, roles = self.edit, self.feeds, self.bias, self.arrange.sizes, self.feeds.roles
        batch, keys = size_of(roles.batch), size_of(roles.keys)

        def for_each_row(size: Size) -> ir.Value:
            return edit.add("Expand", edit.cast(sizes.vector([size]), INT32), sizes.vector([batch]))

        # The kernel crashes on an empty batch. A Gather of the first row reports one.
        last_key = edit.add("Gather", for_each_row(keys - 1), [0])
        last_keys = edit.add("Expand", last_key, sizes.vector([batch]))
        needs_mask = bias is not None and not (is_causal and bias.is_only_causal)
        mask = feeds.for_each_score(feeds.arranged_bias()) if needs_mask else None
        inputs = [*feeds.by_token(roles.groups), *(feeds.pasts or [None, None])]
        inputs += [last_keys, edit.cast(sizes.vector([keys]), INT32), None, None, None, mask]
        if self._needs_query_lengths():
            inputs += [*[None] * 5, for_each_row(size_of(roles.queries))]
        attributes: _Attributes = {"num_heads": size_of(roles.heads), "kv_num_heads": size_of(roles.groups)}
        attributes |= {"scale": feeds.scale, "softcap": self.softcap, "causal": None if is_causal else 0}
        node = self._kernel("com.microsoft.GroupQueryAttention", inputs, attributes, outputs=3)
        if is_causal and self._has_slow_steps():
            mark_for_steps(node)
        if is_causal and bias is not None and mask is not None:
            return self._replacing(self._with_masked_rows_filled(node, bias), node)
        return self._replacing(self._merged(self._guarded(node.outputs[0])), node)

    def _has_slow_steps(self) -> bool:
        """Whether GroupQueryAttention would copy a KV cache that MultiHeadAttention can take as it is."""
        feeds = self.feeds
        if not feeds.caches or self.edit.options.shared_cache:
            return False
        return feeds.dtype == FLOAT and not feeds.roles.repeats and not self.softcap

    def _with_masked_rows_filled(self, node: ir.Node, bias: Bias) -> ValueWithLayout:
        """In a fully masked row, a Softmax weighs all keys equally, but a causal kernel ignores the later ones."""
        edit, roles, y = self.edit, self.feeds.roles, node.outputs[0]
        masked = max(bias.in_future or ())
        if bias.in_past is not None and min(bias.in_past) > ABSORBING:
            return self._merged(y)
        mask = self.feeds.arranged_bias()
        is_masked = edit.add("Equal", edit.add_with_axes("ReduceMax", mask.value, [3]), scalar(edit, masked))
        rows = ValueWithLayout(is_masked, (*mask.layout[:3], ()))
        layout = roles.batch, roles.queries, roles.groups, roles.repeats, roles.value_width
        if masked == -math.inf:
            fill = scalar(edit, 0 if self.block.is_guarded else math.nan, self.feeds.dtype)
        else:
            mean = edit.add_with_axes("ReduceMean", node.outputs[2], [2])
            means = ValueWithLayout(mean, (roles.batch, roles.groups, (), roles.value_width))
            fill = self.arrange(means, roles.batch, (), roles.groups, (), roles.value_width)
        by_head = (roles.groups, roles.repeats) if mask.layout[1] else ((), ())
        condition = self.arrange(rows, mask.layout[0], mask.layout[2], *by_head, ())
        filled = edit.add("Where", condition, fill, self.arrange(self._merged(y), *layout))
        return self._merged(self.arrange(ValueWithLayout(filled, layout), *self._by_token))

    def _multi_head(self) -> Replacements:
        feeds, bias = self.feeds, self.bias
        feeds.widen_to_float()  # the only type that its kernel has
        has_one_width = size_of(feeds.roles.width) == size_of(feeds.roles.value_width)
        if not has_one_width:
            feeds.caches = None
        feeds.unshare_heads()
        if self.release < releases.EMPTY_INPUTS:
            feeds.guard_against_empty_inputs()
        roles, is_by_head = feeds.roles, feeds.is_by_head and has_one_width
        attributes: _Attributes = {"num_heads": size_of(roles.heads), "scale": feeds.scale}
        inputs = feeds.by_token(roles.heads, by_head=is_by_head)
        inputs += [None, None, feeds.for_each_score(self._without_repeated_rows(bias)) if bias else None, *feeds.pasts]
        node = self._kernel("com.microsoft.MultiHeadAttention", inputs, attributes)
        return self._replacing(self._merged(self._guarded(node.outputs[0])), node)

    def _without_repeated_rows(self, bias: Bias) -> ValueWithLayout:
        """A bias that is the same for every query becomes an Expand of one row, by which later passes know it."""
        arranged = self.feeds.arranged_bias()
        rows, (batch, heads, queries, keys) = arranged
        if not (queries and bias.is_by_key):
            return arranged
        return ValueWithLayout(self.edit.add("Slice", rows, [0], [1], [2]), (batch, heads, (), keys))

    def _guarded(self, y: ir.Value) -> ir.Value:
        """With finite inputs, only a row that is all -inf gives NaNs, and then every element of its result is one."""
        if not self.block.is_guarded or self.bias is None or not self.bias.may_hold(-math.inf):
            return y
        return self.edit.add("Where", self.edit.add("IsNaN", y), scalar(self.edit, 0, self.feeds.dtype), y)

    # The kernel and its outputs

    def _kernel(self, op_type: str, inputs: Sequence[Operand], attributes: _Attributes, outputs: int = 1) -> ir.Node:
        last = max(at for at, value in enumerate(inputs) if value is not None)
        return self.edit.add_node(op_type, inputs[: last + 1], attributes, 3 if self.feeds.caches else outputs)

    @property
    def _by_token(self) -> Layout:
        roles = self.feeds.roles
        return roles.batch, roles.queries, roles.heads + roles.value_width

    def _merged(self, y: ir.Value) -> ValueWithLayout:
        return ValueWithLayout(y, self._by_token)

    def _replacing(self, y: ValueWithLayout, kernel: ir.Node) -> Replacements:
        old = self.block.result
        new = self.arrange(y._replace(value=self.edit.cast(y.value, self.edit.fact(old.value).dtype)), *old.layout)
        presents = zip((each.present for each in self.feeds.caches or ()), kernel.outputs[1:])
        return {old.value: new, **{was: self.edit.cast(now, self.edit.fact(was).dtype) for was, now in presents}}


def _is_causal_in_effect(bias: Bias) -> bool:
    """Whether a kernel that never looks ahead gives the same, once the fully masked rows are filled in."""
    if bias.is_only_causal:
        return True
    future, past = bias.in_future, bias.in_past
    if future is None or past is None or max(future) > ABSORBING:
        return False
    masked = {each for each in past if each <= ABSORBING}
    return not masked or (len(future) == 1 and masked == future)
