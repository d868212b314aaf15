import itertools
import random

import pytest

from shapewise.dims import Substitution, parse, product, symbol, total
from shapewise.dims.expr.absorption import absorbs
from shapewise.dims.expr.core import terms_of

H, W = symbol("h"), symbol("w")
SYMBOLS = {"h": H, "w": W, "u": symbol("u", 0, 2 * H * W), "t": symbol("t", 1, 5)}


@pytest.mark.parametrize(
    ("formula", "proved"),
    [
        ("2*h*w - h - w", True),
        ("h*w - h - w", False),
        ("h*w - 4*(h//2)*(w//2)", True),
        ("h*w - 4*((h+1)//2)*((w+1)//2)", False),
        ("4*((h+3)//4)*((w+3)//4) - ((h+1)//2)*((w+1)//2)", True),
        ("2*h*w - u", True),
        ("h*u - h", False),
        ("5*t - t*t", True),
    ],
)
def test_by_hand(formula, proved):
    assert absorbs(terms_of(parse(formula, SYMBOLS))) == proved


def test_it_never_proves_a_falsehood():
    rng, proved = random.Random(0), 0
    factors = [*SYMBOLS.values(), H // 2, H // 3, H // 4, (H + 1) // 2, (H + 2) // 3, (H + 3) // 4, (W + 1) // 2]
    points = [
        Substitution({"h": h, "w": w, "u": u, "t": t})
        for h, w, t in itertools.product(range(1, 14), (1, 2, 9), (1, 5))
        for u in (0, 2 * h * w)
    ]
    for _ in range(3000):
        size = total(
            n * product(rng.choices(factors, k=rng.randint(0, 2)))
            for n in (rng.randint(1, 6), rng.randint(0, 3), -rng.randint(1, 6))
        )
        if absorbs(terms_of(size)):
            proved += 1
            assert min(point(size) for point in points) >= 0, size
    assert proved > 300
