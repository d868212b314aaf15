import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees, grid

LENGTHS = [{"L": length} for length in range(13)]


@pytest.mark.parametrize(
    "call",
    [
        "Conv",
        "Conv<strides=[2]>",
        "Conv<strides=[3], dilations=[2], pads=[1,2]>",
        "Conv<pads=[2,2]>",
        'Conv<strides=[2], auto_pad="SAME_UPPER">',
        'Conv<strides=[5], auto_pad="SAME_LOWER">',
        'Conv<strides=[2], auto_pad="VALID">',
        "ConvTranspose<strides=[2]>",
        "ConvTranspose<pads=[2,2]>",
        "ConvTranspose<strides=[3], dilations=[2], pads=[1,2]>",
        "ConvTranspose<strides=[2], pads=[1,1], output_padding=[1]>",
        'ConvTranspose<dilations=[2], auto_pad="SAME_UPPER">',
        'ConvTranspose<strides=[2], auto_pad="SAME_UPPER", output_padding=[1]>',
        'ConvTranspose<strides=[5], auto_pad="SAME_UPPER">',
        'ConvTranspose<strides=[5], auto_pad="SAME_LOWER", output_padding=[1]>',
        "ConvTranspose<strides=[2], output_shape=[8]>",
        "ConvTranspose<strides=[3], output_shape=[9]>",
        'ConvTranspose<strides=[2], output_shape=[8], output_padding=[1], auto_pad="SAME_UPPER">',
    ],
)
def test_lengths(call):
    agrees(f"(float[1,2,L] x, float[2,2,3] w) => (y) {{ y = {call}(x, w) }}", LENGTHS)


@pytest.mark.parametrize(
    "inputs, call",
    [
        ("float[1,C,4] x, float[M,D,3] w", "Conv<group=2>(x, w)"),
        ("float[1,1,4] x, float[M,1,3] w, float[B] b", "Conv(x, w, b)"),
        ("float[1,1,H,W] x, float[1,1,K,2] w", "Conv<strides=[2,1]>(x, w)"),
        ("float[1,1,5] x, float[1,1,K] w", "Conv<kernel_shape=[3]>(x, w)"),
        ("float[N,1,D,3,W] x, float[2,1,2,2,2] w", "Conv(x, w)"),
        ("float[1,C,4] x, float[D,M,3] w", "ConvTranspose<group=2>(x, w)"),
        ("float[1,2,H,W] x, float[4,2,3,3] w", 'com.microsoft.FusedConv<activation="Relu">(x, w)'),
        ("float[1,2,H,4] x, float[4,2,3,3] w, float[4] b, float[1,4,Z,2] z", "com.microsoft.FusedConv(x, w, b, z)"),
        ("float[1,2,H,3] x, float[4,2,2,2] w, float[1,8,R,2] o", "DeformConv(x, w, o)"),
        ("float[N,2,L] x, float[2,1,K] w", "com.microsoft.CausalConvWithState(x, w)"),
    ],
)
def test_channels_and_kernels(inputs, call):
    outputs = "y, state" if "Causal" in call else "y"
    proto = model(f"({inputs}) => (y) {{ {outputs} = {call} }}")
    agrees(proto, grid(sw.analyze(proto).symbols, (1, 2, 3, 4), 64))


def test_pads_from_an_input():
    agrees("""(float[1,1,H,W] x, float[1,2,3,3] w) => (y) <int64[4] p = {1,0,2,1}> {
        y = com.microsoft.ConvTransposeWithDynamicPads<strides=[2,2]>(x, w, p) }""")


def test_a_chain_stays_short():
    layers = "\n".join(f"x{at + 1} = Conv<strides=[2], pads=[1,1]>(x{at}, w)" for at in range(5))
    analysis = sw.analyze(model(f"(float[1,1,height] x0, float[1,1,3] w) => (x5) {{ {layers} }}"))
    assert str(analysis.shape("x5")[2]) == "(height+31)//32"
    assert not analysis.requirements


@pytest.mark.parametrize(
    "inputs, call, shape, macs, other",
    [
        ("float[2,4,7,7] x, float[6,2,3,3] w", "Conv<group=2>(x, w)", (2, 6, 5, 5), 2 * 6 * 25 * 2 * 9, 0),
        ("float[1,4,5] x, float[4,3,2] w", "ConvTranspose<strides=[2]>(x, w)", (1, 3, 10), 4 * 5 * 3 * 2, 0),
        ("float[1,1,7] x, float[1,1,3] w", 'Conv<dilations=[2], auto_pad="SAME_UPPER">(x, w)', (1, 1, 7), 21, 0),
        ("float[1,5,4,2] x, float[6,3,3,2] w", "com.microsoft.NhwcConv(x, w)", (1, 3, 2, 6), 36 * 18, 0),
        (
            "float[1,5,4,2] x, float[6,2,3,3] w",
            'com.microsoft.NhwcFusedConv<activation="Relu">(x, w)',
            (1, 3, 2, 6),
            36 * 18,
            36,
        ),
        ("float[2,3,5] x, float[3,1,4] w", 'CausalConvWithState<activation="silu">(x, w)', (2, 3, 5), 30 * 4, 30 * 4),
    ],
)
def test_cost(inputs, call, shape, macs, other):
    analysis = sw.analyze(model(f"({inputs}) => (y) {{ y = {call} }}", 29))
    assert (analysis.shape("y"), analysis.macs, analysis.flops) == (shape, macs, 2 * macs + other)


@pytest.mark.parametrize(
    "call",
    [
        "Conv<strides=[0]>",
        "Conv<strides=[1,1]>",
        "Conv<group=0>",
        "Conv<pads=[-1,0]>",
        'Conv<auto_pad="FULL">',
        "ConvTranspose<strides=[2], output_padding=[2]>",
    ],
)
def test_bad_attributes(call):
    with pytest.raises(sw.ShapeError):
        sw.analyze(model(f"(float[1,1,L] x, float[1,1,3] w) => (y) {{ y = {call}(x, w) }}"))


def test_blocked_layout():
    text = """(float[1,32,H,H] x, float[16,32,3,3] w, float[1,20,2,2] odd) => (y) {
        a = com.microsoft.nchwc.ReorderInput(x)
        b = com.microsoft.nchwc.Conv<pads=[1,1,1,1]>(a, w)
        c = com.microsoft.nchwc.Upsample<scales=[1,1,4,2]>(b)
        d = com.microsoft.nchwc.MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        y = com.microsoft.nchwc.ReorderOutput<channels=10, channels_last=1>(d)
        padded = com.microsoft.nchwc.ReorderInput(odd) }"""
    analysis = sw.analyze(model(text, **{"com.microsoft.nchwc": 1})).at(H=3)
    assert (analysis.shape("y"), analysis.macs) == ((1, 6, 3, 10), 16 * 9 * 32 * 9)
    assert [unknown.bound for unknown in analysis.unknowns] == [12]
