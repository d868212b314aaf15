"""Whether the requirements are all that can make a size fail, for a model that `at` walks again at each size."""

from __future__ import annotations

from shapewise.analysis.model import SizedModel
from shapewise.analysis.requirements import clause_at
from shapewise.dims.solver.boxes import Box, holds_throughout
from shapewise.dims.solver.conditions import names_in


def settled_by_one_size(model: SizedModel, box: Box, at_one_size: SizedModel) -> set[str]:
    """The unknowns that are computed from sizes in a way that no formula follows."""
    return model.free.keys() - at_one_size.free.keys() - box.keys()


def formulas_show_every_fault(model: SizedModel, box: Box, at_one_size: SizedModel) -> bool:
    findings = model.trace.findings
    if findings.may_hide_faults or not all(_is_cut_from_valid_indices(model, x) for x in findings.open_indices):
        return False
    settled = settled_by_one_size(model, box, at_one_size)
    for constraint in findings.constraints:
        names = names_in(clause := clause_at(constraint.clause, model.pending))
        is_unchecked = not names.isdisjoint(settled) or (constraint.branch and not names.isdisjoint(box))
        if is_unchecked and not holds_throughout(clause, box):
            return False
    return True


def _is_cut_from_valid_indices(model: SizedModel, name: str) -> bool:
    """BERT's positions are a Slice of a stored range. Where all of that is in the table, so is any part."""
    nodes = model.trace.graph.nodes
    source = next((node.inputs[0] for node in nodes if name in node.outputs and node.op_type == "Slice"), None)
    whole = model.walked(source) if source else None
    elements = whole and (whole.values or getattr(whole, "span", None))
    if not elements or not all(isinstance(each, int) for each in elements):
        return False
    for node in (each for each in nodes if name in each.reads):
        dims = model.shape(node.inputs[0]) if node.op_type == "Gather" and node.inputs[0] != name else None
        rows = dims[node.attribute("axis", 0)] if dims else None
        if not isinstance(rows, int) or not all(-rows <= each < rows for each in elements):
            return False
    return True
