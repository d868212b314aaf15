"""The inputs that are a block's padding masks, by what they do to its bias."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.analysis.roles.masks import HIDING
from shapewise.graph.dtypes import FLOATS
from shapewise.rewrite.engine.edit import Edit
from shapewise.rewrite.engine.structure import walk_back
from shapewise.rewrite.rules.attention.contraction import CONTRACTIONS
from shapewise.rewrite.rules.attention.elements import Elements, Open, options_of


def padding_masks(edit: Edit, bias: ir.Value) -> list[ir.Value]:
    """The model's masks that are shown to hide every key where they are all zeros, and not where they are all ones."""
    sources = {value for value, _ in walk_back(edit, bias, _element_sources)}
    terms = [each for each in sources if edit.fact(each).dtype in FLOATS and each.producer()]

    def hiding(mask: ir.Value, amount: int) -> set[ir.Value]:
        elements, anywhere = Elements(edit, {mask: amount}), Open(frozenset())
        found = ((term, options_of(elements.at(term, (anywhere,) * len(edit.fact(term).dims or ())))) for term in terms)
        return {term for term, options in found if options and max(options) <= HIDING}

    inputs = (each for each in edit.main_graph.inputs if each in sources and each.name in edit.roles.masks)
    return [each for each in inputs if hiding(each, 0) - hiding(each, 1)]


def _element_sources(edit: Edit, value: ir.Value) -> list[ir.Value]:
    """The values from whose elements it is made. The walk stops at a product."""
    node = value.producer()
    if node is None or node.domain or node.op_type in ("Shape", "Size", *CONTRACTIONS):
        return []
    return list(filter(None, node.inputs))
