"""Stored grids in models written by hand, and the real YOLOv8. These need no torch."""

from contextlib import nullcontext

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import shapewise as sw

from support.rewrites import assert_same, outputs_of
from support.shared import SHARED, corpus, needs_shared

DYNAMIC = (1, 2, "height", "width")
ONE_LEVEL = """f = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)
    shape = Constant <value_ints = [2, -1]> ()  flat = Reshape(f, shape)"""


def model(body, size, kind="float", **stored):
    made = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g ({kind}[1,2,{size[0]},{size[1]}] x) => ({kind}[?,?] y) {{ {ONE_LEVEL}  {body} }}""")
    made.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items())
    return made


def cells(size):
    return np.indices([(each + 1) // 2 for each in size]).reshape(2, -1), np.array([[(x + 1) // 2] for x in size])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "form",
    [
        lambda at, n, image: at + 0.5,
        lambda at, n, image: 2 * at + 0.5,
        lambda at, n, image: (at + 0.5) * image / n,
        lambda at, n, image: 1 - 2 * at / np.maximum(n - 1, 1),
        lambda at, n, image: (at + 1) / n * 2 * np.pi,
    ],
)
def test_each_form_is_made_again_in_its_own_type(form, dtype):
    kind = {np.float16: "float16", np.float32: "float", np.float64: "double"}[dtype]
    grid = lambda size: form(*cells(size), np.array(size)[:, None]).astype(dtype)  # noqa: E731
    result = sw.reshape(model("y = Add(flat, grid)", (13, 21), kind, grid=grid((13, 21))), {"x": DYNAMIC})
    for size in [(30, 7), (2, 9)]:
        (y,) = outputs_of(result.model)({"x": np.zeros((1, 2, *size), dtype)})
        assert_same([grid(size)], [y], 2e-3)


def test_a_count_that_a_clip_would_stop_is_not_taken_for_a_grid():
    body, top = "stopped = Min(grid, top)  y = Add(flat, stopped)", np.float32(50)
    result = sw.reshape(model(body, (14, 22), grid=cells((14, 22))[0].astype("f4"), top=top), {"x": DYNAMIC})
    (y,) = outputs_of(result.model)({"x": np.zeros((1, 2, 6, 140), "f4")})
    assert_same([np.minimum(cells((6, 140))[0], 50).astype("f4")], [y])


def test_one_row_does_not_show_what_counts_down_the_rows():
    with pytest.raises(sw.ShapeError):
        sw.reshape(model("y = Add(flat, grid)", (2, 22), grid=cells((2, 22))[0].astype("f4") + 0.5), {"x": DYNAMIC})


@needs_shared
@pytest.mark.parametrize("batch", [1, "batch"])
def test_yolov8_frozen_square_equals_its_original_at_another_size(batch):
    original = corpus().load("yolov8n_nms", SHARED / "hard", weights=True)
    frozen = sw.optimize(original, fix={"height": 640, "width": 640} | ({"batch": 1} if batch == 1 else {})).model
    result = sw.reshape(frozen, {"images": (batch, 3, "height", "width")})
    feeds = {"images": np.random.default_rng(0).random((1, 3, 320, 480), np.float32)}
    expected = outputs_of(original)(feeds)
    assert expected[0].any()
    assert_same(expected, outputs_of(result.model)(feeds))


@pytest.mark.parametrize(("scaling", "is_free"), [("Div(boxes, side)", True), ("Mul(boxes, side)", False)])
def test_only_a_divisor_of_compared_boxes_is_taken_for_the_longer_side(scaling, is_free):
    made = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (float[1,4,40,40] x) => (int64[?,3] y)
        <float side = {{40}}, int64[3] shape = {{1, 4, -1}}, int64[1] at = {{1}}> {{
            flat = Reshape(x, shape)  boxes = Transpose <perm = [0, 2, 1]> (flat)  scores = ReduceMax(flat, at)
            scaled = {scaling}  y = NonMaxSuppression(scaled, scores) }}""")
    with nullcontext() if is_free else pytest.raises(sw.DoubtError):
        sw.reshape(made, {"x": (1, 4, "height", "width")})
