"""What the Attention rule does once all rules have run, and what it reports."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from shapewise.results.pass_report import Section, grouped, nonempty_notes
from shapewise.rewrite.engine.attempts import Conclusion, RuleRun
from shapewise.rewrite.engine.nonempty import emptying
from shapewise.rewrite.options import has_attention_kernel
from shapewise.rewrite.rules.attention.block import rows_of
from shapewise.rewrite.rules.attention.by_row import drop_query_lengths
from shapewise.rewrite.rules.attention.steps import add_step_kernels
from shapewise.units import counted


@dataclass(frozen=True)
class Unfused:
    node: str  # the block's Softmax
    reason: str


@dataclass(frozen=True)
class AttentionReport:
    fused: int = 0  # blocks
    left: tuple[Unfused, ...] = ()
    nonempty: tuple[str, ...] = ()  # symbols that must be at least 1
    all_ones: tuple[str, ...] = ()  # the masks to which `no_padding` applies


def conclude(run: RuleRun) -> Conclusion:
    add_step_kernels(run.workspace)
    drop_query_lengths(run.workspace)
    left = tuple(Unfused(node.name or node.outputs[0].name or "", why) for node, why in run.refused.items())
    report = AttentionReport(run.applied, left, run.nonempty, run.all_ones)
    sections = [_section(report, no_padding=run.workspace.options.no_padding)] if report.fused or left else []
    return Conclusion({"attention": report}, sections, frozenset(_symbols_of_rows_left(run)))


def _symbols_of_rows_left(run: RuleRun) -> Iterator[str]:
    """To take as at least 1 in a retry: a formula's cases for 0 can hide a block, and no kernel takes empty rows."""
    opset = run.workspace.program.opsets.get("", 1)
    if has_attention_kernel(run.workspace.options, opset):
        for softmax in run.refused:
            fact = run.before.trace.facts.get(softmax.outputs[0].name or "")
            yield from emptying(rows_of(softmax, (fact and fact.dims) or (), opset))


def _section(report: AttentionReport, *, no_padding: bool) -> Section:
    remark = f"{report.fused:,} of {counted(report.fused + len(report.left), 'block')} fused"
    rows, notes, warnings = list(grouped((x.node, x.reason) for x in report.left)), nonempty_notes(report.nonempty), []
    if masks := report.all_ones:
        warnings.append(f"It fails unless {' and '.join(masks)} {'are' if masks[1:] else 'is'} all ones.")
    elif no_padding:
        notes.append("No input is a padding mask of a fused block, so --no-padding changed nothing.")
    return Section("Attention", remark, [("", "name"), ("", "aside"), ("", "prose")], rows, notes, warnings)
