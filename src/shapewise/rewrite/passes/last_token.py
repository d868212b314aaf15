"""The pass behind `--last-token`: keep the last position's logits. `cut_unread` then drops the other positions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from shapewise.analysis import SizedModel
from shapewise.results.pass_report import Report, Section
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.memory.token_axis import Logits
from shapewise.rewrite.request import Done, Request
from shapewise.rewrite.rules.layout.slices import END, Cut, sliced

_LAST_TOKEN_KEY = "shapewise.last_token"  # in the model's metadata, as `output=axis`


def keep_last_token(model: SizedModel, request: Request) -> Done | None:
    if (logits := request.logits) is None:
        return None
    return Done(
        sliced_at_the_end(model, logits), LastToken(*logits), expected=partial(sliced_at_the_end, logits=logits)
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


def sliced_at_the_end(model: SizedModel, logits: Logits) -> SizedModel:
    editor = Editor(model, model.trace)
    editor.go_to(model.program.graph, f"{logits.name}/last")
    last = sliced(editor, editor.value(logits.name), {logits.axis: Cut(-1, END)})
    editor.replace_output(list(model.outputs).index(logits.name), last)
    editor.resize(logits.name, logits.axis, 1)
    editor.metadata[_LAST_TOKEN_KEY] = f"{logits.name}={logits.axis}"
    return editor.finish()
