"""Numeric operands and attributes that may have been computed from an old size: `x / n`, `argmax % width`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, NodeProto, TensorProto, helper

from shapewise.analysis.flow import Flow
from shapewise.graph.dtypes import FLOATS
from shapewise.graph.records import Node, Signature
from shapewise.io.source import Source
from shapewise.opkit.registry import elementwise_operators
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.reshaping.constants import LITERALS
from shapewise.rewrite.reshaping.doubts import Doubts
from shapewise.rewrite.reshaping.grids.uses import are_anchors, counts_classes, is_a_stride, longer_side, normaliser
from shapewise.rewrite.reshaping.idioms import is_explained, scaled_scores
from shapewise.rewrite.reshaping.opaque import graphs_inside
from shapewise.rewrite.reshaping.readings import SMALL, Nearness, OldSizes, Reading
from shapewise.rewrite.reshaping.repairs import Change
from shapewise.rewrite.reshaping.stated import INDEXING, is_data
from shapewise.rewrite.reshaping.stored import MOVING, SMALL_TENSOR, Stored, is_weight, tolerance_of, values_and_steps
from shapewise.rewrite.reshaping.visit import Visit, is_known

# Attributes that name axes, types or the widths of weights, and those that `windows` looks at.
_SAFE_ATTRIBUTES = """
    axis axes perm to dtype stash_type output_dtype output_datatype precision softmax_precision qk_matmul_output_mode
    batch_dims batch_axis time_axis gather_axis quantize_axis start end seed p size epsilon momentum bias gamma
    group groups num_groups hidden_size num_heads kv_num_heads q_num_heads qkv_hidden_sizes rotary_embedding_dim
    blocksize block_size bits K N accuracy_level mask_filter_value cubic_coeff_a activation_alpha activation_beta
    kernel_shape strides dilations pads output_padding output_shape num_outputs
"""


class Numbers:
    def __init__(self, flow: Flow, source: Source, distrusted: Collection[Node]) -> None:
        """`distrusted` are products whose head size explains no scale: an earlier walk found that it varies."""
        self._flow, self._source, self._distrusted = flow, source, distrusted
        self.stored = Stored(flow, source)
        self.trusted: set[Node] = set()  # products whose head size has explained a scale

    def settle(self, visit: Visit) -> None:
        node = visit.node
        for at in self._operands(visit):
            self._settle_operand(visit, at)
        if node.signature.domain != "ai.onnx.ml" and node.op_type not in MOVING:
            for name, number in _attribute_numbers(visit):
                if visit.sizes.of_number(number):
                    visit.follows(f"has {number:g} as its {name}", f"it stays {number:g}")

    def settle_bodies(self, visit: Visit) -> None:
        """Raise doubts about the numbers in a node's bodies. We follow nothing there, so indices and dims count."""
        node, sizes, tensors = visit.node, visit.sizes, list[TensorProto]()
        arrays = [array for name in node.reads for array, _ in self.stored.behind(name)]
        for graph in graphs_inside(node):
            tensors += [*graph.initializer, *(a.t for x in graph.node for a in x.attribute if a.HasField("t"))]
            literals = (a for x in graph.node if x.op_type == "Constant" for a in x.attribute if a.name != "value")
            arrays += [np.array(helper.get_attribute_value(each), LITERALS.get(each.name)) for each in literals]
        small = (self._source.array(each) for each in tensors if np.prod(each.dims) <= SMALL_TENSOR)
        arrays += [each for each in small if each is not None]
        found = {length for each in tensors for length in each.dims if sizes.could_make(length, Nearness.NEAR)}
        for array in arrays:
            for number in chain(*values_and_steps(array, sizes)):
                is_place = isinstance(number, int) and SMALL < abs(number) < 2**31 - 1
                is_odd = array.ndim == 0 and not sizes.is_plain(number, tolerance_of(array))
                found.update([number] if is_place or is_odd or sizes.of_number(number, tolerance_of(array)) else [])
        for number in sorted(found):
            visit.follows(f"works with the number {number:g}", f"it stays {number:g}")

    def settle_output(self, name: str, sizes: OldSizes, doubts: Doubts) -> None:
        """Raise a doubt about a constant output that may hold an old size, such as a length or a grid."""
        flow, fact = self._flow, self._flow.facts[name]
        if name in flow.fixed or is_known(fact):
            lengths = [size for size in fact.dims or () if isinstance(size, int) and name in flow.fixed]
            values = [x for array, _ in self.stored.behind(name) for x in values_and_steps(array, sizes)[0]]
            node = flow.producer.get(name) or Node(Signature("initializer"), (), (name,), -1, NodeProto())
            if any(sizes.of_number(each) for each in (*lengths, *values)):
                doubts.follows(node, f"gives the output {name!r} a stored {fact!r}", "it stays so")

    def _operands(self, visit: Visit) -> list[int]:
        """The positions of the inputs whose numbers must be checked at this node."""
        flow, node = self._flow, visit.node
        is_fixed, made = flow.fixed.issuperset(node.outputs), flow.steps[node].outputs
        has_values = is_known(*made)
        if node.op_type == "Shape" or (node.op_type in MOVING and (is_fixed or has_values)):
            return []
        if is_fixed and has_values and all(len(each.values or ()) == 1 for each in made):
            return []  # one known number, which is checked where it is used
        if has_values and visit.facts[0].dtype not in FLOATS and not is_fixed and node.op_type != "Range":
            return []  # arithmetic on sizes, which `stated` handles
        if node.op_type == "Equal" and has_values and set(visit.values(1)) == {-1}:
            return []  # it looks for a -1 in a shape
        places = [at for at in visit.inputs if is_data(node.op_type, at) or node.op_type == "OneHot"]
        if node.op_type in INDEXING:
            places = [at for at in places if at != 1]
        if node.op_type == "Range" and is_fixed:
            places.remove(1)  # the limit is checked where the range meets the data
        if node.op_type == "OneHot" and visit.facts[1].dtype not in FLOATS:
            places.remove(1)
        return [at for at in places if not is_weight(flow, node, at) or _may_not_be_learnt(visit, at)]

    def _settle_operand(self, visit: Visit, at: int) -> None:
        node, seen = visit.node, set[float]()
        # A 1 has readings only as the divisor of a sum, where it must be a traced count.
        counts_one = (node.op_type, at) == ("Div", 1) and self._flow.made_by(node.inputs[0]) == "ReduceSum"
        for array, name in self.stored.behind(node.inputs[at], visit.checked):
            values, steps = values_and_steps(array, visit.sizes)
            if are_anchors(visit, at, array, values):
                continue
            for number in (each for each in (*values, *steps) if each not in seen):
                seen.add(number)
                if abs(number) in range(SMALL + 1) and is_weight(self._flow, node, at):
                    continue  # as in a matrix that picks or mixes channels
                readings = visit.sizes.of_number(number, tolerance_of(array), counts_one=counts_one)
                is_odd = number in values and self._is_computed(visit, at, number, array, name)
                if (not readings and not is_odd) or self._is_explained(node, at, number, tolerance_of(array), readings):
                    continue
                if number in values and self._settle_by_use(visit, at, number, tolerance_of(array), readings):
                    continue
                writable = [each for each in readings if each.is_whole or visit.facts[at].dtype in FLOATS]
                if number not in values:
                    visit.follows(f"has a stored tensor that counts by or to {number:g}", "it stays so")
                elif reading := visit.doubts.pick(node, f"has the number {number:g}", f"{number:g}", writable, (at, 0)):
                    self._follow(visit, at, number, reading)

    def _settle_by_use(self, visit: Visit, at: int, number: float, tolerance: float, readings: list[Reading]) -> bool:
        """Whether the way in which a detector or a warp uses the number shows what it is."""
        if is_a_stride(visit, at, number) or counts_classes(visit, at, number, tolerance):
            return True
        if reading := longer_side(visit, at, number) or normaliser(visit, readings):
            self._follow(visit, at, number, reading)
            visit.changes.append(Change(visit.node, f"{number:g} is now {reading}"))
        return reading is not None

    def _is_computed(self, visit: Visit, at: int, number: float, array: NDArray[Any], name: str) -> bool:
        """Whether the number looks computed, though no formula in the old sizes gives it."""
        flow, node = self._flow, visit.node
        if is_weight(flow, node, at):
            return False
        if isinstance(number, int) and abs(number) > SMALL and 0 in visit.inputs and visit.varying():
            is_data_only = node.op_type in (*elementwise_operators(), *MOVING, *INDEXING) or node.signature.domain
            if not is_data_only and array.ndim <= 1 and abs(number) < 2**31 - 1:
                return True  # it may be a count or a position
        is_a_label = node.op_type == "Equal" or any("quant" in flow.made_by(each).lower() for each in node.inputs)
        is_plain = visit.sizes.is_plain(number, tolerance_of(array))
        return self.stored.is_traced(number, array, name) and not is_a_label and not is_plain

    def _is_explained(self, node: Node, at: int, number: float, tolerance: float, readings: list[Reading]) -> bool:
        products = [each for each in scaled_scores(self._flow, node, number, tolerance) if each not in self._distrusted]
        self.trusted.update(products)
        is_far = not readings or readings[0].nearness >= Nearness.FAR
        return bool(products) or is_explained(self._flow, node, at, number, tolerance, is_far=is_far)

    def _follow(self, visit: Visit, at: int, number: float, reading: Reading) -> None:
        """Each element that holds the number takes the reading's value."""
        editor, name, fact = visit.editor, visit.inputs[at], visit.facts[at]
        value = reading.written(editor, visit.scalar, fact.dtype)
        if fact.dims != ():
            old = np.array(number, helper.tensor_dtype_to_np_dtype(fact.dtype))
            value = editor.add("Where", editor.add("Equal", name, old), value, name)
        is_known = fact.values is not None and fact.dtype not in FLOATS
        values = [reading.size if each == number else each for each in fact.values or ()] if is_known else None
        visit.inputs[at], visit.facts[at] = value, Tensor(fact.dtype, fact.dims, values)


def _may_not_be_learnt(visit: Visit, at: int) -> bool:
    """Whether it is a small matrix or norm scale that may not be learnt: a camera matrix, a folded factor."""
    fact, op_type = visit.facts[at], visit.node.op_type
    is_small = isinstance(fact, Tensor) and fact.is_small and fact.size <= SMALL_TENSOR and fact.dtype in FLOATS
    return is_small and (op_type in ("MatMul", "Gemm", "Einsum") or "Norm" in op_type)


def _attribute_numbers(visit: Visit) -> Iterator[tuple[str, float]]:
    node, is_product = visit.node, bool(visit.flow.steps[visit.node].contractions)
    for name, proto in node.signature.attributes.items():
        is_safe = name in _SAFE_ATTRIBUTES.split() or node.op_type in ("HardSigmoid", "Selu", "LRN")
        if is_safe or proto.type not in (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT):
            continue
        for number in np.ravel(helper.get_attribute_value(proto)).tolist():
            width = (visit.old_fact(0).dims or (None,))[-1] if 0 in visit.inputs else None
            head = round(number**-2) if isinstance(number, float) and 1e-3 < number < 1 else 0
            is_head_scale = head and np.isclose(head**-0.5, number) and isinstance(width, int) and width % head == 0
            is_a_slope = not is_product and 0 < number < 1 and number == np.float32(round(number, 2))
            if not (is_product and is_head_scale) and not is_a_slope:
                yield name, number
