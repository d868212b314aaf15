"""What `shapewise bench` measured."""

from __future__ import annotations

from collections.abc import Iterator

from shapewise.analysis.sizes import spelt
from shapewise.render.interface import tensor_groups
from shapewise.render.page import Column, Page
from shapewise.results.bench.noise import CONFIDENCE
from shapewise.results.bench.result import Bench, Measurement
from shapewise.results.bench.workload import LETTERS
from shapewise.units import amount, counted, duration, in_bytes

_INPUTS, _UNKNOWNS = 8, 3


def draw_bench(page: Page, bench: Bench) -> None:
    letters = LETTERS if len(bench.models) > 1 else ("",)
    models = dict(zip(letters, bench.models))
    page.heading(f"In onnxruntime {bench.onnxruntime}", f"on the CPU, with default options, at {spelt(bench.sizes)}")
    page.table([Column(style="bold"), Column(path=True)], [(letter, each.model) for letter, each in models.items()])
    for letter, each in models.items():
        for note in _notes(letter or "It", each):
            page.paragraph(note, "yellow")
    _draw_inputs(page, bench)
    _draw_times(page, bench, models)
    _draw_memory(page, models)
    _draw_verdict(page, bench)


def _notes(subject: str, measured: Measurement) -> Iterator[str]:
    if measured.missing_files:
        yield f"{subject} ran with made-up weights, since their file is missing ({', '.join(measured.missing_files)})."
    if measured.shared_cache:
        yield f"{subject} ran with each past of its KV cache and its present bound to one buffer."


def _draw_inputs(page: Page, bench: Bench) -> None:
    inputs, rows = {each.name: each for each in bench.inputs}, []
    for label, members in tensor_groups(bench.inner, tuple(inputs)):
        first, values = inputs[members[0]], dict.fromkeys(inputs[name].values for name in members)
        rows.append((label, f"{first.dtype}[{','.join(map(str, first.shape))}]", " or ".join(values)))
    if rows:
        page.heading("Inputs")
        page.table([Column(path=True), Column(style="cyan"), Column()], rows[:_INPUTS])
    if rows[_INPUTS:]:
        page.paragraph(f"and {len(rows) - _INPUTS:,} more, which --json shows", "dim")
    if guesses := [each.name for each in bench.inputs if each.is_guess]:
        advice = "If they bear on the work, as a length does, give them with --value or --inputs."
        page.paragraph(f"The values of {', '.join(guesses[:_INPUTS])} are a guess. {advice}", "yellow")


def _draw_times(page: Page, bench: Bench, models: dict[str, Measurement]) -> None:
    runs = f"{bench.models[0].time.runs:,} runs{' each, in turn,' if len(models) > 1 else ''}"
    page.heading("Time", f"{runs} over {bench.sessions} sessions")
    columns = [Column(style="bold"), Column("Median", "cyan", number=True), Column("Middle half", number=True)]
    columns += [Column(title, number=True) for title in ("Fastest", "Bound", "Median/bound")]
    rows = []
    for letter, each in models.items():
        time, spread = each.time, f"{duration(each.time.low)} to {duration(each.time.high)}"
        bound = "" if each.bound is None else "unknown" if each.left_out and not each.bound else duration(each.bound)
        above = f"{time.median / each.bound:,.1f}" if each.bound else ""
        rows.append((letter, duration(time.median), spread, duration(time.fastest), bound, above))
    page.table(columns, rows)
    if bench.device is None:
        return
    name, compute, bandwidth, *_ = bench.device
    rates = f"{amount(round(compute))}FLOP/s and {amount(round(bandwidth))}B/s"
    page.paragraph(f"The bound is for the graph as written, on {name}, at {rates}.", "dim")
    for letter, each in models.items():
        subject = f"{letter}'s bound" if letter else "It"
        seen = {name: size for name, size in each.unknowns.items() if size is not None}
        if seen:
            listed = spelt(dict(list(seen.items())[:_UNKNOWNS])) + (" and more" if len(seen) > _UNKNOWNS else "")
            page.paragraph(f"{subject} is at {listed}, as these inputs gave.", "dim")
        if each.left_out:
            page.paragraph(f"{subject} leaves out {counted(each.left_out, 'node')} whose cost is unknown.", "yellow")


def _draw_memory(page: Page, models: dict[str, Measurement]) -> None:
    memories = {letter: each.memory for letter, each in models.items() if each.memory}
    if not memories:
        page.heading("Memory", "cannot be measured on this platform")
        return
    page.heading("Memory", "of a fresh process, beyond Python and onnxruntime themselves")
    columns = [Column(style="bold"), Column("Peak", "cyan", number=True)]
    columns += [Column(title, number=True) for title in ("While loading", "Once loaded", "Rise in runs")]
    rows = [
        (letter, *("" if n is None else in_bytes(n) for n in (each.peak, each.loading, each.session, each.rise)))
        for letter, each in memories.items()
    ]
    page.table(columns, rows)


def _draw_verdict(page: Page, bench: Bench) -> None:
    if bench.speedup_interval is None:
        return
    (low, high), sure = bench.speedup_interval, f"with {CONFIDENCE:.1%} confidence"
    if bench.speedup is None:
        page.heading("No difference in time beyond the noise", style="bold yellow")
        page.paragraph(f"B's speed is between {low:.2f} and {high:.2f} of A's, {sure}.", "dim")
        page.paragraph("More --seconds, or a quieter machine, would narrow that.", "dim")
    elif bench.speedup > 1:
        page.heading(f"B is {bench.speedup:.2f} times as fast as A", f"{low:.2f} to {high:.2f}, {sure}", "bold green")
    else:
        interval = f"{1 / high:.2f} to {1 / low:.2f}, {sure}"
        page.heading(f"B takes {1 / bench.speedup:.2f} times as long as A", interval, "bold red")
