"""The one screen that sizes a language model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import groupby

from shapewise.render.checkpoint import stored_in_words
from shapewise.render.page import Column, Page
from shapewise.render.summary import draw_gaps
from shapewise.render.text import wrapped
from shapewise.results.llm.sizing import Cell, Llm, Phase
from shapewise.units import amount, counted, duration, in_bytes

Row = tuple[str, str, str]  # a title, a number and a remark


def draw_llm(page: Page, llm: Llm) -> None:
    serving, is_shared = llm.serving, llm.devices > 1
    sizes = f"batch {llm.batch:,}, context {llm.context:,}"
    page.heading(llm.inner.source.name, f"{sizes}, on {llm.devices:,} devices" if is_shared else sizes)
    _draw_figures(page, _figures(llm))
    for note in llm.notes:
        page.paragraph(note, "yellow")
    if is_shared:
        page.heading("On each device", "by tensor parallelism")
        _draw_figures(page, _per_device(llm))
    _draw_verdict(page, llm)
    remark = "" if llm.fits is None else "in brackets where it does not fit"
    page.heading(f"Memory{' on each device,' * is_shared} by batch and context", remark)
    rows = [(batch, list(cells)) for batch, cells in groupby(llm.table, lambda each: each.batch)]
    columns = [Column("Batch", number=True), *(Column(f"{each.context:,}", number=True) for each in rows[0][1])]
    page.table(columns, [(f"{batch:,}", *map(_cell, cells)) for batch, cells in rows])
    page.heading(
        f"Lower bounds on {f'{llm.devices:,} x ' * is_shared}{serving.device.name}" if serving.device else "Work",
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
    as_served = f"{as_served_in_words(llm)} --as-written counts the graph as it stands."
    page.paragraph(as_written_in_words(llm) if serving.as_written else as_served, "dim")


def as_served_in_words(llm: Llm) -> str:
    kept = "The KV cache is written in place, attention is fused"
    if llm.decoder.past is None:
        kept = "The state is updated in place"
    return f"{kept}, only the last token has logits, and prompts go in chunks of {llm.serving.chunk:,} tokens."


def as_written_in_words(llm: Llm) -> str:
    if llm.decoder.seq is None:
        return "The graph takes one token of each sequence, the last of its context."
    return "The whole prompt goes through the graph at once, with all its scores and logits."


def _draw_figures(page: Page, rows: Sequence[Row]) -> None:
    cells = [(title, number, partial(wrapped, remark)) for title, number, remark in rows]
    page.table([Column(), Column(style="bold", number=True), Column(style="dim")], cells)


def _figures(llm: Llm) -> list[Row]:
    active = f"{llm.active_parameters:,} active for a token" if llm.active_parameters < llm.parameters else "all active"
    rows = [
        ("Parameters", amount(llm.parameters), f"{llm.parameters:,}, {active}"),
        ("Weights", in_bytes(llm.weight_bytes), weights_remark(llm)),
    ]
    is_windowed = llm.cache_bytes < llm.batch * (llm.state_bytes + llm.context * llm.cache_bytes_per_token)
    remark = cache_remark(llm) + (", less past a window" if is_windowed else "")
    rows.append((_cache_title(llm), in_bytes(llm.cache_bytes), remark))
    if (activations := llm.activation_bytes) is not None:
        rows.append(("Activations", in_bytes(activations), f"in {llm.types['activations']}"))
        rows.append(("Total", in_bytes(llm.weight_bytes + llm.cache_bytes + activations), ""))
    return rows


def _cache_title(llm: Llm) -> str:
    return "State" if llm.decoder.past is None else "KV cache"


def weights_remark(llm: Llm) -> str:
    if (wanted := llm.serving.weights) is None:
        return stored_in_words(llm.inner)
    scales = f", with {in_bytes(llm.scale_bytes)} of scales" if llm.scale_bytes else ""
    return f"{wanted.name} in the layers{scales}" if wanted.is_narrow else wanted.name


def cache_remark(llm: Llm) -> str:
    parts = []
    if llm.cache_bytes_per_token:
        parts.append(f"{llm.cache_bytes_per_token:,} bytes a token in {llm.types['cache']}")
        if llm.cache_format and llm.cache_format.has_scales:
            parts.append("with a scale for each head")
        if llm.cache_format and not llm.serving.cache:
            parts.append("as the configuration says")
    if llm.state_bytes:
        parts.append(f"{in_bytes(llm.state_bytes)} of state for a sequence")
    return ", ".join(parts)


def _per_device(llm: Llm) -> list[Row]:
    each, activations = llm.per_device, llm.activation_bytes or 0
    is_copied = each.cache_bytes * llm.devices > llm.cache_bytes
    remark = "a key-value head is not divided, so several hold each" if is_copied else ""
    return [
        ("Weights", in_bytes(each.weight_bytes), ""),
        (_cache_title(llm), in_bytes(each.cache_bytes), remark),
        ("Activations", in_bytes(activations), "at most"),
        ("Total", in_bytes(each.weight_bytes + each.cache_bytes + activations), ""),
    ]


def _draw_verdict(page: Page, llm: Llm) -> None:
    limit, memory = llm.context_limit, llm.memory
    is_too_long = limit is not None and llm.context > limit
    if is_too_long:
        page.heading(f"It does not fit: the model's own limit is {limit:,} tokens", "", "bold red")
    elif memory is not None:
        verdict = f"It {'fits' if llm.fits else 'does not fit'} in {in_bytes(memory)}{' a device' * (llm.devices > 1)}"
        kept = f"less {in_bytes(llm.engine_bytes)} for the engine" if llm.engine_bytes else "none kept for the engine"
        page.heading(verdict, kept, "bold green" if llm.fits else "bold red")
    is_at_limit = limit is not None and llm.largest_context == limit
    if memory is not None:
        _draw_figures(page, _largest_sizes(llm, is_at_limit=is_at_limit, is_too_long=is_too_long))
    if limit and not (is_too_long or is_at_limit):
        page.paragraph(f"The model's own limit is {limit:,} tokens.")


def _largest_sizes(llm: Llm, *, is_at_limit: bool, is_too_long: bool) -> list[Row]:
    def size(number: int | None) -> str:
        return "no limit" if number is None else f"{number:,}" if number else "none"

    remark = f"for {counted(llm.batch, 'sequence')}"
    if is_at_limit:
        held = "any" if llm.context_by_memory is None else f"{llm.context_by_memory:,}"
        remark += f": the model's own limit, and memory would hold {held}"
    rows = [("Largest context", size(llm.largest_context), remark)]
    if not is_too_long:
        rows.append(("Largest batch", size(llm.largest_batch), f"at {counted(llm.context, 'token')}"))
        if not llm.fits and not llm.serving.as_written:
            needed = llm.devices_needed
            remark = f"with --devices {needed}" if needed else "no number that the heads allow is enough"
            rows.append(("Devices needed", str(needed or "-"), remark))
    return rows


def _cell(cell: Cell) -> str:
    text = "-" if cell.device_bytes is None else in_bytes(cell.device_bytes)
    return f"({text})" if cell.fits is False and cell.device_bytes is not None else text


def _phase(title: str, phase: Phase) -> tuple[str, ...]:
    return title, amount(phase.flops), in_bytes(phase.traffic), duration(phase.seconds or 0), phase.bound_by or ""
