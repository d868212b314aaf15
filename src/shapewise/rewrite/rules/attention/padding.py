"""The inputs that are a block's padding masks, by what they do to its bias."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from shapewise.graph.dtypes import BOOL, FLOATS
from shapewise.rewrite.engine.edit import Edit, qualified_name
from shapewise.rewrite.rules.attention.contraction import CONTRACTIONS
from shapewise.rewrite.rules.attention.elements import Elements, Open, options_of
from shapewise.rewrite.rules.layout.views import VIEWS

_HIDING = -1e4  # the mildest number that exporters add to the score of a padded key
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_COUNTING = (
    "Shape",
    "Size",
    "CumSum",
    "ReduceSum",
    "ReduceMean",
    "ReduceMax",
    "ReduceMin",
    "ArgMax",
    "ArgMin",
    "NonZero",
)
# Nodes whose results hold the numbers of their first input, and those that make theirs from any input's.
_CARRYING = (*VIEWS, "Cast", "Identity", "Expand", "Tile", "Slice", "Split", "Pad", "Trilu", "Gather", "GatherND")
_ARITHMETIC = ("Add", "Sub", "Sum", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Clip", "Where", "Concat")


def padding_masks(edit: Edit, bias: ir.Value) -> list[ir.Value]:
    """The model's inputs that hide every key where they are all zeros, and not where they are all ones."""
    sources = _sources(bias)
    terms = [each for each in sources if edit.fact(each).dtype in FLOATS and each.producer()]

    def hiding(mask: ir.Value, amount: int) -> set[ir.Value]:
        elements, anywhere = Elements(edit, {mask: amount}), Open(frozenset())
        found = ((term, options_of(elements.at(term, (anywhere,) * len(edit.fact(term).dims or ())))) for term in terms)
        return {term for term, options in found if options and max(options) <= _HIDING}

    inputs = (each for each in edit.main_graph.inputs if each in sources and _holds_flags(edit, each))
    return [each for each in inputs if hiding(each, 0) - hiding(each, 1)]


def _sources(bias: ir.Value) -> set[ir.Value]:
    """The bias, and the values from whose elements it is made, back to any product."""
    found, pending = {bias}, [bias]
    while pending:
        node = pending.pop().producer()
        if node is not None and not node.domain and node.op_type not in ("Shape", "Size", *CONTRACTIONS):
            new = {each for each in node.inputs if each is not None} - found
            found |= new
            pending += new
    return found


def _holds_flags(edit: Edit, value: ir.Value) -> bool:
    """Whether each node that its numbers reach uses them as flags.

    Token ids, lengths, segment numbers and samples can hide keys where they are 0, but nobody promises that they are
    ones. They show by another use: as an index, in a comparison with another tensor, or in a product with weights.
    """
    if edit.is_all_ones(value):  # an earlier block's kernel may read it by now
        return True
    found, pending = {value}, [value]
    while pending:
        numbers = pending.pop()
        if edit.fact(numbers).dtype == BOOL:
            continue
        for node, at in numbers.uses():
            if _takes_as_flags(edit, node, at):
                continue
            name = qualified_name(node)
            if not (name in _ARITHMETIC or (name in _CARRYING and at == 0)):
                return False
            if name == "Mul" and _is_weight(edit, node.inputs[1 - at]):
                return False
            pending += set(node.outputs) - found
            found.update(node.outputs)
    return True


def _takes_as_flags(edit: Edit, node: ir.Node, at: int) -> bool:
    """Whether it counts them, tests them against one number, or weights or biases a computed tensor by them."""
    name, others = qualified_name(node), [each for place, each in enumerate(node.inputs) if place != at]
    if name in _COMPARISONS:
        return edit.fact(others[0]).dims is not None and edit.fact(others[0]).size == 1
    if name == "Mul" or (name in ("Add", "Sub", "Sum") and edit.fact(node.outputs[0]).dtype in FLOATS):
        return not all(map(edit.is_constant, others))
    if name == "MatMul":  # as in pooling
        return not edit.is_constant(others[0])
    return name in _COUNTING or node.op_type.endswith("Attention")


def _is_weight(edit: Edit, constant: ir.Value | None) -> bool:
    """Not so one number, nor a stored mask, which holds two."""
    return len(np.unique(np.asarray(edit.constant(constant)))) > 2
