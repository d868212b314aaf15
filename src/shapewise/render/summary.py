"""The one screen that describes a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from operator import attrgetter

from shapewise.analysis import SizedModel
from shapewise.analysis.branches import Branch, branches_of
from shapewise.analysis.samples import SampleSizes
from shapewise.analysis.sizes import spelt
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, Substitution
from shapewise.errors import ShapeError
from shapewise.render.breakdown import draw_groups, ranking
from shapewise.render.checkpoint import stored_in_words
from shapewise.render.figures import FIGURES, PEAK
from shapewise.render.interface import tensor_groups
from shapewise.render.notation import Notation
from shapewise.render.page import UNLIMITED, Cell, Column, Page
from shapewise.render.ranges import draw_whether_all_run, draw_worst_cases, where_in_ranges
from shapewise.render.text import wrapped
from shapewise.render.wording import listed, region_of, tied_in_words, worded
from shapewise.results.breakdown import Breakdown
from shapewise.results.lint import Finding
from shapewise.results.tied import tied_copies
from shapewise.units import counted, in_bytes

_OPERATORS, _TENSORS = 5, 6
_FINDINGS, _LINES = 3, 3
_LONGEST = 110  # characters of a formula that is shown without being asked for
_LONGEST_PROSE = 500
_FORMULAS = ("Requirements", "Unknown sizes")


def draw_title(page: Page, analysis: SizedModel, *, with_region: bool = True) -> None:
    facts = [counted(len(analysis.trace.steps), "node")]
    if sizes := analysis.asked:
        facts.append(f"at {spelt(sizes)}")
    if analysis.symbols:
        facts.append("free: " + ", ".join(analysis.symbols))
    page.heading(analysis.source.name, "; ".join(facts))
    if analysis.source.step:
        from shapewise.render.training.settings import step_in_words

        page.paragraph(step_in_words(analysis), is_whole=True)
    if analysis.ranges:
        draw_whether_all_run(page, analysis)
    if with_region:
        _draw_region(page, analysis)


def _draw_region(page: Page, analysis: SizedModel) -> None:
    if analysis.region:
        page.paragraph(f"The formulas hold where {region_of(analysis)}. Other sizes are traced anew.", "yellow")


def draw_interface(page: Page, analysis: SizedModel, notation: Notation, *, in_full: bool = False) -> None:
    for title, names in (("Inputs", analysis.inputs), ("Outputs", analysis.outputs)):
        groups = [(name, [name]) for name in names] if in_full else tensor_groups(analysis, names)
        shown = groups if in_full or len(groups) <= _TENSORS else groups[: _TENSORS - 1]
        if shown:
            page.heading(title, "each axis at its longest" if analysis.ranges else "")
            rows = [(label, notation.shape_cell(analysis.fact(members[0]))) for label, members in shown]
            page.table([Column(path=True), Column(style="cyan")], rows)
        if hidden := sum(len(members) for _, members in groups[len(shown) :]):
            page.paragraph(f"and {hidden:,} more, which --all shows", "dim")


def draw_defects(page: Page, defects: Sequence[Finding]) -> None:
    first = {each.problem: each.node for each in reversed(defects)}
    items = [(problem, first[problem]) for problem in dict.fromkeys(each.problem for each in defects)]
    _draw_list(page, "Defects", items, "bold red", "shapewise lint has their causes and remedies")


def draw_summary(
    page: Page, analysis: SizedModel, general: SizedModel, defects: Sequence[Finding] = (), *, in_full: bool = False
) -> None:
    """`general` is the same model with every symbol free: its formulas stand beside the numbers.

    `in_full` gives exact formulas, and every finding.
    """
    general = analysis.general if analysis.traced_region else general
    draw_title(page, analysis, with_region=False)
    _draw_region(page, analysis if analysis.symbols else general)
    draw_defects(page, defects)
    notation = Notation(analysis if analysis.symbols else general, page.signs, in_full=in_full, near=analysis.sizes)
    sample = SampleSizes(analysis)
    draw_interface(page, analysis, notation, in_full=in_full)
    _draw_roles(page, analysis)
    _draw_totals(page, analysis, general, notation, sample)
    _draw_step(page, analysis, notation)
    for branch in branches_of(analysis):
        draw_branch_title(page, branch, analysis)
        _draw_branch(page, branch, sample)
    _draw_operators(page, analysis, notation)
    notation.draw_legend(page)
    _draw_findings(page, analysis, sample, None if in_full else _FINDINGS)


def _draw_step(page: Page, analysis: SizedModel, notation: Notation) -> None:
    if analysis.source.step is None:
        return
    from shapewise.render.training.memory import draw_step_memory
    from shapewise.results.training.memory import step_memory

    worst = analysis.at_worst(attrgetter("peak_memory"))
    if memory := step_memory(worst):
        page.heading("Memory", where_in_ranges(analysis, worst) or SampleSizes(worst).remark(memory.parts.values()))
        draw_step_memory(page, worst, memory, notation)


def _draw_roles(page: Page, analysis: SizedModel) -> None:
    if lines := analysis.roles.lines():
        page.heading("Roles", "--role corrects them")
        for line in lines:
            page.paragraph(line)


def _draw_totals(
    page: Page, analysis: SizedModel, general: SizedModel, notation: Notation, sample: SampleSizes
) -> None:
    figures = {**FIGURES, "peak_memory": PEAK}
    sizes = {key: getattr(analysis, key) for key in figures}
    rows: list[Sequence[Cell]] = []
    for key, size in sizes.items():
        figure, behind = figures[key], size if analysis.symbols else getattr(general, key)
        detail: Cell
        if isinstance(known_part(behind), int) or not (analysis.symbols or _explains(behind, size, analysis)):
            detail = f"{size:,}{' bytes' * (figure.unit is in_bytes)}" if isinstance(size, int) and size > 999 else ""
        else:
            detail = notation.cell(behind)
        rows.append((figure.title, figure.label(size, sample(size)), detail))
        at_load = getattr(analysis, figure.at_load) if figure.at_load else 0
        if 1000 * sample(at_load) > sample(size):  # a smaller share is not worth a line
            about = "more, made from them once" if key == "weight_bytes" else "of these, done once"
            rows.append(("  at load", figure.label(at_load, sample(at_load)), about))
    page.heading("Totals", sample.remark(sizes.values()))
    page.table([Column(), Column(style="bold", number=True), Column(style="cyan")], rows)
    draw_worst_cases(page, analysis, {figure.title: attrgetter(key) for key, figure in figures.items()})
    if analysis.source.step:
        page.paragraph(
            "The peak is all but the weights: gradients, optimiser state, activations and temporaries.", "dim"
        )
    elif checkpoint := analysis.source.checkpoint:
        page.paragraph(f"{checkpoint.architecture}. Its weights are {stored_in_words(analysis)}.", "dim")
    draw_made_up(page, sample, sizes.values())
    for copy in tied_copies(analysis):
        page.paragraph(tied_in_words(analysis, copy), "yellow" if copy.is_compared else "dim")


def draw_made_up(page: Page, sample: SampleSizes, figures: Iterable[Size]) -> None:
    if names := sample.made_up(figures):
        are, it = ("are", "them") if names[1:] else ("is", "it")
        page.paragraph(f"{listed(names)} {are} made up here: the data decides {it}. --at sets {it}.", "yellow")


def _draw_operators(page: Page, analysis: SizedModel, notation: Notation) -> None:
    operators = Breakdown(analysis, "op")
    costly = [row for row in operators.groups[:_OPERATORS] if operators.weight(row)]
    if costly:
        page.heading("Costliest operators", "by FLOPs at the same sizes" if analysis.free else ranking(operators))
        draw_groups(page, operators, costly, notation)


def draw_branch_title(page: Page, branch: Branch, whole: SizedModel) -> None:
    page.heading(f"The {branch.name} branch alone", f"--value {branch.option}")
    if branch.model is None:
        page.paragraph(f"It cannot run at {'some of ' if whole.ranges else ''}these sizes.", "yellow")


def _draw_branch(page: Page, branch: Branch, whole: SampleSizes) -> None:
    if (model := branch.model) is not None:
        sample, rows = _sample_like(whole, model), list[Sequence[Cell]]()
        for figure, size in ((FIGURES["flops"], model.flops), (PEAK, model.peak_memory)):
            remark = "" if whole.remark([size]) == sample.remark([size]) else sample.remark([size])
            rows.append((figure.title, partial(wrapped, f"{figure.label(size, sample(size))} {remark}".strip())))
        needs = (worded(model, each) for each in model.requirements[:_FINDINGS])
        rows += [("" if at else "Needs", partial(wrapped, text)) for at, text in enumerate(needs)]
        page.table([Column(), Column(style="cyan")], rows)


def _sample_like(whole: SampleSizes, branch: SizedModel) -> SampleSizes:
    """The whole model's sample sizes if the branch runs at them, and otherwise the branch's own."""
    given = {name: whole.sizes[name] for name in branch.symbols if name in whole.sizes}
    try:
        branch.at(given)
    except ShapeError:
        return SampleSizes(branch)
    return SampleSizes(branch, given)


def _explains(formula: Size, size: Size, analysis: SizedModel) -> bool:
    """Whether the general formula gives this size. A given value may have picked a branch or settled a rank."""
    try:
        return known_part(Substitution(analysis.sizes)(formula)) == known_part(size)
    except ZeroDivisionError:
        return False


def _draw_findings(page: Page, analysis: SizedModel, sample: SampleSizes, most: int | None) -> None:
    """Findings about unknowns that hardly move the totals go last."""
    weighty = sample.made_up([analysis.flops, analysis.peak_memory])
    minor = {each.name for each in analysis.unknowns}.difference(weighty)
    requirements = sorted(analysis.requirements, key=lambda x: not minor.isdisjoint(x.symbols))
    unknowns = [
        (str(x) if most is None or len(str(x)) <= _LONGEST else x.name, x.node)
        for x in sorted(analysis.unknowns, key=lambda x: x.name in minor)
    ]
    needs = [(str(x) if most is None else worded(analysis, x), x.node) for x in requirements]
    _draw_list(page, "Requirements", needs, most=most)
    _draw_list(page, "Unknown sizes", unknowns, most=most)
    draw_gaps(page, analysis, most)
    draw_assumptions(page, analysis, most)
    _draw_list(page, "Conflicts", [(str(each), "") for each in analysis.conflicts], "bold yellow", most=most)


def draw_assumptions(page: Page, analysis: SizedModel, most: int | None = _FINDINGS) -> None:
    _draw_list(page, "Assumptions", [(each, "") for each in analysis.assumptions], most=most)


def _text_cell(text: str, in_full: bool) -> Cell:
    return partial(wrapped, text, most=UNLIMITED if in_full or len(text) < _LONGEST_PROSE else _LINES)


def draw_gaps(page: Page, analysis: SizedModel, most: int | None = _FINDINGS) -> None:
    """One line for each operator and reason."""
    kinds = Counter((gap.op_type, gap.reason) for gap in analysis.gaps)
    first = {(gap.op_type, gap.reason): gap.node for gap in reversed(analysis.gaps)}
    items = [(": ".join(kind), first[kind] if n == 1 else counted(n, "node")) for kind, n in kinds.items()]
    _draw_list(page, "Gaps", items, "bold yellow", f"{counted(kinds.total(), 'node')} not understood", most)


def _draw_list(
    page: Page,
    title: str,
    items: Sequence[tuple[str, str]],
    style: str = "bold",
    remark: str = "",
    most: int | None = _FINDINGS,
) -> None:
    """The first few findings that are short enough to read, each beside the node that it comes from."""
    if not items:
        return
    shown = (
        items if most is None else [each for each in items if len(each[0]) <= _LONGEST or title not in _FORMULAS][:most]
    )
    hidden = len(items) - len(shown)
    page.heading(title, remark or (f"{len(items):,}" if hidden else ""), style)
    page.table(
        [Column(), Column(style="dim", path=True)], [(_text_cell(text, most is None), node) for text, node in shown]
    )
    if hidden:
        page.paragraph(
            f"{'and ' * bool(shown)}{hidden:,} {'more' if shown else 'that are long'}, which summary --all shows", "dim"
        )
