"""The pass behind `--last-token`: keep the last position's logits, and compute only what those need."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Flow
from shapewise.analysis.lazy import opset_of
from shapewise.infer.derive import certain_trace
from shapewise.opkit.indexing import Part
from shapewise.opkit.tensor import MAX_SIZE
from shapewise.results.pass_report import Report, Section
from shapewise.rewrite.engine.building import axis_size, extreme
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.model_checks import DroppedChecks
from shapewise.rewrite.engine.nonempty import emptying
from shapewise.rewrite.memory.regions import Region, upstream
from shapewise.rewrite.memory.tiles import Span, add_tile
from shapewise.rewrite.memory.token_axis import Logits
from shapewise.rewrite.options import FIRST_OPSET
from shapewise.rewrite.request import Done, Request

_LAST_TOKEN_KEY = "shapewise.last_token"  # in the model's metadata, as `output=axis`


def keep_last_token(model: SizedModel, request: Request) -> Done | None:
    if (logits := request.logits) is None:
        return None
    return Done(sliced_early(model, logits), LastToken(*logits), expected=partial(sliced_at_the_end, logits=logits))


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
    return _finished(editor, model, logits, _last(editor, logits.name, logits.axis))


def sliced_early(model: SizedModel, logits: Logits) -> SizedModel:
    """Move the Slice up through every node whose other positions nothing needs."""
    flow = Flow(certain_trace(model.program, set(emptying(model.shape(logits.name) or ()))))
    shape = flow.shape(logits.name) if opset_of(model) >= FIRST_OPSET else None
    flow.outputs.remove(logits.name)  # which no longer needs the whole tensor
    while shape:
        wanted = [(logits.name, Part(logits.axis, shape[logits.axis]))]
        members, inputs = upstream(flow, [], wanted, lambda _, only_tile: only_tile) or ([], [])
        if not members or not inputs:
            break
        editor, region = Editor(model, flow.trace), Region(members, inputs, wanted, [])
        editor.go_to(model.program.graph, f"{logits.name}/last")
        whole = extreme(editor, "Max", axis_size(editor, *region.axis), 1)
        span = Span(whole, editor.add("Sub", whole, 1), 1)
        (last,) = add_tile(editor, flow, region, span, partial(_last, editor))
        try:
            return _finished(editor, model, logits, last)
        except DroppedChecks as refusal:
            if flow.barred.issuperset(checking := [node.index for node in refusal.nodes]):
                break
            flow.barred.update(checking)
    return sliced_at_the_end(model, logits)


def _last(editor: Editor, x: str, axis: int) -> ir.Value:
    if editor.opset >= 10:
        return editor.add("Slice", x, [-1], [MAX_SIZE], [axis])
    return editor.add("Slice", x, starts=[-1], ends=[MAX_SIZE], axes=[axis])


def _finished(editor: Editor, model: SizedModel, logits: Logits, last: ir.Value) -> SizedModel:
    editor.replace_output(list(model.outputs).index(logits.name), last)
    editor.resize(logits.name, logits.axis, 1)
    editor.metadata[_LAST_TOKEN_KEY] = f"{logits.name}={logits.axis}"
    return editor.finish()
