"""What a screen adds where sizes were given as ranges."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from shapewise.analysis import SizedModel
from shapewise.analysis.ranges.model import RangedModel
from shapewise.analysis.sizes import spelt
from shapewise.cost.placeholders import excess_in_range, known_part
from shapewise.dims import Size, symbols_of
from shapewise.render.page import Page


def draw_whether_all_run(page: Page, model: SizedModel) -> None:
    """A size that fails is an error, so this only says how sure the yes is."""
    ranges = "the ranges" if len(model.ranges) > 1 else "the range"
    left = [str(each) for each in model.requirements if not model.ranges.keys().isdisjoint(each.symbols)]
    provided = f", provided that {left[0]}{' and so on' * (len(left) > 1)}" if left else ""
    if model.is_proved:
        page.paragraph(f"Every size in {ranges} runs{provided}.", "green")
    elif isinstance(model, RangedModel) and (model.doubt_at_zero or model.doubtful_pool):
        page.paragraph(f"The shapes agree at every size in {ranges}{provided}.", "green")
        if model.doubt_at_zero:
            zeros, node = model.doubt_at_zero
            doubt = f"At {spelt(zeros)}, a runtime may still refuse the empty input of {node.name!r} ({node.op_type})."
            page.paragraph(doubt, "yellow")
        if pool := model.doubtful_pool:
            doubt = f"onnxruntime may still refuse sizes at which {pool.name!r} ({pool.op_type}) pads by less than 0."
            page.paragraph(doubt, "yellow")
    elif model.gaps:
        page.paragraph(
            f"Every size in {ranges} meets the known requirements{provided}. Some nodes are not understood.", "yellow"
        )
    else:
        page.paragraph(
            f"No size in {ranges} was found to fail{provided}. That is short of a proof: the formulas may miss a"
            " fault in this model's loops, branches and computed sizes.",
            "yellow",
        )


def where_in_ranges(asked: SizedModel, shown: SizedModel) -> str:
    """The sizes that a table is for."""
    return f"at {spelt({name: shown.sizes[name] for name in asked.ranges})}" if asked.ranges else ""


def draw_worst_cases(
    page: Page, model: SizedModel, figures: Mapping[str, Callable[[SizedModel], Size]], shown: SizedModel | None = None
) -> None:
    """Where each figure is greatest, by title, or that it has only an upper bound.

    Under a table that is for the one size `shown`, it names only the figures that are greater elsewhere.
    """
    if not model.ranges:
        return
    usual = {name: (shown or model).sizes[name] for name in model.ranges}
    at_usual = shown or model.at(usual)
    cases = {title: model.worst(figure) for title, figure in figures.items()}
    special = {title: x for title, x in cases.items() if not x.is_exact or x.value != figures[title](at_usual)}
    for title, case in special.items():
        value = f", {case.value:,}," if isinstance(case.value, int) else ""
        if case.is_exact:
            page.paragraph(f"{title}: the worst case{value} is at {spelt(case.sizes)}.")
        elif str(excess_in_range()) in symbols_of(case.value):
            found = f" It is at least {least:,}." if isinstance(least := known_part(case.value), int) else ""
            page.paragraph(f"{title}: the worst case is unknown, since no formula bounds it.{found}", "yellow")
        elif shown and not value:
            page.paragraph(f"{title}: the worst case may be at other sizes, and greater.", "yellow")
        else:
            page.paragraph(f"{title}: the worst case{value} is an upper bound, and may not be reached.", "yellow")
    if shown is None and len(special) < len(cases):
        which = "The other worst cases are" if special else "The worst case is"
        page.paragraph(f"{which} at {spelt(usual)}.", "dim")
