"""The one screen that sizes a language model."""

from __future__ import annotations

from functools import partial
from itertools import groupby

from shapewise.render.page import Column, Page
from shapewise.render.summary import draw_gaps
from shapewise.render.text import wrapped
from shapewise.results.llm.formats import GROUP
from shapewise.results.llm.sizing import Cell, Llm, Phase
from shapewise.units import amount, counted, duration, in_bytes

_AS_WRITTEN = "The whole prompt goes through the graph at once, with all its scores and logits."
_AS_SERVED = (
    "The cache is written in place, attention is fused, only the last token has logits, and prompts go in chunks of"
    " {:,} tokens. The engine's own memory is not counted. --as-written counts the graph as it stands."
)


def draw_llm(page: Page, llm: Llm) -> None:
    serving = llm.serving
    page.heading(llm.inner.source.name, f"batch {llm.batch:,}, context {llm.context:,}")
    figures = [(title, number, partial(wrapped, remark)) for title, number, remark in _figures(llm)]
    page.table([Column(), Column(style="bold", number=True), Column(style="dim")], figures)
    if llm.memory is not None:
        _draw_fit(page, llm, llm.memory)
    if llm.context_limit:
        page.paragraph(
            f"The model's own limit is {llm.context_limit:,} tokens.",
            "yellow" if llm.context > llm.context_limit else "",
        )
    page.heading("Memory by batch and context", "" if llm.memory is None else "in brackets where it does not fit")
    rows = [(batch, list(cells)) for batch, cells in groupby(llm.table, lambda each: each.batch)]
    columns = [Column("Batch", number=True), *(Column(f"{each.context:,}", number=True) for each in rows[0][1])]
    page.table(columns, [(f"{batch:,}", *map(_cell, cells)) for batch, cells in rows])
    page.heading(
        f"Lower bounds on {serving.device.name}" if serving.device else "Work",
        "" if serving.device else "--device adds times",
    )
    phases = (("First token", llm.prefill), ("Between tokens", llm.decode))
    titles = [
        Column("FLOPs", number=True),
        Column("Traffic", number=True),
        Column("At least", "bold", number=True),
        Column("Bound by"),
    ]
    page.table(
        [Column(), *titles[: 4 if serving.device else 2]],
        [_phase(*each)[: 5 if serving.device else 3] for each in phases],
    )
    draw_gaps(page, llm.inner)
    page.heading("Counted as written" if serving.as_written else "Counted as a serving engine works")
    page.paragraph(_AS_WRITTEN if serving.as_written else _AS_SERVED.format(serving.chunk), "dim")


def _figures(llm: Llm) -> list[tuple[str, str, str]]:
    types, serving = llm.types, llm.serving
    active = f"{llm.active_parameters:,} active for a token" if llm.active_parameters < llm.parameters else "all active"
    scales = f", with {in_bytes(llm.scale_bytes)} of scales, one for {GROUP} weights" if llm.scale_bytes else ""
    rows = [("Parameters", amount(llm.parameters), f"{llm.parameters:,}, {active}")]
    rows.append(("Weights", in_bytes(llm.weight_bytes), f"{types['weights'] or 'as stored'}{scales}"))
    parts = [f"{llm.cache_bytes_per_token:,} bytes a token in {types['cache']}"] * bool(llm.cache_bytes_per_token)
    parts += ["with a scale for each head"] * bool(serving.cache and serving.cache.has_scales)
    parts += [f"{in_bytes(llm.state_bytes)} of state for a sequence"] * bool(llm.state_bytes)
    is_windowed = llm.cache_bytes < llm.batch * (llm.state_bytes + llm.context * llm.cache_bytes_per_token)
    rows.append(("Cache", in_bytes(llm.cache_bytes), ", ".join(parts + ["less past a window"] * is_windowed)))
    if (activations := llm.activation_bytes) is not None:
        rows.append(("Activations", in_bytes(activations), f"in {types['activations']}"))
        rows.append(("Total", in_bytes(llm.weight_bytes + llm.cache_bytes + activations), ""))
    return rows


def _draw_fit(page: Page, llm: Llm, memory: int) -> None:
    page.heading(
        f"It {'fits' if llm.fits else 'does not fit'} in {in_bytes(memory)}",
        "",
        "bold green" if llm.fits else "bold red",
    )
    rows = [
        ("Largest context", llm.largest_context, f"for {counted(llm.batch, 'sequence')}"),
        ("Largest batch", llm.largest_batch, f"at {counted(llm.context, 'token')}"),
    ]
    cells = [(title, "no limit" if size is None else f"{size:,}" if size else "none", at) for title, size, at in rows]
    page.table([Column(), Column(style="bold", number=True), Column(style="dim")], cells)


def _cell(cell: Cell) -> str:
    text = "-" if cell.nbytes is None else in_bytes(cell.nbytes)
    return f"({text})" if cell.fits is False and cell.nbytes is not None else text


def _phase(title: str, phase: Phase) -> tuple[str, ...]:
    return title, amount(phase.flops), in_bytes(phase.traffic), duration(phase.seconds or 0), phase.bound_by or ""
