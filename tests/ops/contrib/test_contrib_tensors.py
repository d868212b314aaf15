import pytest

from support.runtime import agrees


@pytest.mark.parametrize(
    "text",
    [
        "(float[N] x) => (y) { a = Constant<value_int=2>() n = Size(x) y = com.microsoft.Range(a, n) }",
        "(float[N] x) => (y) { a = Constant<value_int=2>() n = Size(x) y = com.microsoft.Range(a, n, a) }",
        "(float[A,B] x) => (y) { a = Constant<value = int32 {-2}>() y = com.microsoft.ExpandDims(x, a) }",
        """(float[1,C,H,4] x, float[R,4] boxes, int32[S] i) => (y) {
            size = Constant<value = int32[2] {2,3}>() y = com.microsoft.CropAndResize(x, boxes, i, size) }""",
    ],
)
def test_shapes(text):
    agrees(text)
