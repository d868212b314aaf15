"""A block's queries, keys, values, bias and KV cache, in the layouts and the type that a kernel takes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

import onnx_ir as ir

from shapewise.graph.dtypes import DOUBLE, FLOAT, FLOAT16, INT64
from shapewise.rewrite.engine.building import with_element
from shapewise.rewrite.engine.edit import Edit, Refusal
from shapewise.rewrite.rules.attention.bias import scoring_of
from shapewise.rewrite.rules.attention.block import Block
from shapewise.rewrite.rules.attention.cache import caches_of, is_in_cache_layout
from shapewise.rewrite.rules.attention.guards import all_ones_guards, nonempty_guards
from shapewise.rewrite.rules.layout.factors import Arranger, Axis, Factor, ValueWithLayout, leaves, size_of


class Feeds:
    def __init__(self, edit: Edit, block: Block) -> None:
        self._edit, self._block, self.roles, self.k, self.v = edit, block, block.roles, block.k, block.v
        types = {edit.fact(node.outputs[0]).dtype for node in block.products}
        if not types <= {FLOAT, FLOAT16}:
            raise Refusal(f"onnxruntime has no attention in {'double' if DOUBLE in types else 'its type'}")
        # The fused model may fail on an empty input, but not where the data or a short input makes a size 0.
        for size in size_of(block.roles.batch), size_of(block.roles.queries):
            if not edit.is_nonempty(size):
                raise Refusal(f"kernels take no empty batch or queries, and {size} may be 0 where no input is empty")
        self.dtype = FLOAT
        self.caches = caches_of(edit, block) if len(types) == 1 else None
        self.cache_type = types.pop() if self.caches else None
        sources = [block.q.value, block.k.value, block.v.value]
        if self.caches:  # the joined tensors will exist only after the kernel
            sources[1:] = (value for each in self.caches for value in (each.new.value, each.past))
        sources += (step.operand for step in block.steps if step.operand)
        self.arrange = Arranger(edit, sources)
        self.q, self.scale, self.softcap, self.bias, all_ones = scoring_of(self.arrange, block)
        edit.take_as_all_ones(all_ones)
        self._add_to_queries(all_ones_guards(edit, all_ones))
        self._keys_to_add: ir.Value | None = None
        if not edit.at_least_one(size_of(block.roles.keys)):
            self._pad_keys()
            self.arrange = Arranger(edit, [*sources, self.k.value])

    # Choices

    def use_type(self, dtype: int) -> None:
        """A KV cache of another type stays with its Concat."""
        self.dtype = dtype
        if dtype != self.cache_type:
            self.caches = None

    def widen_to_float(self) -> None:
        """A float16 KV cache that is to be shared stays with the kernel, between Casts, where that pass finds it."""
        if self._edit.options.shared_cache:
            self.dtype = FLOAT
        else:
            self.use_type(FLOAT)

    def unshare_heads(self) -> bool:
        """For a kernel that needs a head of keys for each head of queries. Says whether the queries were folded.

        So that it can still take over a KV cache, the heads that share a key become more queries. Kernels give each
        head a thread, so where that would leave one head, the cache stays with its Concat and the keys are repeated.
        That does not go for a cache that is to be shared, whose steps get another kernel.
        """
        roles = self.roles
        if self.caches and roles.repeats and (roles.groups or self._edit.options.shared_cache):
            self.roles = roles._replace(queries=roles.queries + roles.repeats, repeats=())
            return True
        if roles.repeats:
            self.caches = None
        return False

    def guard_against_empty_inputs(self) -> None:
        roles = self._block.roles
        axes = [roles.batch, roles.queries]
        if not self.caches and self._keys_to_add is None:
            axes.append(roles.keys)
        self._add_to_queries(nonempty_guards(self._edit, self.arrange.sizes, list(map(size_of, axes)), self.q.value))

    def _add_to_queries(self, zeros: Sequence[ir.Value]) -> None:
        if zeros:
            edit, (q, layout) = self._edit, self.q
            total = reduce(partial(edit.add, "Add"), zeros)
            self.q = ValueWithLayout(edit.add("Add", q, edit.cast(total, edit.fact(q).dtype)), layout)

    # Attention over no keys

    def _pad_keys(self) -> None:
        """Attention over no keys gives zeros, and kernels fail there. One key whose value is 0 gives the same."""
        edit, keys = self._edit, self._block.roles.keys
        is_empty = edit.add("Equal", self.arrange.sizes.vector([size_of(keys)]), [0])
        self._keys_to_add = edit.cast(is_empty, INT64)
        self.k, self.v = self._padded(self.k), self._padded(self.v)

    def _padded(self, tensor: ValueWithLayout) -> ValueWithLayout:
        """With the extra key, where one is added. The first call also updates the keys' size in `roles`."""
        edit, keys, rank = self._edit, leaves(self._block.roles.keys), len(tensor.layout)
        if self._keys_to_add is None:
            return tensor
        if keys not in (axes := list(map(leaves, tensor.layout))):
            raise Refusal("it may have no keys, and they have no axis of their own")
        axis = axes.index(keys)
        # After a Pad by a computed amount, onnx's shape inference would know none of the other sizes.
        x = edit.cast(tensor.value, FLOAT)
        zeros = edit.add("ConstantOfShape", with_element(edit, edit.add("Shape", x), rank, axis, self._keys_to_add))
        value = edit.add("Concat", x, zeros, axis=axis)
        if self.roles.keys is self._block.roles.keys:
            self.roles = self.roles._replace(keys=(Factor(edit.fact(value).shape[axis]),))
        return ValueWithLayout(value, (*tensor.layout[:axis], self.roles.keys, *tensor.layout[axis + 1 :]))

    # Inputs

    @property
    def has_a_key_for_each_query(self) -> bool:
        new_keys = self.caches[0].rows if self.caches else self.roles.keys
        return self._edit.same([size_of(new_keys)], [size_of(self._block.roles.queries)])

    @property
    def is_by_head(self) -> bool:
        """Whether keys and values come whole, as [batch, heads, length, width]."""
        return not self.caches and is_in_cache_layout(self._block)

    @property
    def pasts(self) -> list[ir.Value | None]:
        return [self._edit.cast(each.past, self.dtype) for each in self.caches or ()]

    def typed(self, tensor: ValueWithLayout, *axes: Axis) -> ir.Value:
        return self._edit.cast(self.arrange(tensor, *axes), self.dtype)

    def by_token(self, kv_heads: Axis, *, by_head: bool = False) -> list[ir.Value | None]:
        """Queries, keys and values, each as [batch, length, heads*width]. `by_head` leaves the last two in rank 4."""
        roles = self.roles
        q = self.typed(self.q, roles.batch, roles.queries, roles.heads + roles.width)
        if by_head:
            return [q, *self.keys_and_values_by_head(kv_heads)]
        new = [(each.new, each.rows) for each in self.caches or ()] or [(self.k, roles.keys), (self.v, roles.keys)]
        widths = roles.width, roles.value_width
        return [q, *(self.typed(x, roles.batch, rows, kv_heads + width) for (x, rows), width in zip(new, widths))]

    def keys_and_values_by_head(self, heads: Axis) -> list[ir.Value]:
        roles = self.roles
        pairs = (self.k, roles.width), (self.v, roles.value_width)
        return [self.typed(tensor, roles.batch, heads, roles.keys, width) for tensor, width in pairs]

    def arranged_bias(self) -> ValueWithLayout:
        """In float, and of rank 4."""
        assert self.bias is not None
        roles, value = self._block.roles, self.bias.value
        # The added key must not be masked.
        if self._keys_to_add is not None and self._edit.simplest_shape(value)[3] == 1:
            value = self._edit.add("Expand", value, self.arrange.sizes.vector([size_of(roles.keys)]))
        axes = zip((roles.batch, roles.heads, roles.queries, roles.keys), self._edit.simplest_shape(value))
        return self._padded(ValueWithLayout(value, tuple(() if size == 1 else axis for axis, size in axes)))

    def for_each_score(self, bias: ValueWithLayout) -> ir.Value:
        """The kernels broadcast a bias only over the batch and the heads."""
        roles = self.roles
        return self.typed(bias, bias.layout[0], roles.heads if bias.layout[1] else (), roles.queries, roles.keys)
