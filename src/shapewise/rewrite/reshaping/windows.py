"""Pools and convolutions whose windows an exporter may have fitted to the old size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from shapewise.analysis.flow import Flow
from shapewise.dims import Size, ceil_divide, maximum
from shapewise.graph.records import Node
from shapewise.opkit.indexing import Part
from shapewise.opkit.node_map import Action
from shapewise.rewrite.engine.building import ceil_divided
from shapewise.rewrite.reshaping.readings import SMALL, Nearness
from shapewise.rewrite.reshaping.visit import Visit

_USUAL_KERNEL = 5  # up to this, a padded window is no sign of the image's size


class Window(NamedTuple):
    """A sliding window along one axis."""

    extent: int
    stride: int
    before: int
    after: int


_NO_WINDOW = Window(1, 1, 0, 0)


def windows_of(flow: Flow, node: Node) -> dict[int, Window]:
    """Those of a convolution or a pool, by axis, with only the padding that is written in as numbers."""
    if not node.op_type.endswith("Pool") and "Conv" not in node.op_type:
        return {}
    windows = {}
    for slide in flow.node_map(node).slides:
        window = slide.window
        if not isinstance(window.extent, int):
            return {}
        before, after = (0, 0) if window.same else (int(window.before), int(window.after))
        windows[slide.axis] = Window(window.extent, window.stride, before, after)
    return windows


def _is_plain_padding(window: Window) -> bool:
    """Whether it is symmetric, causal or "same" at stride 1. With a stride, "same" padding depends on the size."""
    keeps_length = window.before + window.after == window.extent - 1
    is_even = window.before == window.after < window.extent
    return is_even or (keeps_length and (window.stride == 1 or window.after == 0))


def is_padding_of_windows(visit: Visit, axis: int, before: int, after: int) -> bool:
    """Whether a Pad only does for the windows after it what their own padding would."""
    windows = _windows_after(visit, axis)
    return bool(windows) and all(
        x and x.stride < x.extent and _is_plain_padding(x._replace(before=before, after=after)) for x in windows
    )


def same_padding(visit: Visit, axis: int, before: object, after: object) -> tuple[Size, Size] | None:
    """A Pad's amounts at the new size, where at the old one they were those of "same" for the window after it."""
    (window, *others), own = _windows_after(visit, axis) or [None], visit.varying()[axis]
    if window is None or others or _same(window, own.old) != (before, after):
        return None
    return _same(window, own.new)


def _windows_after(visit: Visit, axis: int) -> list[Window | None]:
    readers = visit.flow.consumers[visit.node.outputs[0]]
    return list({windows_of(visit.flow, each).get(axis) for each in readers if each.op_type != "Shape"})


def _same(window: Window, size: Size) -> tuple[Size, Size]:
    """The SAME_UPPER padding at this size, as (before, after)."""
    amount = maximum((ceil_divide(size, window.stride) - 1) * window.stride + window.extent - size, 0)
    return amount // 2, amount - amount // 2


class Windows:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._served: dict[tuple[str, int, Window], set[Size]] = {}  # the old sizes that each kind of pool works on
        for node in (each for each in flow.nodes if each.op_type.endswith("Pool")):
            for axis, window in windows_of(flow, node).items():
                sizes = (flow.shape(node.inputs[0]) or ())[axis : axis + 1]
                self._served.setdefault((node.op_type, axis, window), set()).update(sizes)
        self._is_after_a_convolution = False

    def settle(self, visit: Visit) -> Mapping[int, Size]:
        """Settle the node's windows. If that rewrites it, returns the output sizes that changed, by axis."""
        node, varying = visit.node, visit.varying() if 0 in visit.inputs else {}
        self._is_after_a_convolution |= "Conv" in node.op_type
        windows = {axis: x for axis, x in windows_of(self._flow, node).items() if axis in varying} if varying else {}
        if node.op_type.endswith("Pool") and any(self._is_fitted_pool(visit, *each) for each in windows.items()):
            return self._settle_pool(visit, windows)
        if max(varying, default=0) >= 2 and "Conv" in node.op_type and "output_shape" in node.signature.attributes:
            visit.follows(f"states the size {node.attribute('output_shape')}", "it stays so")
        is_sliding = not node.signature.attributes.keys().isdisjoint(("kernel_shape", "strides", "pads"))
        if is_sliding and not node.op_type.endswith(("Transpose", "Unpool", "Pad")):
            actions = {self._flow.node_map(node).forward(Part(axis, x.old)).action for axis, x in varying.items()}
            if actions & {Action.OPAQUE, Action.REDUCED}:
                visit.follows("has windows that cannot be followed", "they stay so")
        for stride in {x.stride for x in windows.values() if x.stride > max(x.extent, 2)}:
            if visit.sizes.could_make(stride):
                visit.follows(f"has the stride {stride}", f"it stays {stride}")
        return {} if all(map(_is_plain_padding, windows.values())) else self._settle_padding(visit)

    def _settle_padding(self, visit: Visit) -> dict[int, Size]:
        node, windows = visit.node, windows_of(self._flow, visit.node)
        olds, news = self._flow.dims(node.inputs[0]), visit.dims()
        is_same = all(_same(x, olds[axis]) == (x.before, x.after) for axis, x in windows.items())
        is_dilated = max(node.attribute("dilations") or [1]) > 1  # onnxruntime has no "same" for those
        follow = 'it pads as "same" does' if is_same and not is_dilated else None
        constant = f"has the uneven padding {node.attribute('pads')}"
        if not visit.follows(constant, "it stays so at every size", follow):
            return {}
        visit.editor.rewire(node, visit.inputs, pads=None, auto_pad="SAME_UPPER")
        return {axis: ceil_divide(news[axis], each.stride) for axis, each in windows.items()}

    def _is_fitted_pool(self, visit: Visit, axis: int, window: Window) -> bool:
        """An adaptive pool is exported as an ordinary one, whose windows cover the old size without padding."""
        node, old = visit.node, visit.varying()[axis].old
        if window.before or window.after or node.attribute("auto_pad", b"").startswith(b"SAME"):
            return window.extent > _USUAL_KERNEL and visit.sizes.could_make(window.extent, Nearness.NEAR)
        if set(windows_of(self._flow, node).values()) == {_NO_WINDOW}:
            return True  # it does nothing, as an adaptive pool to the old size would
        if window == _NO_WINDOW or len(self._served[node.op_type, axis, window]) > 1:
            return False
        if window.extent > SMALL or old in (window.extent, 2 * window.extent):
            return True
        readers = self._flow.consumers[node.outputs[0]]
        is_between = self._is_after_a_convolution and bool(readers) and all("Conv" in x.op_type for x in readers)
        is_halving = node.op_type == "MaxPool" and window.extent == 2
        return window.extent == window.stride and not is_halving and not is_between

    def _settle_pool(self, visit: Visit, windows: Mapping[int, Window]) -> dict[int, int]:
        node, olds = visit.node, {axis: own.old for axis, own in visit.varying().items()}
        pooled = {axis: each for axis, each in windows_of(self._flow, node).items() if each != _NO_WINDOW} or windows
        cells = {axis: size for axis in pooled if isinstance(size := self._flow.dims(node.outputs[0])[axis], int)}
        is_tiled = all(
            axis in cells and x.before == x.after == 0 and x.extent * cells[axis] == olds.get(axis)
            for axis, x in pooled.items()
        )
        is_whole = node.op_type == "MaxPool" and set(cells.values()) == {1} and not any(node.outputs[1:])
        can_follow = is_tiled and (is_whole or node.op_type == "AveragePool")
        follow = f"it is an adaptive pool to {'x'.join(map(str, cells.values()))}" if can_follow else None
        extents = "x".join(str(each.extent) for each in windows.values())
        if not visit.follows(f"pools windows of {extents}", f"the windows stay {extents}", follow):
            return {}
        editor, x = visit.editor, visit.editor.value(visit.inputs[0])
        if is_whole:
            x = editor.add_with_axes("ReduceMax", x, list(cells))
        for axis, count in cells.items() if not is_whole else ():
            x = self._averaged(visit, x, axis, count)
        editor.replace(node.outputs[0], x)
        return cells

    def _averaged(self, visit: Visit, x: ir.Value, axis: int, count: int) -> ir.Value:
        """Adaptive average pool, as in torch: cell i of m covers floor(i*n/m) up to ceil((i+1)*n/m)."""
        editor, length, cells = visit.editor, visit.scalar(visit.varying()[axis].new), np.arange(count)
        first = editor.add("Div", editor.add("Mul", cells, length), count)
        end = ceil_divided(editor, editor.add("Mul", cells + 1, length), count)
        places = editor.add_with_axes("Unsqueeze", editor.add("Range", 0, length, 1), [1])
        is_inside = editor.add("Xor", editor.add("Less", places, first), editor.add("Less", places, end))
        shares = (editor.add("Cast", each, to=TensorProto.FLOAT) for each in (is_inside, editor.add("Sub", end, first)))
        weights = editor.add("Cast", editor.add("Div", *shares), to=visit.facts[0].dtype)
        swap = list(range(visit.rank()))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        return editor.add("Transpose", editor.add("MatMul", editor.add("Transpose", x, perm=swap), weights), perm=swap)
