"""The pass behind `--last-token`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from shapewise.analysis import SizedModel
from shapewise.results.pass_report import Report, Section
from shapewise.rewrite.memory.last_token import sliced_at_the_end, sliced_early
from shapewise.rewrite.request import Done, Request


def keep_last_token(model: SizedModel, request: Request) -> Done | None:
    if (logits := request.logits) is None:
        return None
    return Done(
        sliced_early(model, logits), LastToken(*logits), expected=lambda other: sliced_at_the_end(other, logits)
    )


@dataclass(frozen=True)
class LastToken(Report):
    output: str
    axis: int

    def entries(self, after: SizedModel) -> dict[str, object]:
        return {"last_token": self.output, "token_axis": self.axis}

    def sections(self, after: SizedModel) -> Iterator[Section]:
        remark = f"{self.output} is now {after.fact(self.output)!r}, with the last position alone"
        note = f"Axis {self.axis} was cut. The batch and the sequence must not be empty."
        yield Section("Last token", remark, notes=[note], is_warning=True)
