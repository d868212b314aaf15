"""The choice of a kernel for an attention block, and the nodes that feed it.

docs/attention.md has the reasons for the choice, and what each kernel does with a row that is masked whole.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx import helper

from shapewise.dims import Size, le
from shapewise.graph.dtypes import DOUBLE, FLOAT, FLOAT16, INT32
from shapewise.rewrite.engine.edit import Edit, Refusal
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.surgery import Replacements, dead_after
from shapewise.rewrite.options import ONNXRUNTIME, RUNTIME_FROM, STANDARD_FROM, has_attention_kernel
from shapewise.rewrite.rules.attention.bias import ABSORBING, Bias, lowest, scalar, scoring_of
from shapewise.rewrite.rules.attention.block import Block, block_around
from shapewise.rewrite.rules.attention.cache import caches_of, is_in_cache_layout
from shapewise.rewrite.rules.layout.factors import Arranger, Axis, Laid, size_of

_FEWEST_KEYS_TO_FOLD = 128  # with fewer, the scores are so small that copying queries and keys costs more


def require_kernel(edit: Edit) -> None:
    options = edit.inner.workspace.options
    if not has_attention_kernel(options, edit.opset):
        is_for_runtime = options.target == ONNXRUNTIME
        advice = f"--opset {RUNTIME_FROM}" if is_for_runtime else f"--target onnxruntime, or --opset {STANDARD_FROM}"
        raise Refusal(f"it needs {advice}")


@rule("Attention", "Softmax", rounds=True)
def attention(edit: Edit, node: ir.Node) -> Replacements:
    """Fuse two products around a Softmax, with their scales, biases and masks, from opset 23 or for onnxruntime."""
    block = block_around(edit, node)
    require_kernel(edit)
    fusion = _Fusion(edit, block, node)
    replacements = fusion.for_runtime() if edit.inner.workspace.options.target == ONNXRUNTIME else fusion.standard()
    dead = dead_after(replacements)
    if node not in dead or block.products[0] not in dead:
        raise Refusal("its scores are needed elsewhere too")
    edit.place_after(block.result.value)
    return replacements


class _Fusion:
    def __init__(self, edit: Edit, block: Block, softmax: ir.Node) -> None:
        self.edit, self.block, self.roles = edit, block, block.roles
        types = {edit.fact(node.outputs[0]).dtype for node in block.products}
        if not types <= {FLOAT, FLOAT16}:
            raise Refusal(f"onnxruntime has no attention in {'double' if DOUBLE in types else 'its type'}")
        self.dtype = FLOAT if FLOAT in types else FLOAT16
        sources = [block.q.value, block.k.value, block.v.value]
        caches = caches_of(edit, block)
        self.caches = caches if caches and {edit.fact(each).dtype for each in sources[1:]} == {self.dtype} else None
        if not self.caches and edit.fact(softmax.outputs[0]).dtype == FLOAT:  # its author wanted that precision
            self.dtype = FLOAT
        if self.caches:  # the joined tensors will exist only after the kernel
            sources[1:] = (value for each in self.caches for value in (each.new.value, each.past))
        self.arrange = Arranger(edit, [*sources, *(step.operand for step in block.steps if step.operand)])
        self.q, self.scale, self.softcap, self.bias = scoring_of(self.arrange, block, self.dtype)
        self.batch, self.heads, self.groups = map(size_of, (self.roles.batch, self.roles.heads, self.roles.groups))
        self.queries, self.keys = size_of(self.roles.queries), size_of(self.roles.keys)
        self.width, self.value_width = size_of(self.roles.width), size_of(self.roles.value_width)
        new_keys = size_of(self.caches[0].rows) if self.caches else self.keys
        self.has_a_key_for_each_query = edit.same([new_keys], [self.queries])

    # The standard operator

    def standard(self) -> Replacements:
        roles, bias = self.roles, self.bias
        is_causal = bias is not None and bias.is_only_causal and self.has_a_key_for_each_query
        mask = None if bias is None or is_causal else self._for_each_score(self._without_empty_rows(bias))
        attributes: dict[str, object] = {
            "scale": self.scale,
            "softcap": self.softcap,
            "is_causal": 1 if is_causal else None,
        }
        if not self.caches and is_in_cache_layout(self.block):
            layout = roles.batch, roles.heads, roles.queries, roles.value_width
            inputs = [self._typed(self.q, *layout[:3], roles.width), *self._keys_and_values_by_head(roles.groups)]
            return self._replacing(
                Laid(self.edit.add("Attention", *inputs, *[mask][: bool(mask)], **attributes), layout)
            )
        attributes |= {"q_num_heads": self.heads, "kv_num_heads": self.groups}
        node = self._kernel("Attention", [*self._by_token(roles.groups), mask, *self._pasts()], attributes)
        return self._replacing(self._merged(node.outputs[0]), node)

    def _without_empty_rows(self, bias: Bias) -> ir.Value:
        """onnxruntime gives zeros for a row whose mask is all -inf or all the lowest number.

        A Softmax gives NaNs for the first, and equal weights for the second, as it does for the next number up.
        """
        edit, least = self.edit, lowest(self.dtype)
        gives_nan = bias.may_hold(-math.inf) and not self.block.is_guarded
        if not (gives_nan or bias.may_hold(least)):
            return bias.value
        typed = helper.tensor_dtype_to_np_dtype(self.dtype).type
        step = float(np.nextafter(typed(least), typed(0))) - least
        top, zero = self._row_maxima(bias.value), scalar(edit, 0, self.dtype)
        otherwise = edit.add("Mul", top, zero) if gives_nan else zero
        is_least = edit.add("Equal", top, scalar(edit, least, self.dtype))
        return edit.add("Add", bias.value, edit.add("Where", is_least, scalar(edit, step, self.dtype), otherwise))

    # onnxruntime's operators

    def for_runtime(self) -> Replacements:
        bias = self.bias
        fits_grouped = self.has_a_key_for_each_query and self.width == self.value_width and self.width % 8 == 0
        if fits_grouped and bias is not None and _is_causal_in_effect(bias):
            return self._grouped(is_causal=True)
        # Without a causal mask it takes a batch only whole, or one token at a time.
        takes_batch = not self.caches or self.edit.holds(le(self.batch, 1)) or self.queries == 1
        if fits_grouped and takes_batch and (self.softcap or self.roles.repeats):
            return self._grouped(is_causal=False)
        if self.softcap:
            raise Refusal("only GroupQueryAttention has a soft cap, and it does not take these shapes with this mask")
        return self._multi_head()

    def _grouped(self, *, is_causal: bool) -> Replacements:
        edit, bias, sizes = self.edit, self.bias, self.arrange.sizes

        def for_each_row(size: Size) -> ir.Value:
            return edit.add("Expand", edit.cast(sizes.vector([size]), INT32), sizes.vector([self.batch]))

        # The kernel crashes on an empty batch. A Gather of the first row reports one.
        last_key = edit.add("Gather", for_each_row(self.keys - 1), edit.store([0]))
        last_keys = edit.add("Expand", last_key, sizes.vector([self.batch]))
        mask = None if bias is None or (is_causal and bias.is_only_causal) else self._for_each_score(bias.value)
        inputs = [*self._by_token(self.roles.groups), *(self._pasts() or [None, None])]
        inputs += [last_keys, edit.cast(sizes.vector([self.keys]), INT32), None, None, None, mask]
        if is_causal and self.caches and not (edit.holds(le(self.batch, 1)) or self.queries == 1):
            inputs += [*[None] * 5, for_each_row(self.queries)]
        attributes: dict[str, object] = {"num_heads": self.heads, "kv_num_heads": self.groups, "scale": self.scale}
        attributes |= {"softcap": self.softcap, "causal": None if is_causal else 0}
        node = self._kernel("com.microsoft.GroupQueryAttention", inputs, attributes, outputs=3)
        if is_causal and bias is not None and mask is not None:
            return self._replacing(self._with_masked_rows_filled(node, bias, mask), node)
        return self._replacing(self._merged(self._guarded(node.outputs[0])), node)

    def _with_masked_rows_filled(self, node: ir.Node, bias: Bias, mask: ir.Value) -> Laid:
        """A causal kernel never looks ahead. A Softmax does, where a row's past is masked as much as its future."""
        edit, roles, y = self.edit, self.roles, node.outputs[0]
        masked = max(bias.in_future or ())
        if bias.in_past is not None and min(bias.in_past) > ABSORBING:
            return self._merged(y)
        outer = [axis if size != 1 else () for axis, size in zip((roles.batch, roles.heads), edit.fact(mask).shape)]
        is_masked = edit.add("Equal", self._row_maxima(mask), scalar(edit, masked, self.dtype))
        rows = Laid(is_masked, (*outer, roles.queries, ()))
        layout = roles.batch, roles.queries, roles.groups, roles.repeats, roles.value_width
        if masked == -math.inf:
            fill = scalar(edit, 0 if self.block.is_guarded else math.nan, self.dtype)
        else:
            means = Laid(self._reduced("ReduceMean", node.outputs[2], 2), (roles.batch, roles.groups, (), layout[-1]))
            fill = self.arrange(means, roles.batch, (), roles.groups, (), roles.value_width)
        by_head = (roles.groups, roles.repeats) if outer[1] else ((), ())
        condition = self.arrange(rows, outer[0], roles.queries, *by_head, ())
        filled = edit.add("Where", condition, fill, self.arrange(self._merged(y), *layout))
        return self._merged(self.arrange(Laid(filled, layout), *self._merged(y).layout))

    def _multi_head(self) -> Replacements:
        edit, roles, bias = self.edit, self.roles, self.bias
        if roles.repeats or self.dtype != FLOAT or self.width != self.value_width:
            self.caches = None
        self.dtype = FLOAT  # the only type that its kernel has
        attributes: dict[str, object] = {"num_heads": self.heads, "scale": self.scale}
        is_by_head = not self.caches and is_in_cache_layout(self.block) and self.width == self.value_width
        has_many_keys = not edit.holds(le(self.keys, _FEWEST_KEYS_TO_FOLD))
        if bias is not None and bias.is_by_key and has_many_keys and not (self.caches or is_by_head):
            inputs, attributes["scale"] = self._with_bias_in_keys(bias), 1.0
        else:
            inputs = self._by_token(roles.heads, by_head=is_by_head)
            inputs += [None, None, self._for_each_score(edit.cast(bias.value, FLOAT)) if bias else None, *self._pasts()]
        node = self._kernel("com.microsoft.MultiHeadAttention", inputs, attributes)
        return self._replacing(self._merged(self._guarded(node.outputs[0])), node)

    def _with_bias_in_keys(self, bias: Bias) -> list[ir.Value | None]:
        """Each key gets its bias as one more element, and each query a 1 to meet it.

        Only without a bias does the kernel work in blocks, which is faster and makes no tensor of scores.
        """
        edit, roles, arrange = self.edit, self.roles, self.arrange
        row = edit.cast(bias.value, FLOAT)
        if edit.fact(row).shape[2] != 1:
            row = edit.add("Slice", row, edit.store([0]), edit.store([1]), edit.store([2]))
        axes = zip((roles.batch, roles.heads, (), roles.keys), edit.fact(row).shape)
        by_key = Laid(row, tuple(() if size == 1 else axis for axis, size in axes))
        q = Laid(edit.add("Mul", edit.cast(self.q.value, FLOAT), scalar(edit, self.scale, FLOAT)), self.q.layout)

        def widened(tensor: Laid, last: Laid, rows: Axis) -> ir.Value:
            parts = (
                self._typed(tensor, roles.batch, rows, roles.heads, roles.width),
                arrange(last, roles.batch, rows, roles.heads, ()),
            )
            return arrange.reshaped(
                edit.add("Concat", *parts, axis=3), [self.batch, size_of(rows), self.heads * (self.width + 1)]
            )

        queries = widened(q, Laid(scalar(edit, 1, FLOAT), ()), roles.queries)
        values = self._typed(self.block.v, roles.batch, roles.keys, roles.heads + roles.value_width)
        return [queries, widened(self.block.k, by_key, roles.keys), values]

    def _guarded(self, y: ir.Value) -> ir.Value:
        """With finite inputs, only a row that is all -inf gives NaNs, and then every element of its result is one."""
        if not self.block.is_guarded or self.bias is None or not self.bias.may_hold(-math.inf):
            return y
        return self.edit.add("Where", self.edit.add("IsNaN", y), scalar(self.edit, 0, self.dtype), y)

    # Inputs and outputs

    def _typed(self, tensor: Laid, *axes: Axis) -> ir.Value:
        return self.edit.cast(self.arrange(tensor, *axes), self.dtype)

    def _by_token(self, kv_heads: Axis, *, by_head: bool = False) -> list[ir.Value | None]:
        """Queries, keys and values, each as [batch, length, heads*width]. `by_head` leaves the last two in rank 4."""
        roles, block = self.roles, self.block
        q = self._typed(self.q, roles.batch, roles.queries, roles.heads + roles.width)
        if by_head:
            return [q, *self._keys_and_values_by_head(kv_heads)]
        new = [(each.new, each.rows) for each in self.caches or ()] or [(block.k, roles.keys), (block.v, roles.keys)]
        widths = roles.width, roles.value_width
        return [q, *(self._typed(x, roles.batch, rows, kv_heads + width) for (x, rows), width in zip(new, widths))]

    def _keys_and_values_by_head(self, heads: Axis) -> list[ir.Value]:
        roles, block = self.roles, self.block
        pairs = (block.k, roles.width), (block.v, roles.value_width)
        return [self._typed(tensor, roles.batch, heads, roles.keys, width) for tensor, width in pairs]

    def _pasts(self) -> list[ir.Value | None]:
        return [each.past for each in self.caches or ()]

    def _for_each_score(self, bias: ir.Value) -> ir.Value:
        """The kernels broadcast a bias only over the batch and the heads."""
        own = self.edit.fact(bias).shape[2:]
        missing = [size if has == 1 else 1 for has, size in zip(own, (self.queries, self.keys))]
        return bias if missing == [1, 1] else self.edit.add("Expand", bias, self.arrange.sizes.vector([1, 1, *missing]))

    def _row_maxima(self, bias: ir.Value) -> ir.Value:
        return self._reduced("ReduceMax", bias, 3)

    def _reduced(self, op_type: str, x: ir.Value, axis: int) -> ir.Value:
        edit = self.edit
        return edit.add(op_type, x, edit.store([axis])) if edit.opset >= 18 else edit.add(op_type, x, axes=[axis])

    def _kernel(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: dict[str, object], outputs: int = 1
    ) -> ir.Node:
        last = max(at for at, value in enumerate(inputs) if value is not None)
        return self.edit.add_node(op_type, inputs[: last + 1], attributes, 3 if self.caches else outputs)

    def _merged(self, y: ir.Value) -> Laid:
        return Laid(y, (self.roles.batch, self.roles.queries, self.roles.heads + self.roles.value_width))

    def _replacing(self, y: Laid, kernel: ir.Node | None = None) -> Replacements:
        old = self.block.result
        new = self.arrange(y._replace(value=self.edit.cast(y.value, self.edit.fact(old.value).dtype)), *old.layout)
        presents = zip((each.present for each in self.caches or ()), kernel.outputs[1:] if kernel else ())
        return {old.value: new, **dict(presents)}


def _is_causal_in_effect(bias: Bias) -> bool:
    """Whether a kernel that never looks ahead gives the same, once the rows that are masked whole are filled in."""
    if bias.is_only_causal:
        return True
    future, past = bias.in_future, bias.in_past
    if future is None or past is None or max(future) > ABSORBING:
        return False
    masked = {each for each in past if each <= ABSORBING}
    return not masked or (len(future) == 1 and masked == future)
