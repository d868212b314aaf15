import pytest

from support.runtime import agrees


@pytest.mark.parametrize(
    "call",
    [
        "RandomNormal<shape=[2,3]>()",
        "RandomUniform<shape=[4], dtype=11>()",
        "RandomNormalLike(x)",
        "RandomUniformLike<dtype=11>(x)",
        "Bernoulli(x)",
        "Bernoulli<dtype=9>(x)",
        "Multinomial(x)",
        "Multinomial<sample_size=3, dtype=7>(x)",
    ],
)
def test_draws(call):
    agrees(f"(float[A,B] x) => (y) {{ y = {call} }}")


def test_two_draws_do_not_share_an_unknown():
    draws = "a = Bernoulli<seed=1.0>(x) b = Bernoulli<seed=1.0>(x) y = NonZero(a) z = NonZero(b)"
    agrees(f"(float[A] x) => (y) {{ {draws} }}", unknowns=2)
