"""For each version at which an operator changed its form or its meaning, how to say the old thing in the new way."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from shapewise.graph.dtypes import DOUBLE, FLOAT, UNDEFINED
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.rewrite.engine.names import Names

_CAST_LIKE, _ALLOW_ZERO = 15, 14  # the opsets that brought them


class Inconvertible(Exception):
    """Its text follows the node's name in the error message."""


class Upgrade:
    """One node on its way to opset `version`, in whose form new nodes are written. `target` is the final opset."""

    def __init__(self, node: NodeProto, version: int, target: int, facts: Mapping[str, Fact], names: Names) -> None:
        self.node, self.version, self.target = node, version, target
        self._facts, self._names = facts, names
        self._before: list[NodeProto] = []
        self._after: list[NodeProto] = []

    def nodes(self) -> list[NodeProto]:
        return [*self._before, self.node, *self._after]

    def fact(self, index: int) -> Tensor:
        fact = self._facts.get(self.node.input[index]) if index < len(self.node.input) else None
        return fact if isinstance(fact, Tensor) else Tensor(UNDEFINED, None)

    def get(self, name: str, default: Any = None) -> Any:
        attribute = next((each for each in self.node.attribute if each.name == name), None)
        if attribute is not None and attribute.ref_attr_name:
            raise Inconvertible("has changed, and takes an attribute from its function's caller")
        return default if attribute is None else helper.get_attribute_value(attribute)

    def take(self, name: str, default: Any = None) -> Any:
        """Remove an attribute, and give its value."""
        value = self.get(name, default)
        for attribute in [each for each in self.node.attribute if each.name == name]:
            self.node.attribute.remove(attribute)
        return value

    def set(self, **attributes: Any) -> None:
        for name, value in attributes.items():
            self.take(name)
            self.node.attribute.append(helper.make_attribute(name, value))

    def set_input(self, index: int, name: str) -> None:
        self.node.input.extend([""] * (index + 1 - len(self.node.input)))
        self.node.input[index] = name

    def before(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = self._names.fresh(f"{next(filter(None, self.node.output), self.node.op_type)}_{op_type.lower()}")
        self._before.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def after(self, op_type: str, *others: str, output: int = 0, **attributes: Any) -> None:
        """Pass one of the node's outputs through one more node."""
        result = self.node.output[output]
        self.node.output[output] = own = self._names.fresh(f"{result}_{self.node.op_type.lower()}")
        self._after.insert(0, helper.make_node(op_type, [own, *others], [result], **attributes))

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        return self.before("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def number(self, value: float) -> str:
        """A scalar of the first input's type."""
        if (dtype := self.fact(0).dtype) != UNDEFINED:
            with np.errstate(over="ignore"):
                return self.constant(np.float32(value).astype(helper.tensor_dtype_to_np_dtype(dtype)), None)
        if self.target < _CAST_LIKE:
            raise Inconvertible("needs a constant of its input's type, which is unknown")
        return self.before("CastLike", self.constant(value, np.float32), self.node.input[0])


Adapter: TypeAlias = Callable[[Upgrade], None]
ADAPTERS: dict[tuple[str, int], Adapter] = {}


def _adapter(version: int, *op_types: str) -> Callable[[Adapter], Adapter]:
    def register(function: Adapter) -> Adapter:
        ADAPTERS.update({(op_type, version): function for op_type in op_types})
        return function

    return register


def _lists_to_inputs(*names: str) -> Adapter:
    """These attributes became the inputs after the first."""

    def adapt(up: Upgrade) -> None:
        for index, name in enumerate(names, 1):
            if (values := up.take(name)) is not None and (values != [] or name != "axes"):
                up.set_input(index, up.constant(np.ravel(values)))

    return adapt


def _defaults_changed(**old_defaults: Any) -> Adapter:
    def adapt(up: Upgrade) -> None:
        given = {each.name for each in up.node.attribute}
        up.set(**{name: value for name, value in old_defaults.items() if name not in given})

    return adapt


def _dropped(name: str) -> Adapter:
    return lambda up: up.take(name)


def _refused(reason: str) -> Adapter:
    def adapt(up: Upgrade) -> None:
        raise Inconvertible(reason)

    return adapt


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_EXPERIMENTAL = ("Affine", "Crop", "DynamicSlice", "GRUUnit", "GivenTensorFill", "ImageScaler", "ParametricSoftplus")

_adapter(5, "Reshape")(_lists_to_inputs("shape"))
_adapter(10, "Slice")(_lists_to_inputs("starts", "ends", "axes"))
_adapter(10, "TopK")(_lists_to_inputs("k"))
_adapter(13, "Squeeze", "Unsqueeze", "ReduceSum")(_lists_to_inputs("axes"))
_adapter(13, "Split")(_lists_to_inputs("split"))
_adapter(18, *(f"Reduce{name}" for name in _REDUCTIONS))(_lists_to_inputs("axes"))
_adapter(4, "Concat")(_defaults_changed(axis=1))
_adapter(6, "Selu")(_defaults_changed(alpha=1.6732, gamma=1.0507))
_adapter(16, "RoiAlign")(_defaults_changed(coordinate_transformation_mode="output_half_pixel"))
_adapter(7, "Gemm")(_dropped("broadcast"))
_adapter(7, "GRU", "LSTM", "RNN")(_dropped("output_sequence"))
_adapter(6, "Tile")(_refused("has a form that later opsets lack"))
_adapter(9, "Scan")(_refused("runs over a batch, which later opsets do not"))
_adapter(10, *_EXPERIMENTAL, "Scale", "ScaledTanh")(_refused("was an experimental operator, which opset 10 removed"))


@_adapter(7, "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater")
def _aligned_at_axis(up: Upgrade) -> None:
    if up.take("broadcast") and (axis := up.get("axis")) is not None:
        _line_up(up, axis)
    up.take("axis")


@_adapter(7, "PRelu")
def _slope_by_channel(up: Upgrade) -> None:
    if len(up.fact(1).dims or ()) == 1:
        _line_up(up, 1)


def _line_up(up: Upgrade, axis: int) -> None:
    """Add trailing axes to the second input, so that its first axis lines up with this axis of the first input."""
    long, short = up.fact(0).dims, up.fact(1).dims
    if long is None or short is None:
        raise Inconvertible("broadcasts by the ranks of its inputs, which are unknown")
    if added := list(range(len(short), len(long) - axis % max(len(long), 1))):
        up.set_input(1, up.before("Unsqueeze", up.node.input[1], axes=added))


@_adapter(7, "BatchNormalization", "Dropout")
def _outside_training(up: Upgrade) -> None:
    if not up.take("is_test") and any(up.node.output[1:]):
        raise Inconvertible("is in training mode, which later opsets write otherwise")
    up.take("consumed_inputs")


@_adapter(9, "BatchNormalization")
def _by_channel(up: Upgrade) -> None:
    if not up.take("spatial", 1):
        raise Inconvertible("has statistics for each position, which later opsets lack")


@_adapter(14, "BatchNormalization")
def _training_mode(up: Upgrade) -> None:
    if any(up.node.output[1:]):
        raise Inconvertible("is in training mode, which later opsets write otherwise")
    del up.node.output[1:]


@_adapter(10, "Dropout")
def _boolean_mask(up: Upgrade) -> None:
    if any(up.node.output[1:]):
        if (dtype := up.fact(0).dtype) == UNDEFINED:
            raise Inconvertible("gives its mask in its input's type, which is unknown")
        up.after("Cast", output=1, to=dtype)


@_adapter(12, "Dropout")
def _ratio_to_input(up: Upgrade) -> None:
    if (ratio := up.take("ratio")) is not None:
        up.set_input(1, up.constant(ratio, np.float32))
    if any(up.node.output[1:]):  # outside training, onnxruntime's mask was all false, and is now all true
        up.after("Not", output=1)


@_adapter(11, "Clip")
def _bounds_to_inputs(up: Upgrade) -> None:
    """A bound that was left out was the largest float32, which for a double is not the largest number."""
    largest = float(np.finfo(np.float32).max)
    for index, (name, default) in enumerate((("min", -largest), ("max", largest)), 1):
        if (bound := up.take(name, default if up.fact(0).dtype == DOUBLE else None)) is not None:
            up.set_input(index, up.number(bound))


@_adapter(11, "Pad")
def _pads_to_inputs(up: Upgrade) -> None:
    up.set_input(1, up.constant(up.take("pads", [])))
    if value := up.take("value"):
        up.set_input(2, up.number(value))


@_adapter(11, "Scatter")
def _scatter_elements(up: Upgrade) -> None:
    up.node.op_type = "ScatterElements"


@_adapter(9, "Upsample")
def _scales_to_input(up: Upgrade) -> None:
    if (scales := up.take("scales")) is None:
        raise Inconvertible("has a form that later opsets lack")
    up.set_input(1, up.constant(scales, np.float32))


@_adapter(10, "Upsample")
def _upsample_as_resize(up: Upgrade) -> None:
    if up.target > 10:  # skip Resize's adapter, since an Upsample is known never to shrink
        _sample_as_before(up, "floor")
        up.version = 11
    up.node.op_type = "Resize"


@_adapter(11, "Resize")
def _resize_modes(up: Upgrade) -> None:
    """The nearest pixel was found by rounding up on an axis that shrinks, and down on the others."""
    scales = up.fact(1).values
    if up.get("mode", b"nearest") != b"nearest":
        return _sample_as_before(up, "floor")
    if not scales or not all(isinstance(scale, float) for scale in scales) or min(scales) < 1 < max(scales):
        raise Inconvertible("rounds in a way that later opsets lack")
    return _sample_as_before(up, "ceil" if min(scales) < 1 else "floor")


def _sample_as_before(up: Upgrade, rounding: str) -> None:
    up.set_input(2, up.node.input[1])
    up.set_input(1, up.constant([], np.float32))
    up.set(coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


@_adapter(13, "Resize")
def _resize_without_tf_mode(up: Upgrade) -> None:
    if any(each.s == b"tf_half_pixel_for_nn" for each in up.node.attribute):
        raise Inconvertible("samples as tf_half_pixel_for_nn, which opset 13 removed")


@_adapter(13, "Softmax", "LogSoftmax", "Hardmax")
def _over_one_axis(up: Upgrade) -> None:
    """They worked on all the axes from `axis` on together."""
    axis, dims = up.get("axis", 1), up.fact(0).dims
    up.set(axis=-1)
    if axis == -1 or (dims is not None and axis == len(dims) - 1):
        return
    x = up.node.input[0]
    shape = up.before("Shape", x)
    if up.target >= _ALLOW_ZERO:
        up.set_input(0, up.before("Flatten", x, axis=axis))
        up.after("Reshape", shape, allowzero=1)
    else:
        up.set_input(0, up.before("Reshape", x, _merged_at_the_same_rank(up, shape, axis)))
        up.after("Reshape", shape)


def _merged_at_the_same_rank(up: Upgrade, shape: str, axis: int) -> str:
    """[a, b, c] -> [a, min(b, 1), b*c]. A 0 in a Reshape's target copies a size, so each 0 must keep its place."""

    def sizes(start: int, end: int) -> str:
        return up.before("Slice", shape, up.constant([start]), up.constant([end]))

    ones = up.before("Min", sizes(axis, -1), up.constant(1))
    merged = up.before("ReduceProd", sizes(axis, np.iinfo(np.int64).max))
    return up.before("Concat", sizes(0, axis), ones, merged, axis=0)


@_adapter(17, "LayerNormalization")
def _in_one_type(up: Upgrade) -> None:
    """onnxruntime's own operator of this name gives the scale's type, where the standard has one type for all."""
    own, wanted = up.fact(0).dtype, up.fact(1).dtype
    if UNDEFINED not in (own, wanted) and own != wanted:
        wide = DOUBLE if DOUBLE in (own, wanted) else FLOAT
        for index, name in enumerate(up.node.input):
            if name and up.fact(index).dtype != wide:
                up.set_input(index, up.before("Cast", name, to=wide))
        if wanted != wide:
            up.after("Cast", to=wanted)


@_adapter(18, "Split")
def _count_of_parts(up: Upgrade) -> None:
    """Explicit sizes where they are known, since `num_outputs` also accepts a length that does not divide."""
    if any(up.node.input[1:]):
        return
    dims, count = up.fact(0).dims, len(up.node.output)
    length = dims[up.get("axis", 0)] if dims else None
    if isinstance(length, int):
        up.set_input(1, up.constant([length // count] * count))
    elif dims:
        size = up.before("Gather", up.before("Shape", up.node.input[0]), up.constant([up.get("axis", 0)] * count))
        up.set_input(1, up.before("Div", size, up.constant(count)))
    else:
        up.set(num_outputs=count)


@_adapter(20, "DFT")
def _axis_to_input(up: Upgrade) -> None:
    up.set_input(2, up.constant(up.take("axis", 1)))


@_adapter(20, "GridSample")
def _modes_renamed(up: Upgrade) -> None:
    up.set(mode=up.get("mode", b"bilinear").removeprefix(b"bi"))


@_adapter(21, "GroupNormalization")
def _scale_by_channel(up: Upgrade) -> None:
    """The scale and the bias had one entry for each group."""
    channels = up.before("Shape", up.node.input[0], start=1, end=2)
    in_group = up.before("Div", channels, up.constant([up.get("num_groups")]))
    repeated = up.before("Concat", up.constant([1]), in_group, axis=0)
    for index in (1, 2):
        column = up.before("Unsqueeze", up.node.input[index], up.constant([1]))
        up.set_input(index, up.before("Reshape", up.before("Expand", column, repeated), up.constant([-1])))
