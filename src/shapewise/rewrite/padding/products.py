"""Products in which a tensor's element at a position is multiplied only by the other factor's at that position."""

from __future__ import annotations

from shapewise.analysis.flow import Flow
from shapewise.graph.dtypes import FLOATS
from shapewise.graph.records import Node
from shapewise.rewrite.padding.grid import Place
from shapewise.rewrite.padding.scores import is_readable


def place_in_other_factor(flow: Flow, node: Node, at: int, place: Place) -> tuple[Place, int] | None:
    """Where the other factor has an input's positions, once it is broadcast to a rank, and that rank."""
    op_type = node.signature.qualified_name
    if op_type not in ("Mul", "MatMul", "Einsum") or len(node.inputs) != 2 or not is_readable(place):
        return None
    own, other = (len(flow.dims(node.inputs[each])) for each in (at, 1 - at))
    if flow.shape(node.inputs[1 - at]) is None or flow.facts[node.inputs[at]].dtype not in FLOATS:
        return None
    if op_type == "Einsum":
        terms = node.attribute("equation").decode().replace(" ", "").partition("->")[0].split(",")
        if any("." in term or len(set(term)) < len(term) for term in terms):
            return None
        batch, token = (part._replace(axis=terms[1 - at].find(terms[at][part.axis])) for part in place.parts)
        return (Place(batch, token), other) if min(batch.axis, token.axis) >= 0 else None
    rank = max(own, other)
    batch, token = place.shifted(rank - own).parts
    if op_type == "Mul":
        return Place(batch, token), rank
    summed = rank - 1, rank - 2  # the axis in each input
    if min(own, other) < 3 or token.axis != summed[at] or batch.axis >= rank - 2:
        return None
    return Place(batch, token._replace(axis=summed[1 - at])), rank
