"""What `shapewise compare` found."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shapewise.analysis.sizes import spelt
from shapewise.render.page import Column, Page
from shapewise.render.text import wrapped
from shapewise.render.wording import listed
from shapewise.results.compare.difference import FirstDifference, Growth, Place, telling_steps
from shapewise.results.compare.result import Compare
from shapewise.results.compare.search import ALL, PART
from shapewise.units import counted

_OUTPUTS, _STEPS, _JUMPS = 6, 6, 3
_EXPLAINS = {
    ALL: "With the other model's value in its place, the outputs agree.",
    PART: "With the other model's value in its place, the outputs change but still differ.",
}


def draw_compare(page: Page, result: Compare) -> None:
    inputs = "made-up inputs" if result.made_up else "the given inputs"
    sizes = spelt(result.runs[-1])
    runs = f"in {counted(len(result.runs), 'run')}" if result.passed else f"at {sizes}" if result.runs[-1] else ""
    page.heading("Compared", f"on {inputs} {runs}".rstrip())
    page.table([Column(style="bold"), Column(path=True)], [("A", result.a), ("B", result.b)])
    for note in result.notes:
        page.paragraph(note, "yellow")
    if result.refusal:
        page.heading(f"{result.refusal.model} does not run on them", style="bold red")
        page.paragraph(result.refusal.reason)
    else:
        _draw_outputs(page, result)
    if first := result.first_difference:
        _draw_first(page, first)
        _draw_growth(page, first.growth)
    if result.passed:
        page.heading("Passed", "the outputs agree", "bold green")
    else:
        page.heading("Failed", f"the models part at {first.tensor}" if first else "only one model runs", "bold red")


def _error(error: float | None) -> str:
    return "" if error is None else f"{error:.2g}"


def _draw_outputs(page: Page, result: Compare) -> None:
    page.heading("Outputs", f"the tolerance is {result.tolerance:g}")
    outputs = result.outputs
    if outputs[_OUTPUTS:]:
        outputs = sorted(outputs, key=lambda each: (each.passed, -(each.error or 0)))
    rows = []
    for each in outputs[:_OUTPUTS]:
        names = " = ".join(dict.fromkeys(filter(None, (each.a, each.b))))
        outcome = each.difference or ("agrees, within A's noise" if each.noise else "agrees")
        rows.append((names, _error(each.error), _error(each.noise), partial(wrapped, outcome)))
    numbers = [Column("Error", "cyan", number=True), Column("A's noise", number=True)]
    page.table([Column(path=True), *numbers, Column()], rows)
    if rest := outputs[_OUTPUTS:]:
        page.paragraph(f"and {len(rest):,} more, of which {sum(not each.passed for each in rest):,} differ", "dim")


def _made_by(place: Place) -> str:
    """A node's name is left out where the tensor's says it too."""
    if place.node and not place.tensor.startswith(place.node):
        return f"{place.op_type} {place.node}"
    return f"{place.op_type} in {place.module}" if place.module else place.op_type or ""


def _draw_first(page: Page, first: FirstDifference) -> None:
    page.heading("First difference", f"paired by {first.paired_by}" if first.paired_by else "", "bold red")
    places = {letter: place for letter, place in (("A", first.a), ("B", first.b)) if place}
    columns = [Column(style="bold"), Column("Tensor", path=True), Column("Node")]
    page.table(columns, [(letter, x.tensor, partial(wrapped, _made_by(x))) for letter, x in places.items()])
    for line in (place.line for place in places.values() if place.line):
        page.paragraph(f"The call is at {line}", "cyan")
    page.paragraph(f"It {first.difference}.")
    for cause in first.causes:
        page.paragraph(cause)
    if first.unpaired_before:
        operators = listed(list(dict.fromkeys(str(each.op_type) for each in first.unpaired_before)), _OUTPUTS)
        count = counted(len(first.unpaired_before), "tensor")
        page.paragraph(f"The cause may also be just before it, in {count} that only one model has: {operators}.")
    if first.explains:
        page.paragraph(_EXPLAINS[first.explains])


def _draw_growth(page: Page, growth: Sequence[Growth]) -> None:
    if len(growth) < 2:
        return
    shown = telling_steps([each.error or 0 for each in growth], _STEPS, _JUMPS)
    page.heading("How the error grows", "--json shows more" if growth[len(shown) :] else "")
    rows = [
        (x.tensor, x.op_type, _error(x.error), "" if x.error else x.difference) for x in map(growth.__getitem__, shown)
    ]
    page.table([Column("Tensor", path=True), Column("Node"), Column("Error", "cyan", number=True), Column()], rows)
