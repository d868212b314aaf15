import pytest

from support.runtime import agrees

SQUARE = "m = Constant<value = int64[2,3] {1,2,3,4,5,6}>() k = Constant<value_int=1>()"
OFF_ON = "v = Constant<value_floats=[0.0, 1.0]>()"


@pytest.mark.parametrize(
    "text",
    [
        "(float[A,B,C] x, int64 k) => (y) { y = Trilu(x, k) }",
        "(float[A,B] x) => (y) { y = com.microsoft.Trilu<upper=0>(x) }",
        f"(float[A] x) => (y) {{ {SQUARE} y = Trilu(m, k) z = Trilu<upper=0>(m) }}",
        "(float[A,B] x) => (y) { y = EyeLike(x) z = EyeLike<dtype=7, k=1>(x) }",
        f"(int64[A,B] x) => (y) {{ {OFF_ON} d = Constant<value_int=4>() y = OneHot<axis=-3>(x, d, v) }}",
        f"(float[A] x) => (y) {{ {OFF_ON} d = Constant<value_float=3.7>() y = OneHot<axis=0>(x, d, v) }}",
        f"(int64[A,B] x) => (y) {{ {OFF_ON} d = Size(x) y = OneHot<axis=1>(x, d, v) }}",
    ],
)
def test_patterns(text):
    assert agrees(text).flops == 0


def test_a_depth_that_depends_on_the_data():
    agrees(f"(int64[A] x, int64 d) => (y) {{ {OFF_ON} y = OneHot(x, d, v) }}", values={"d": 3}, unknowns=1)
