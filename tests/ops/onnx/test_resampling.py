import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees, grid

IMAGE = "(float[1,1,H,W] x) => (y)"
SIZES = grid("HW", (1, 2, 3, 7, 10, 20, 30, 90))


@pytest.mark.parametrize(
    "constants, call, opset",
    [
        ("float[4] s = {1,1,2,3}", "Resize(x, , s)", 21),
        ("float[4] s = {1,1,0.7,1.5}", "Resize(x, , s)", 13),
        ("float[4] s = {1,1,0.5,2.25}, float[0] r = {}", "Resize(x, r, s)", 11),
        ("float[4] s = {1,1,0.5,2}", "Resize(x, s)", 10),
        ("float[4] s = {1,1,1.5,2}", "Upsample(x, s)", 9),
        ("float unused = {0}", "Upsample<scales=[1.0,1.0,2.0,3.0]>(x)", 7),
        ("float[1] s = {0.3}", "Resize<axes=[-1]>(x, , s)", 18),
        ("int64[4] s = {1,1,5,4}, float[0] e = {}", "Resize(x, e, e, s)", 11),
        ("int64[2] s = {5,4}", "Resize<axes=[3,2]>(x, , , s)", 18),
        ("int64[2] s = {64,48}", 'Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(x, , , s)', 18),
        ("int64[2] s = {5,4}", 'Resize<axes=[2,3], keep_aspect_ratio_policy="not_smaller">(x, , , s)', 18),
        (
            "float[4] s = {1,1,2,2}, float[8] r = {0,0,0,0,1,1,0.5,0.5}",
            'Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, r, s)',
            18,
        ),
    ],
)
def test_resize(constants, call, opset):
    agrees(f"{IMAGE} <{constants}> {{ y = {call} }}", SIZES, opset=opset)


def test_sizes_from_another_tensor():
    text = "(float[1,1,H] x, float[1,1,L] like) => (y) { s = Shape(like) y = Resize(x, , , s) }"
    agrees(text, grid("HL", (0, 1, 3)))


def test_scales_from_sizes():
    agrees("""(float[1,1,H] x, float[1,1,L] like) => (y) { a = Shape(like) b = Cast<to=1>(a) y = Resize(x, , b) }""")


def test_scales_that_depend_on_the_data():
    agrees("(float[N,3] x, float[2] s) => (y) { y = Resize(x, , s) }", values={"s": 2}, unknowns=2)


@pytest.mark.parametrize("scale, assumed", [(2, False), (0.7, True)])
def test_only_a_fraction_needs_an_assumption(scale, assumed):
    analysis = sw.analyze(model(f"(float[L] x) => (y) <float[1] s = {{{scale}}}> {{ y = Resize(x, , s) }}"))
    assert bool(analysis.assumptions) == assumed


@pytest.mark.parametrize("scale, length", [(0.7, 10), (0.7, 170), (0.42, 150), (1.05, 60), (0.35, 180)])
def test_fixed_sizes_round_as_float32(scale, length):
    agrees(f"(float[{length}] x) => (y) <float[1] s = {{{scale}}}> {{ y = Resize(x, , s) }}")


@pytest.mark.parametrize(
    "text",
    [
        "(float[N,2,3,3] x, float[M,H,W,2] g) => (y) { y = GridSample(x, g) }",
        "(float[1,2,3,3,3] x, float[1,D,2,2,K] g) => (y) { y = GridSample(x, g) }",
        "(float[N,2,3,3] x, float[N,H,W,2] g) => (y) { y = com.microsoft.GridSample(x, g) }",
        "(float[N,2,3] t, float[N,1,H,W] x) => (y) { s = Shape(x) y = AffineGrid(t, s) }",
        "(float[N,3,4] t, float[N,1,D,2,W] x) => (y) { s = Shape(x) y = AffineGrid(t, s) }",
    ],
)
def test_grids(text):
    agrees(text)


@pytest.mark.parametrize("mode, each", [("nearest", 0), ("linear", 8), ("cubic", 32)])
def test_cost(mode, each):
    text = f'(float[1,3,4,4] x) => (y) <float[4] s = {{1,1,2,2}}> {{ y = Resize<mode="{mode}">(x, , s) }}'
    assert sw.analyze(model(text)).flops == 3 * 8 * 8 * each
