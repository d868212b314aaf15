"""Every formula that is said to grow with a symbol does so, by arithmetic."""

from itertools import pairwise

import pytest

from shapewise.dims import Substitution, parse, symbol
from shapewise.dims.expr.growth import never_falls

SYMBOLS = {"i": symbol("i", 0), "n": symbol("n")}


@pytest.mark.parametrize(
    "text",
    [
        *("n", "i*n+3", "((i+9)//10)*min(50,5*i+n)", "(i+n)//n", "16*i+max(0,64*min(i,n)-16*i)"),
        *("n-i", "n//(i+1)", "i%4", "(i+7)//((i+11)//4)", "i*(n-3)", "max(0,9-i)", "i-2*min(i,n)", "i*min(n-3,1)"),
    ],
)
def test_it_agrees_with_arithmetic(text):
    size = parse(text, SYMBOLS)
    rows = ([Substitution({"i": i, "n": n})(size) for i in range(30)] for n in range(1, 8))
    assert never_falls(size, "i") == all(a <= b for row in rows for a, b in pairwise(row))
