import pytest

from support.runtime import agrees, grid


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", ["2,3", "-2,1", "-1,-2", "1,0"])
def test_modes(mode, pads):
    text = f"""(float[2,L] x) => (y) <int64[2] p = {{{pads}}}, int64[1] a = {{-1}}> {{
        y = Pad<mode="{mode}">(x, p, , a) }}"""
    agrees(text, [{"L": length} for length in range(7)])


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", ["1,2", "-1,1"])
def test_values(mode, pads):
    text = f"""(float[A,B,2,C] x) => (y) <int64[2] p = {{{pads}}}, int64 v = {{7}}> {{
        s = Shape(x) y = Pad<mode="{mode}">(s, p, v) }}"""
    assert None not in agrees(text, grid("ABC", most=4)).inner.fact("y").values


def test_pads_that_pad_computes():
    analysis = agrees("""(float[N,L] x) => (y) <int64[2] p = {3,0}> {
        s = Shape<start=1>(x) pads = Pad(s, p) y = Pad(x, pads) }""")
    assert str(analysis.shape("y")[1]) == "2*L"


def test_pads_that_depend_on_the_data():
    agrees("(float[L] x, int64[2] p) => (y) { y = Pad(x, p) }", values={"p": [-1, 3]}, unknowns=1)


@pytest.mark.parametrize(
    "text, opset",
    [
        ("(float[N,L] x) => (y) { y = Pad<pads=[0,1,2,3], value=1.5>(x) }", 7),
        ("(float[N,L] x) => (y) <int64[4] p = {0,1,2,3}> { y = com.microsoft.Pad(x, p) }", 21),
        ("(float[H,W,3] x) => (y) <int64[2] s = {4,2}> { y = CenterCropPad<axes=[1,0]>(x, s) }", 18),
        ("(float[1,C,H,2] x) => (y) { y = DepthToSpace<blocksize=2>(x) }", 13),
        ("(float[1,C,H,W] x) => (y) { y = SpaceToDepth<blocksize=2>(x) }", 13),
    ],
)
def test_shapes(text, opset):
    agrees(text, opset=opset)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_empty_inputs(mode):
    text = f'(float[N,L] x) => (y) <int64[4] p = {{0,2,0,2}}> {{ y = Pad<mode="{mode}">(x, p) }}'
    agrees(text, grid("NL", (0, 1, 2, 3)))
