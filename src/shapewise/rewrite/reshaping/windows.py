"""Pools and convolutions whose windows an exporter may have fitted to the old size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from shapewise.dims import Size
from shapewise.graph.records import Node
from shapewise.opkit.axes import NodeAxes
from shapewise.rewrite.engine.flow import Flow
from shapewise.rewrite.engine.writer import Writer
from shapewise.rewrite.reshaping.doubts import Doubts
from shapewise.rewrite.reshaping.readings import SMALL, Nearness
from shapewise.rewrite.reshaping.visit import Visit

_USUAL_KERNEL = 5  # up to this, a padded window is no sign of the image's size


class Window(NamedTuple):
    """Along one axis."""

    extent: int
    stride: int
    before: int
    after: int


def windows_of(flow: Flow, node: Node) -> dict[int, Window]:
    """By axis. None for a node that slides no window."""
    known, name = NodeAxes(node, flow.steps[node], flow.opset), node.op_type
    kernel = known.attribute("kernel_shape") if name.endswith("Pool") or "Conv" in name else ()
    if kernel is None and "Conv" in name:
        kernel = (flow.trace.facts[node.inputs[3 if name == "QLinearConv" else 1]].dims or ())[2:]
    if not kernel or not all(isinstance(size, int) for size in kernel):
        return {}
    count = len(kernel)
    strides, dilations = (known.attribute(each) or [1] * count for each in ("strides", "dilations"))
    pads = known.attribute("pads") or [0] * 2 * count
    return {
        at + 2: Window((size - 1) * dilations[at] + 1, strides[at], pads[at], pads[at + count])
        for at, size in enumerate(kernel)
    }


def _is_plain_padding(window: Window) -> bool:
    """Even on both sides, or causal. With a stride, more at the end is how "same" pads one size and not the next."""
    keeps_length = window.before + window.after == window.extent - 1
    is_even = window.before == window.after < window.extent
    return is_even or (keeps_length and (window.stride == 1 or window.after == 0))


def is_padding_of_windows(visit: Visit, axis: int, before: int, after: int) -> bool:
    """Whether a Pad only does for the windows after it what their own padding would."""
    readers = visit.flow.consumers[visit.node.outputs[0]]
    windows = [windows_of(visit.flow, each).get(axis) for each in readers if each.op_type != "Shape"]
    return bool(windows) and all(x and _is_plain_padding(x._replace(before=before, after=after)) for x in windows)


def settle_windows(visit: Visit, doubts: Doubts, writer: Writer, size: Callable[[Size], str]) -> dict[int, int]:
    """Where it writes nodes in this one's place, it returns the axes of their output that keep their old sizes."""
    node, varying = visit.node, visit.varying() if visit.names else {}
    windows = {axis: each for axis, each in windows_of(visit.flow, node).items() if axis in varying} if varying else {}
    if not windows:
        return {}
    if "output_shape" in node.signature.attributes:
        doubts.follows(node, f"states the size {visit.old.attribute('output_shape')}", "it stays so")
    if node.op_type.endswith("Pool") and any(_is_fitted_pool(visit, *each) for each in windows.items()):
        olds = {axis: int(visit.old.output()[axis]) for axis in windows}
        extents, cells = ("x".join(map(str, each)) for each in ([x.extent for x in windows.values()], olds.values()))
        is_whole = set(olds.values()) == {1} and node.op_type == "MaxPool"
        is_tiled = all(x.before == x.after == 0 and x.extent * olds[a] == varying[a].old for a, x in windows.items())
        is_alone = visit.old.made == [0] and windows.keys() == _pooled_axes(visit)
        can_follow = is_tiled and is_alone and (is_whole or node.op_type == "AveragePool")
        follow = f"it is an adaptive pool to {cells}" if can_follow else None
        if doubts.follows(node, f"pools windows of {extents}", f"the windows stay {extents}", follow):
            _write_adaptive_pool(visit, olds, writer, size)
            return olds
    elif "Transpose" not in node.op_type:
        for problem in dict.fromkeys(_fitted_steps(visit, windows)):
            doubts.follows(node, problem, "it stays so at every size")
    return {}


def _pooled_axes(visit: Visit) -> set[int]:
    return {axis for axis, each in windows_of(visit.flow, visit.node).items() if each != Window(1, 1, 0, 0)}


def _fitted_steps(visit: Visit, windows: Mapping[int, Window]) -> Iterator[str]:
    for window in windows.values():
        if (window.before or window.after) and not _is_plain_padding(window):
            yield f"pads by {window.before} and {window.after}, which may suit only the old size"
        if window.stride > max(window.extent, 2) and visit.sizes.of_count(window.stride):
            yield f"has the stride {window.stride}"


def _is_fitted_pool(visit: Visit, axis: int, window: Window) -> bool:
    """An adaptive pool is exported as an ordinary one, whose windows cover the old size without padding."""
    flow, node, old = visit.flow, visit.node, visit.varying()[axis].old
    if window.before or window.after or visit.old.attribute("auto_pad", b"").startswith(b"SAME"):
        is_near = any(each.nearness <= Nearness.NEAR for each in visit.sizes.of_count(window.extent))
        return window.extent > _USUAL_KERNEL and is_near
    if window.extent == window.stride == 1:
        return False
    alike = (each for each in flow.nodes if each.op_type == node.op_type and windows_of(flow, each).get(axis) == window)
    if len({(flow.shape(each.inputs[0]) or (None,) * (axis + 1))[axis] for each in alike}) > 1:
        return False  # the same window serves two sizes
    if window.extent > SMALL or old in (window.extent, 2 * window.extent):
        return True
    is_between_convolutions = all("Conv" in each.op_type for each in flow.consumers[node.outputs[0]] or [node]) and any(
        "Conv" in each.op_type for each in flow.nodes[: flow.position[node]]
    )
    return node.op_type != "MaxPool" and window.extent == window.stride and not is_between_convolutions


def _write_adaptive_pool(visit: Visit, cells: Mapping[int, int], writer: Writer, size: Callable[[Size], str]) -> None:
    """Cell i of m averages the places from floor(i*n/m) up to ceil((i+1)*n/m), as torch's does."""
    x, output, rank = visit.names[0], visit.node.outputs[0], visit.rank()
    if visit.node.op_type == "MaxPool":
        writer.reduced("ReduceMax", x, list(cells), output=output)
        return
    for axis, count in cells.items():
        length, numbers = size(visit.varying()[axis].new), np.arange(count)
        first = writer.add("Div", writer.add("Mul", numbers, length), count)
        end = writer.ceiling(writer.add("Mul", numbers + 1, length), count)
        places = writer.unsqueezed(writer.add("Range", 0, length, 1), 1)
        inside = writer.add(
            "And", writer.add("Not", writer.add("Less", places, first)), writer.add("Less", places, end)
        )
        shares = (writer.add("Cast", each, to=TensorProto.FLOAT) for each in (inside, writer.add("Sub", end, first)))
        weights = writer.add("Cast", writer.add("Div", *shares), to=visit.facts[0].dtype)
        swap = [rank - 1 if at == axis else axis if at == rank - 1 else at for at in range(rank)]
        x = writer.add("Transpose", writer.add("MatMul", writer.add("Transpose", x, perm=swap), weights), perm=swap)
    writer.add("Identity", x, output=output)
