"""Cheap nodes that make a run fail where a kernel would crash, or would give wrong values.

Each guard is a Gather whose index is out of range in the bad case. In the good case it gives a 0, which is added to the
queries, so no optimiser can take it for dead code. Its name is its message, since onnxruntime's error names the node.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from shapewise.dims import Size
from shapewise.graph.dtypes import FLOAT, INT32
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.engine.structure import walk_back


def all_ones_guards(edit: Edit, masks: Sequence[ir.Value]) -> list[ir.Value]:
    """One for each mask that this graph does not guard yet."""
    guards = []
    for mask in masks:
        key = "all ones", mask
        if not edit.is_live(edit.memory.get(key)):
            is_one = edit.add("Equal", edit.cast(mask, FLOAT), np.float32(1))
            others = edit.add("ReduceSum", edit.cast(edit.add("Not", is_one), INT32), keepdims=0)
            # With only one number in the table, the Gather would be folded away.
            table, index = edit.store([1, 0], np.float32), edit.add("Add", others, np.int32(1))
            guard = edit.memory[key] = edit.add_node("Gather", [table, index], {}, name=f"{mask.name} must be all ones")
            guards.append(guard.outputs[0])
    return guards


def nonempty_guards(edit: Edit, builder: SizeBuilder, sizes: Sequence[Size], queries: ir.Value) -> list[ir.Value]:
    """One for each size that is not fixed, unless the queries already depend on a guard of that size."""
    guards = []
    for size in dict.fromkeys(sizes):
        earlier: set[ir.Node] = edit.remembered(("nonempty", size), set())
        ancestors = (value.producer() for value, _ in walk_back(edit, queries, _element_sources))
        if isinstance(size, int):
            continue
        if earlier and not earlier.isdisjoint(ancestors):
            earlier.update(filter(None, [queries.producer()]))  # so that the next layer's search ends here
        else:
            zeros = edit.add("Expand", edit.store([0], np.float32), builder.vector([size]))
            guard = edit.add_node("Gather", [zeros, 0], {}, name=f"attention needs {size} to be at least 1")
            earlier.add(guard)
            guards.append(guard.outputs[0])
    return guards


def _element_sources(edit: Edit, value: ir.Value) -> list[ir.Value]:
    """A path through a Shape does not count, since a later rule may reroute it."""
    node = value.producer()
    return [] if node is None or node.op_type in ("Shape", "Size") else list(filter(None, node.inputs))
