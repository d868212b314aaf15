"""Putting Scans over strips in the place of a plan's segments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from shapewise.dims import Size, symbols_of
from shapewise.graph.dtypes import INT64
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.building import converted, with_element
from shapewise.rewrite.engine.edit import Operand
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.memory.editing import kept_in_its_type
from shapewise.rewrite.memory.strips.choice import Plan
from shapewise.rewrite.memory.strips.halos import Spoilage
from shapewise.rewrite.memory.strips.resampling import Resampler
from shapewise.rewrite.memory.strips.schedule import Key, Step, only_measures
from shapewise.rewrite.memory.strips.segments import Strips
from shapewise.rewrite.memory.strips.stacks import Stack, rows_first, stacked_type
from shapewise.rewrite.memory.strips.statistics import MOMENTS, Affine, combined, strip_moments, without_copies
from shapewise.rewrite.memory.strips.stencils import Kind
from shapewise.rewrite.memory.strips.windows import Layout, Strip

_TO_THE_END = 2**31 - 1


class Writer:
    def __init__(self, editor: Editor, plan: Plan) -> None:
        self._editor, self._plan, self._schedule = editor, plan, plan.schedule
        self._frames, self._flow = plan.schedule.frames, plan.schedule.flow
        self._stacks: dict[str, Stack] = {}
        self._affines: dict[Node, Affine] = {}
        steps = plan.schedule.steps
        tiled = {at for each in plan.strips for at in range(each.segment.start, each.segment.stop) if steps[at].stencil}
        self._in_strips = {key.name for at in tiled for key in steps[at].makes.values() if not key.reader}
        self._read_whole = set(self._flow.outputs)
        for at, step in enumerate(steps):
            if at not in tiled:
                self._read_whole.update(step.node.reads)
            elif step.stencil and step.stencil.kind is not Kind.RESAMPLED:
                self._read_whole.update(key.name for key in step.wholes)

    def write(self) -> None:
        for node in self._flow.nodes:
            if only_measures(self._flow, node) and node.inputs[0] in self._in_strips:
                self._editor.go_to(node)
                self._editor.replace(node.outputs[0], self._sizes(node).tensor(self._flow.tensor(node.outputs[0])))
        for strips in self._plan.strips:
            self._segment(strips)

    def _sizes(self, place: Node) -> SizeBuilder:
        """A size that no input of the model gives is read from the first whole tensor that has it."""
        editor, flow, graph = self._editor, self._flow, self._flow.trace.graph
        sizes = SizeBuilder(editor)
        known: set[Size] = {size for each in editor.main_graph.inputs for size in editor.fact(each).dims or ()}
        symbols = {name for size in known for name in symbols_of(size)}
        made = (name for node in flow.nodes[: flow.position[place]] for name in node.outputs if name)
        for name in (*graph.captures, *graph.inputs, *made):
            dims = flow.shape(name) or ()
            if name not in self._in_strips and any(x not in known and not symbols_of(x) <= symbols for x in dims):
                sizes.learn(editor.value(name), dims)
                known.update(dims)
        return sizes

    # A segment takes a pass for each statistic, and one for its outputs.

    def _segment(self, strips: Strips) -> None:
        schedule, stop = self._schedule, strips.segment.stop
        steps = [step for step in schedule.steps[strips.segment.start : stop] if step.stencil]
        for step in steps:
            is_norm = step.stencil and step.stencil.kind is Kind.NORMALIZED
            if step.takes_a_pass or (is_norm and step.node not in self._affines):
                self._statistic(strips, steps, step)
        made = (step.makes[at] for step in steps if step.stencil for at in step.stencil.outputs)
        if outputs := [key for key in made if schedule.last[key] >= stop]:
            self._outputs(strips, steps, outputs, schedule.steps[stop - 1].node)

    def _statistic(self, strips: Strips, steps: Sequence[Step], step: Step) -> None:
        editor, node, is_norm = self._editor, step.node, bool(step.stencil and step.stencil.outputs)

        def partial(strip: Strip, windows: Sequence[ir.Value]) -> Sequence[ir.Value]:
            if is_norm:
                return strip_moments(strip, node, windows[0])
            return editor.copy(node, {0: without_copies(strip, node, windows[0])})

        like = MOMENTS if is_norm else [self._flow.tensor(node.outputs[0])]
        layout, stacks = self._pass(strips, steps, [step.takes[0]], node, partial, like)
        if is_norm:
            self._affines[node] = Affine.of(editor, self._flow, node, stacks)
        else:
            editor.replace(node.outputs[0], combined(editor, self._sizes(node), layout, node, stacks[0]))

    def _outputs(self, strips: Strips, steps: Sequence[Step], keys: Sequence[Key], place: Node) -> None:
        editor, flow = self._editor, self._flow
        outputs = [(key.name, self._frames.parts[key.name].axis, flow.tensor(key.name)) for key in keys]
        like = [Tensor(stacked_type(flow, name), fact.shape) for name, _, fact in outputs]

        def cropped(strip: Strip, windows: Sequence[ir.Value]) -> Sequence[ir.Value]:
            return [self._for_stack(strip, key.name, window) for key, window in zip(keys, windows)]

        layout, stacks = self._pass(strips, steps, keys, place, cropped, like)
        sizes = self._sizes(place)
        for (name, axis, fact), value in zip(outputs, stacks):
            stack = Stack(value, fact.shape, axis, layout.step(name))
            if name not in self._read_whole:
                self._stacks[name] = stack  # the joined tensor then has no reader, and goes
            may_be_empty = layout.given(name) != stack.step
            if may_be_empty or self._schedule.has_long_rows(name):
                joined = stack.joined_by_rows(editor, sizes)
            else:
                joined = stack.joined_in_bulk(editor, sizes, layout.count)
            editor.replace(name, self._widened(name, joined))

    def _for_stack(self, strip: Strip, name: str, window: ir.Value) -> ir.Value:
        """A Gather of short rows is slow, so those are cropped once they are the first axis."""
        editor, axis, fact = self._editor, self._frames.parts[name].axis, self._flow.tensor(name)
        window = converted(editor, window, fact.dtype, stacked_type(self._flow, name))
        if self._schedule.has_long_rows(name):
            return rows_first(editor, strip.cropped(name, window, axis), axis, fact.rank)
        return strip.cropped(name, rows_first(editor, window, axis, fact.rank), 0)

    def _widened(self, name: str, stacked: ir.Value) -> ir.Value:
        return converted(self._editor, stacked, stacked_type(self._flow, name), self._flow.tensor(name).dtype)

    def _pass(
        self,
        strips: Strips,
        steps: Sequence[Step],
        results: Sequence[Key],
        place: Node,
        finish: Callable[[Strip, Sequence[ir.Value]], Sequence[ir.Value]],
        like: Sequence[Tensor],
    ) -> tuple[Layout, Sequence[ir.Value]]:
        """A Scan that computes the windows of these results, and stacks what `finish` makes of them."""
        editor, steps = self._editor, _needed_for(results, steps)
        halo = Spoilage(self._frames.pitch, steps, strips.segment.halo.unit).halo
        layout = Layout(self._frames, [key.name for key in results], halo, strips.length)
        editor.go_to(place, f"{results[0].name}/strips")
        sizes = self._sizes(place)
        resamplers = {
            step.node: Resampler(editor, sizes, self._flow, step.node, step.stencil.outputs[0].axis)
            for step in steps
            if step.stencil and step.stencil.kind is Kind.RESAMPLED
        }

        def body(number: ir.Value) -> Sequence[ir.Value]:
            strip, windows = Strip(editor, self._sizes(place), layout, number), dict[Key, ir.Value]()

            def window(key: Key) -> ir.Value:
                if key not in windows:
                    windows[key] = self._read(key.name, self._frames.parts[key.name].axis, strip.window_rows(key.name))
                return windows[key]

            for step in steps:
                made = self._step(strip, step, {at: window(key) for at, key in step.takes.items()}, resamplers)
                windows.update((key, made[at]) for at, key in step.makes.items())
            return finish(strip, list(map(window, results)))

        return layout, editor.scan(sizes.scalar(layout.count), body, like).outputs

    # One strip

    def _read(self, name: str, axis: int, rows: ir.Value) -> ir.Value:
        stack = self._stacks.get(name)
        if stack and stack.axis == axis:
            return self._widened(name, stack.rows(self._editor, rows))
        return kept_in_its_type(
            self._editor, self._editor.add("Gather", name, rows, axis=axis), self._flow.tensor(name)
        )

    def _step(
        self, strip: Strip, step: Step, windows: Mapping[int, ir.Value], resamplers: Mapping[Node, Resampler]
    ) -> Sequence[ir.Value]:
        editor, node, stencil = self._editor, step.node, step.stencil
        assert stencil is not None
        if stencil.kind is Kind.RESAMPLED:
            axis = stencil.outputs[0].axis
            return [resamplers[node].window(strip, lambda rows: self._read(node.inputs[0], axis, rows))]
        if stencil.kind is Kind.NORMALIZED:
            return [self._affines[node].applied(editor, windows[0], self._flow.tensor(node.inputs[0]).dtype)]
        given = {**windows, **self._lengths(strip, step)}
        weights = {
            at: editor.own_copy(name)
            for at, name in enumerate(node.inputs)
            if name and at not in given and name in self._flow.fixed
        }
        return editor.copy(node, weights | given)

    def _lengths(self, strip: Strip, step: Step) -> dict[int, Operand]:
        """The inputs that state a length or an end on the axis, as they must be for a window."""
        editor, node, stencil = self._editor, step.node, step.stencil
        assert stencil is not None
        place, part = min(stencil.outputs.items())
        length = strip.layout.window(node.outputs[place])

        def changed(at: int, element: int, size: Size) -> ir.Value:
            old = self._flow.tensor(node.inputs[at])
            new = converted(editor, strip.sizes.scalar(size), INT64, old.dtype)
            return with_element(editor, node.inputs[at], int(old.size), element, new)

        if stencil.stated:
            return {stencil.stated[0]: changed(*stencil.stated, part.outer * length * part.inner)}
        slides = [each for each in self._flow.node_map(node).slides if each.axis == part.axis]
        if node.op_type != "Slice" or not slides:
            return {}
        starts, ends = (self._flow.tensor(name).elements for name in node.inputs[1:3])
        axes = self._flow.tensor(node.inputs[3]).elements if any(node.inputs[3:4]) else range(len(starts))
        element = [axis % self._flow.tensor(node.inputs[0]).rank for axis in axes].index(part.axis)
        start, end, window = starts[element], ends[element], slides[0].window
        if isinstance(start, int) and isinstance(end, int) and start >= 0 and not 0 <= end < _TO_THE_END:
            return {}  # it crops as much of any length
        return {1: changed(1, element, -window.before), 2: changed(2, element, length * window.stride - window.before)}


def _needed_for(results: Sequence[Key], steps: Sequence[Step]) -> list[Step]:
    needed, found = set(results), []
    for step in reversed(steps):
        if step.stencil and step.stencil.outputs and not needed.isdisjoint(step.makes.values()):
            found.append(step)
            needed.update(step.takes.values())
    return found[::-1]
