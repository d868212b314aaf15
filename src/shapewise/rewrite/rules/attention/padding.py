"""The inputs that are a block's padding masks, by what they do to its bias."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.analysis.roles.masks import HIDING
from shapewise.graph.dtypes import FLOATS
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.rules.attention.contraction import CONTRACTIONS
from shapewise.rewrite.rules.attention.elements import Elements, Open, options_of


def padding_masks(edit: Edit, bias: ir.Value) -> list[ir.Value]:
    """The model's masks that are shown to hide every key where they are all zeros, and not where they are all ones."""
    sources = _sources(bias)
    terms = [each for each in sources if edit.fact(each).dtype in FLOATS and each.producer()]

    def hiding(mask: ir.Value, amount: int) -> set[ir.Value]:
        elements, anywhere = Elements(edit, {mask: amount}), Open(frozenset())
        found = ((term, options_of(elements.at(term, (anywhere,) * len(edit.fact(term).dims or ())))) for term in terms)
        return {term for term, options in found if options and max(options) <= HIDING}

    inputs = (each for each in edit.main_graph.inputs if each in sources and each.name in edit.roles.masks)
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
