"""The answer of `shapewise fit`."""

from __future__ import annotations

from shapewise.analysis import SizedModel
from shapewise.analysis.samples import SampleSizes
from shapewise.analysis.sizes import spelt
from shapewise.memory.budget import ARENA, IN_WORDS, ONNXRUNTIME, TORCH
from shapewise.render.figures import PEAK
from shapewise.render.memory import draw_bytes, draw_footprint, draw_what_ifs
from shapewise.render.notation import Notation
from shapewise.render.page import Page
from shapewise.render.ranges import draw_worst_cases
from shapewise.render.summary import draw_assumptions, draw_gaps, draw_title
from shapewise.render.text import width_of
from shapewise.render.training.memory import draw_step_memory
from shapewise.render.training.remedies import draw_remedies
from shapewise.render.wording import worded
from shapewise.results.fit import Fit
from shapewise.results.lint import position_limits
from shapewise.results.needs import count_for, overhead_advice, uncounted_what_if
from shapewise.results.training.memory import StepMemory
from shapewise.units import counted, in_bytes


def draw_fit(page: Page, fit: Fit) -> None:
    sized = fit.at_largest
    draw_title(page, fit.inner, with_region=False)
    draw_what_ifs(page, sized)
    conditions = [worded(fit.inner, each) for each in fit.limits]
    reason = f"the model's own limit: {', and '.join(conditions)}" if conditions else ""
    if sized.is_past_stated_limit and sized.source.checkpoint:
        reason = f"the model's own limit is {sized.source.checkpoint.context_limit:,} tokens"
    verdict, throughout = _verdict(fit), ""
    if fit.inner.ranges:  # a heading that is too long loses its middle, so the ranges then go under it
        throughout = f"throughout {spelt(fit.inner.ranges)}"
        if width_of(whole := _verdict(fit, f" {throughout}")) <= page.width:
            verdict, throughout = whole, ""
    doubt = f"apart from {counted(len(fit.gaps), 'node')} not understood" if fit.fits and fit.gaps else ""
    style = "bold yellow" if doubt else "bold green" if fit.fits else "bold red"
    page.heading(verdict, "; ".join(filter(None, (throughout, reason, doubt))), style)
    page.paragraph(verdict_is_for(sized, fit.runtime_name))
    if smaller := fit.smaller_misfit():
        remedy = f"To cover every smaller size, give a range, as in --at {fit.solve}=1..{fit.largest}."
        page.paragraph(f"{fit.solve}={smaller} is smaller, and does not fit. {remedy}", "yellow")
    if runtime := fit.runtime:
        draw_footprint(page, sized, runtime)
        _draw_what_counts(page, fit)
    elif fit.step:
        _draw_step(page, fit, fit.step)
    else:
        _draw_figures(page, fit)
    draw_worst_cases(page, sized, {"The memory needed": count_for(fit.budget)})
    for name, rows in position_limits(sized):
        page.paragraph(f"Whatever fits, the values of {name} must be below {rows:,}.", "yellow")
    if fit.gaps:
        draw_gaps(page, sized)
        page.paragraph("What these nodes need while they run is not counted.", "yellow")
    if fit.step or fit.gaps:  # such as that no image is given, or that a declared shape is right
        draw_assumptions(page, sized)
    if not fit.fits and (advice := overhead_advice(sized, fit.budget)):
        page.heading("The runtime alone needs more")
        page.paragraph(f"{advice}.")
    elif fit.in_pieces is not None:
        page.heading(*_advice(fit, fit.in_pieces))
    elif fit.step:
        draw_remedies(page, fit)


def verdict_is_for(model: SizedModel, runtime: str) -> str:
    if runtime == ONNXRUNTIME:
        return "This is for onnxruntime's process, with default options, over repeated runs."
    if runtime == TORCH and model.source.step:
        return "This is for eager torch, with a margin for what it takes beside the tensors."
    if runtime == TORCH:
        return "This is for eager torch, without gradients. It counts tensors, and not what torch itself takes."
    own = ONNXRUNTIME if model.source.is_onnx else TORCH
    reason = f": {why}" if (why := uncounted_what_if(model, own)) else ""
    return f"This is for an arena with the live tensors alone, and not for {IN_WORDS[own]}{reason}."


def _draw_what_counts(page: Page, fit: Fit) -> None:
    sample = SampleSizes(fit.at_largest)
    about = "the upper end, " + ("or the load if that is more" if fit.budget.weights else "less the weights")
    page.paragraph(f"{PEAK.label(fit.needed, sample(fit.needed))} counts against the budget: {about}.")
    page.paragraph("--runtime arena counts the weights and the live tensors alone.", "dim")


def _draw_step(page: Page, fit: Fit, memory: StepMemory) -> None:
    sized, budget = fit.shown.at_worst(count_for(fit.budget)), fit.budget
    notation = Notation(sized, page.signs)
    if remark := notation.sample.remark(memory.parts.values()):
        page.paragraph(remark, "dim")
    elif fit.solve and not fit.fits:
        page.paragraph(f"At {fit.solve}={sized.sizes[fit.solve]}:")
    draw_step_memory(page, sized, memory, notation, has_margin=budget.runtime == TORCH, has_weights=budget.weights)
    notation.draw_legend(page)


def _draw_figures(page: Page, fit: Fit) -> None:
    sized, notation = fit.at_largest, Notation(fit.at_largest, page.signs)
    rows = [("Peak", fit.needed)]
    if fit.budget.weights:
        rows = [("Weights", sized.weight_bytes), ("Peak", fit.needed - sized.weight_bytes), ("Total", fit.needed)]
    if remark := notation.sample.remark(size for _, size in rows):
        page.paragraph(remark, "dim")
    draw_bytes(page, rows, notation, has_total=fit.budget.weights)
    notation.draw_legend(page)
    if fit.runtime_name == ARENA and isinstance(made := sized.load_bytes, int) and 1000 * made > fit.memory:
        page.paragraph(f"Not counted: {in_bytes(made)} that a runtime makes from the weights at load.", "dim")


def _advice(fit: Fit, reached: int) -> tuple[str, str]:
    if reached <= fit.budget.usable:
        return "Tiling would help", f"optimize --memory gets it to {in_bytes(reached)}"
    if fit.budget.weights and reached == fit.inner.weight_bytes:
        return "Tiling would not help", "the weights alone are too large"
    return "Tiling would not be enough", f"it would still need {in_bytes(reached)}"


def _verdict(fit: Fit, throughout: str = "") -> str:
    limit = in_bytes(fit.memory) + (f" less {float(fit.budget.headroom) * 100:g}%" if fit.budget.headroom else "")
    limit += throughout
    if fit.solve is None:
        return f"It fits in {limit}" if fit.fits else f"It does not fit in {limit}"
    if not fit.fits:
        return f"No {fit.solve} fits in {limit}"
    if fit.largest is None:
        return f"{fit.solve} has no limit in {limit}"
    return f"The largest {fit.solve} in {limit} is {fit.largest}"
