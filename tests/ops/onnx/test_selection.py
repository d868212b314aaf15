import pytest

import shapewise as sw
from shapewise.dims import parse

from support.models import model
from support.runtime import agrees

NMS = "(float[1,N,4] b, float[1,C,M] s) => (y)"


@pytest.mark.parametrize(
    ("text", "bound"),
    [
        ("(bool[A,B] x) => (y) { y = NonZero(x) }", "A*B"),
        ("(bool[A] x) => (y) { y = NonZero(x) z = NonZero(x) }", "A"),
        ("(bool x) => (y) { y = NonZero(x) }", "1"),
        ("(float[A,B] x, bool[C] c) => (y) { y = Compress<axis=-1>(x, c) }", "min(B,C)"),
        ("(float[A,2] x, bool[C] c) => (y) { y = Compress(x, c) }", "min(2*A,C)"),
        ("(float[A,B] x) => (y) { y, i, j, n = Unique(x) }", "A*B"),
        ("(float[A,B] x) => (y) { y, i, j, n = Unique<axis=1>(x) }", "B"),
        ("(float[A] x) => (y) { y, j, n = com.microsoft.Unique(x) }", "A"),
        ("(float[A,B] x, int64[1] k) => (y) { y, i = TopK(x, k) }", "B"),
        (f"{NMS} {{ k = Constant<value_ints=[2]>() y = NonMaxSuppression(b, s, k) }}", "C*min(2,M)"),
    ],
)
def test_one_bounded_unknown(text, bound):
    (unknown,) = agrees(text, unknowns=1).unknowns
    assert unknown.bound == parse(bound)


@pytest.mark.parametrize(
    "text",
    [
        "(float[A,B] x) => (y) { s = Shape(x) o = ConstantOfShape<value = int64[1] {1}>(s) y = NonZero(o) }",
        "(float[A,B] x) => (y) { s = Shape(x) o = ConstantOfShape<value = bool[1] {0}>(s) y = NonZero(o) }",
        "(float[A] x) => (y) { c = Constant<value = int64[2,2] {0,3,-1,0}>() y = NonZero(c) }",
        "(float[A] x) => (y) { c = Constant<value = float {2}>() y = NonZero(c) }",
        "(float[A,B] x) => (y) { s = Shape(x) t = Constant<value_int=2>() d = Sub(s, t) y = NonZero(d) }",
        "(float[A] x) => (y) { c = Constant<value = bool[3] {1,0,1}>() y = Compress<axis=0>(x, c) }",
        "(float[A,B] x) => (y) { s = Shape(x) c = Constant<value = bool[3] {0,1,1}>() y = Compress(s, c) }",
        "(float[A] x) => (y) { c = Constant<value_ints=[3,1,3,2]>() y, i, j, n = Unique(c) }",
        "(float[A] x) => (y) { c = Constant<value = int64[2,3] {3,1,3,2,0,2}>() y, i, j = Unique<axis=1,sorted=0>(c) }",
        "(float[A,B] x) => (y) { k = Constant<value_ints=[3]>() y, i = TopK<axis=0>(x, k) }",
        "(float[A] x, float[B] z) => (y) { k = Shape(z) y, i = TopK(x, k) }",
        "(float[A] x) => (y) { c = Constant<value_ints=[3,5,3,2]>() k = Constant<value_ints=[3]>() y, i = TopK(c, k) }",
        "(float[A,B] x) => (y) { s = Shape(x) k = Constant<value_ints=[1]>() y, i = TopK<largest=0>(s, k) }",
        f"{NMS} {{ y = NonMaxSuppression(b, s) }}",
    ],
)
def test_settled_sizes_invent_nothing(text):
    agrees(text)


def test_top_k_as_an_attribute():
    assert agrees("(float[4,B] x) => (y) { y, i = TopK<k=2>(x) }", opset=9).at(B=5).flops == 20


def test_an_old_arange_keeps_its_span():
    analysis = agrees(
        """(float[N] x, float[5] table) => (y) {
            s = Shape(x) ones = ConstantOfShape<value = int64[1] {1}>(s) at = NonZero(ones) y = Gather(table, at) }"""
    )
    assert list(map(str, analysis.requirements)) == ["N <= 5"]


@pytest.mark.parametrize(("pixel_format", "channels"), [("RGB", 3), ("Grayscale", 1)])
def test_a_decoded_image(pixel_format, channels):
    analysis = sw.analyze(model(f'(uint8[N] x) => (y) {{ y = ImageDecoder<pixel_format="{pixel_format}">(x) }}'))
    assert list(map(str, analysis.shape("y"))) == [*(unknown.name for unknown in analysis.unknowns), str(channels)]
