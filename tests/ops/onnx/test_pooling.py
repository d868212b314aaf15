import numpy as np
import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    "attributes",
    [
        "[2], strides=[2]",
        "[5]",
        "[3], strides=[3]",
        "[3], strides=[2], pads=[1,1]",
        "[2], strides=[2], dilations=[2], pads=[1,0]",
        "[5], strides=[2], ceil_mode=1",
        "[2], strides=[2], pads=[1,1], ceil_mode=1",
        "[3], strides=[3], pads=[0,2], ceil_mode=1",
        "[1], strides=[3], ceil_mode=1",
        '[2], strides=[2], ceil_mode=1, auto_pad="VALID"',
        '[3], strides=[2], auto_pad="SAME_UPPER"',
        '[3], dilations=[2], auto_pad="SAME_UPPER"',
        '[3], dilations=[2], strides=[2], auto_pad="SAME_LOWER", ceil_mode=1',
        '[2], dilations=[2], strides=[2], auto_pad="SAME_LOWER"',
    ],
)
def test_lengths(pool, attributes):
    text = f"(float[1,2,L] x) => (y) {{ y = {pool}<kernel_shape={attributes}>(x) }}"
    agrees(text, [{"L": length} for length in range(12)])


@pytest.mark.parametrize("length", range(2, 9))
def test_fixed_sizes_under_a_larger_window(length):
    agrees(f"(float[1,1,{length}] x) => (y) {{ y = MaxPool<kernel_shape=[5], strides=[2]>(x) }}")


def test_a_strided_pool_may_come_out_empty():
    text = "(float[1,1,L] x) => (y) { y = MaxPool<kernel_shape=[3], strides=[2]>(x) }"
    assert agrees(text, [{"L": length} for length in range(1, 9)]).at(L=1).shape("y") == (1, 1, 0)


@pytest.mark.parametrize(
    "attributes, formula",
    [
        ("[3], pads=[1,1]", "(height+31)//32"),
        ("[2], ceil_mode=1", "(height+31)//32"),
        ("[2]", "max(1,height//32)"),
    ],
)
def test_a_chain_stays_short(attributes, formula):
    layers = "\n".join(f"x{at + 1} = MaxPool<strides=[2], kernel_shape={attributes}>(x{at})" for at in range(5))
    analysis = sw.analyze(model(f"(float[1,1,height] x0) => (x5) {{ {layers} }}"))
    assert analysis.shape("x5")[2] == sw.dims.parse(formula)


@pytest.mark.parametrize(
    "text",
    [
        "(float[N,2,H,W] x) => (y) { y = GlobalAveragePool(x) z = GlobalMaxPool(x) v = GlobalLpPool(x) }",
        "(float[N,2,H,W] x) => (y) { y, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) }",
        """(float[N,2,H,W] x, int64[N,2,H,W] at) => (y) {
            y = MaxUnpool<kernel_shape=[3,2], strides=[2,3], pads=[1,0,1,1]>(x, at) }""",
        """(float[1,1,H,2] x, int64[1,1,H,2] at) => (y) <int64[4] s = {1,1,5,5}> {
            y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(x, at, s) }""",
        "(uint8[N,H,W,3] x) => (y) { y = com.microsoft.NhwcMaxPool<kernel_shape=[2,2], strides=[2,2]>(x) }",
        """(float[N,8,L] x) => (y) <int64[2] s = {4,3}, int64[2] b = {2,2}> {
            y = Col2Im<strides=[1,2]>(x, s, b) }""",
        "(float[1,C,4,4] x, float[R,4] r, int64[S] b) => (y) { y = RoiAlign<output_height=2>(x, r, b) }",
        "(float[1,C,4,4] x, float[R,5] r) => (y) { y = MaxRoiPool<pooled_shape=[2,3]>(x, r) }",
    ],
)
def test_relatives(text):
    agrees(text, values={"r": np.float32(0)})


@pytest.mark.parametrize(
    "call, flops",
    [
        ("MaxPool<kernel_shape=[3,2], strides=[3,2]>", 2 * 3 * 2 * 3 * 6),
        ("AveragePool<kernel_shape=[3,3]>", 2 * 3 * 4 * 4 * 9),
        ("GlobalAveragePool", 2 * 3 * 36),
    ],
)
def test_cost(call, flops):
    analysis = sw.analyze(model(f"(float[2,3,6,6] x) => (y) {{ y = {call}(x) }}"))
    assert (analysis.macs, analysis.flops) == (0, flops)
