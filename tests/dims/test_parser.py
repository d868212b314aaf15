import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shapewise.dims import maximum, minimum, parse, symbol, total
from shapewise.errors import LimitError, UsageError

from .trees import seeded

a, b, c = symbol("a"), symbol("b"), symbol("c")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (" a + 2 * b ", a + 2 * b),
        ("a-b-c", a - (b + c)),
        ("-a//2", (-a) // 2),
        ("-a**2", -(a * a)),
        ("2**3**2", 512),
        ("Max(1, a - 3, b) + Min(a, b)", maximum(a - 3, b) + minimum(a, b)),
        ("a^b+1&c", maximum(a, minimum(b + 1, c))),
        ("a^b^c", maximum(a, b, c)),
        ("floor(a/2 - 1/2) + 1", (a + 1) // 2),
        ("floor(a/b)", a // b),
        ("floor(a/(b-3))", a // (b - 3)),
        ("floor(0.7*a)", 7 * a // 10),
        ("floor(Max(a/2, b/3))", maximum(a // 2, b // 3)),
        ("ceiling(a/4) + ceil(b/-2)", (a + 3) // 4 - b // 2),
        ("CeilToInt(a, 8)", (a + 7) // 8),
        ("FloorDiv(a, b)", a // b),
        ("Mod(a, 3) + b % c", a % 3 + b % c),
        ("Abs(a - b)", maximum(a - b, b - a)),
        ("4*a*b/(2*b)", 2 * a),
        ("a/2 + a/2", a),
        ("floor + `max`", symbol("floor") + symbol("max")),
    ],
)
def test_spellings(text, size):
    assert parse(text) == size


@pytest.mark.parametrize(
    "text",
    [
        *[
            "",
            "a+",
            "(a",
            "a)",
            "()",
            "a b",
            "2a",
            "a,b",
            "(a,b)",
            "max()",
            "Mod(a)",
            "`a",
            "a$",
            "a<b",
            "1e9",
        ],
        *["a/2", "0.5", "a**b", "a**-1", "a//0", "a%(b-b)", "1/0", "0**-1", "len(a)", "__import__('os')"],
    ],
)
def test_malformed_text(text):
    with pytest.raises(UsageError, match="cannot read the formula"):
        parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "9**9**9",
        "((9**99)**99)**99",
        "(a+b+c)**200",
        "(" * 10**5,
        "-" * 10**5 + "a",
        "9" * 5000,
        "a*" * 300 + "a",
    ],
    ids=lambda text: text[:12],
)
def test_oversized_text(text):
    with pytest.raises(LimitError):
        parse(text)


def test_given_symbols():
    symbols = {"past + seq": a, "n": symbol("n", 0), "fixed": 4}
    assert parse("past + seq", symbols) is a
    assert parse("`past + seq`*fixed+n", symbols) is 4 * a + symbol("n", 0)
    with pytest.raises(UsageError, match=r"unknown symbol 'sek'.*'past \+ seq', 'n', 'fixed'"):
        parse("2*sek", symbols)


def test_a_long_sum():
    size = total(symbol(f"s{n}") * (n + 1) for n in range(3000))
    assert parse(str(size)) is size


@seeded(100)
@given(st.text() | st.text("`a.1 (") | st.sampled_from(["max", "min", "if", "floor", "a.b", "a."]))
def test_any_name_comes_back(name):
    size = 2 * symbol(name) * (symbol(name) // 3) + maximum(symbol(name), 5)
    assert parse(str(size)) is size


@seeded(200)
@given(st.lists(st.sampled_from([*"ab012()+-*/%^&,` .", "//", "**", "max(", "floor(", "Mod("]), max_size=12))
def test_any_text_is_read_or_refused(pieces):
    with contextlib.suppress(UsageError, LimitError):
        size = parse("".join(pieces))
        assert parse(str(size + a)) == size + a
