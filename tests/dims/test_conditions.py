"""Clauses: simplifying them, refuting them and meeting them, by hand and by brute force."""

import pickle
from itertools import takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shapewise.dims import (
    Condition,
    Substitution,
    eq,
    examples,
    first_contradiction,
    ge,
    le,
    lt,
    maximum,
    minimum,
    ne,
    nearest,
    parse,
    simplify,
    symbol,
)
from shapewise.dims.solver.periodic import solve

from .trees import RANDOMS, grid, random_clauses, seeded

batch, d, h, n, past, seq, total, w = map(symbol, ["batch", "d", "h", "n", "past", "seq", "total", "w"])
TIE = (eq(total, past + seq),)


def broadcast(p, q):
    return eq(p, q), eq(p, 1), eq(q, 1)


def unet(x):
    return [(eq(2 * (x // (2 * k)), x // k),) for k in (1, 2, 4)] + [(ge(x // 8, 1),)]


def pyramid(x):
    return [broadcast(2 * ((x + 2 * k - 1) // (2 * k)), (x + k - 1) // k) for k in (16, 8, 4)]


def test_a_condition():
    condition = Condition([eq(seq, n), le(seq, 4)])
    assert (str(condition), condition.symbols, condition.decide()) == (
        "seq == n or seq <= 4",
        ("n", "seq"),
        None,
    )
    assert condition.map(Substitution({"seq": 3})).decide() is True
    assert condition.map(Substitution({"seq": 5, "n": 6})).decide() is False
    assert {pickle.loads(pickle.dumps(condition))} == {Condition(condition.relations)}
    assert Condition([eq(n, 1), eq(seq // (n - 1), 2)]).map(Substitution({"n": 1})).decide() is True
    assert str(Condition([])) == "False"


@pytest.mark.parametrize(
    ("clauses", "expected"),
    [
        ([broadcast(minimum(seq, 512), seq)], [("seq <= 512", 0)]),
        ([broadcast(minimum(seq, 10**30), seq)], [(f"seq <= {10**30}", 0)]),
        (unet(h), [("h % 8 == 0", 2)]),
        ([(ge(h, 9),), *unet(h)], [("h >= 16", 0), ("h % 8 == 0", 3)]),
        ([(ge((h + 3) // 4 - 3, 0),)], [("h >= 9", 0)]),
        (pyramid(h), [("(h+3) % 32 <= 3 or h <= 16", 2), ("h <= 8 or h >= 13", 2)]),
        ([(eq(total, past + seq), eq(total, 1))], [("total == past+seq or total == 1", 0)]),
        ([(eq(batch * seq * 12, 12 * batch * n),)], [("n == seq", 0)]),
        ([(eq((past + 1) * seq, (past + 1) * n),)], [("n == seq", 0)]),
        ([(le(seq, 900),), (ge(seq, 1),), (le(seq, 512),), (le(seq, 512),)], [("seq <= 512", 2)]),
        ([(eq((h + 15) // 16, 14),)], [("(h+15)//16 == 14", 0)]),
        ([(le(h * h, 1000),)], [("h <= 31", 0)]),
        ([broadcast(d, 64)], [("d == 1 or d == 64", 0)]),
        ([(eq(d, 64),), (eq(n, 2 * d),)], [("d == 64", 0), ("n == 128", 1)]),
        ([(eq(n * (seq // n), seq),)], [("seq % n == 0", 0)]),
        ([(eq(h, w),), (eq(w, n),), (eq(n, h),)], [("h == w", 0), ("w == n", 1)]),
        ([broadcast(h, w), broadcast(maximum(h, w), h)], [("h == w or h == 1 or w == 1", 0)]),
        ([(le(seq, n + 5),), (le(seq, n),)], [("seq <= n", 1)]),
        ([(le(h, w), le(w, h))], []),
        ([(eq(batch * h * w, 49 * batch * (h // 7) * (w // 7)),)], [("h % 7 == 0", 0), ("w % 7 == 0", 0)]),
        ([(ne(n, 1), ge(h // 4, 3))], [("n != 1 or h >= 12", 0)]),
        (
            [*unet(h), *unet(w), (eq(64 * (h // 8) * (w // 8), h * w),)],
            [("h % 8 == 0", 2), ("w % 8 == 0", 6)],
        ),
    ],
)
def test_simplify(clauses, expected):
    assert [(str(condition), index) for condition, index in simplify(clauses)] == expected


@pytest.mark.parametrize(
    ("clauses", "index"),
    [
        ([], None),
        ([*unet(h), TIE], None),
        ([TIE, (eq(3, 4),)], 1),
        ([(le(h, 7),), (le(h, 7),), *unet(h)], 4),
        ([(eq(d, 64),), TIE, (eq(d, 32),), (eq(d, 16),)], 2),
        ([TIE, (le(total, seq),)], 1),
        ([(le(h, w),), (lt(w, h),)], 1),
        ([(le(h, 5),), (le(w, 5),), (ge(h * w, 26),)], 2),
    ],
)
def test_first_contradiction(clauses, index):
    assert first_contradiction(clauses) == index


@pytest.mark.parametrize(
    ("clauses", "sizes", "expected"),
    [
        ([(le(seq, 512),)], {"seq": 100000, "batch": 2}, [(512, 2)]),
        ([(le(seq, 512),)], {"seq": 512}, []),
        ([*unet(h), *unet(w)], {"h": 100, "w": 50}, [(96, 48), (104, 56)]),
        ([*unet(h), *unet(w)], {"h": 3, "w": 64}, [(8, 64)]),
        ([*unet(h), *unet(w)], {"h": 100}, [(96,), (104,)]),
        ([TIE], {"total": 10, "past": 5, "seq": 3}, [(8, 5, 3), (10, 7, 3)]),
        ([TIE, (le(total, 512),)], {"past": 600}, [(511,)]),
        ([TIE, (le(total, 512),)], {"past": 0, "seq": 600, "total": 600}, [(0, 512, 512)]),
        ([(eq(h, w),), *unet(h)], {"h": 100, "w": 100}, [(96, 96), (104, 104)]),
        ([(eq(d, 3),), (eq(d, 4),)], {"d": 5}, []),
        ([(eq((h // 16) * (w // 16), 196),)], {"h": 300, "w": 300}, [(239, 239)]),
    ],
)
def test_nearest(clauses, sizes, expected):
    assert nearest(clauses, sizes) == [dict(zip(sizes, row)) for row in expected]


def test_examples_start_smallest_and_then_vary():
    clauses = [TIE, (eq(d, 64),), *unet(h), (le(symbol("found", 0), seq),)]
    found = examples(clauses, ["total", "batch", "past", "seq", "d", "h"], 4)
    assert found[0] == {"total": 2, "batch": 1, "past": 1, "seq": 1, "d": 64, "h": 8}
    assert len({tuple(sizes.values()) for sizes in found}) == 4
    assert all(s["total"] == s["past"] + s["seq"] and s["d"] == 64 and s["h"] % 8 == 0 for s in found)
    assert any(len(set(s.values())) == 6 and s["batch"] % 2 == s["seq"] % 2 == 1 for s in found)


def test_examples_of_tight_clauses():
    assert examples([(eq(n, 768 * h * w),)], ["n", "h", "w"], 1) == [{"n": 768, "h": 1, "w": 1}]
    assert examples([(eq(d, 64),)], ["d"], 3) == [{"d": 64}]
    assert examples([(eq(d, 3),), (eq(d, 4),)], ["d"], 3) == []
    assert examples([], [], 3) == [{}]


def _random_case(rng):
    names = rng.choice([["a"], ["a"], ["z"], ["k"], ["a", "b"], ["a", "z"], ["a", "u"], ["a", "b", "k"]])
    clauses, hold = random_clauses(rng, names, linear=rng.random() < 0.7)
    return names, clauses, hold, grid(names, {1: 150, 2: 12, 3: 4}[len(names)])


@seeded(250)
@given(RANDOMS)
def test_simplifying_and_refuting_agree_with_brute_force(rng):
    names, clauses, hold, everywhere = _random_case(rng)
    simplified = simplify(clauses)
    blamed = [index for _, index in simplified]
    assert blamed == sorted(blamed)
    assert set(blamed) <= set(range(len(clauses)))
    text = " and ".join(f"({condition})" for condition, _ in simplified) or "True"
    code, broken = compile(text, "conditions", "eval"), first_contradiction(clauses)
    far = [{names[0]: 10**9 + step} for step in range(24)] if names in (["a"], ["z"]) else []
    for sizes in everywhere + far:
        if (truth := hold(sizes)) is not None:
            assert eval(code, dict(sizes)) == truth, (clauses, text, sizes)
            assert broken is None or not hold(sizes, broken + 1), (clauses, sizes)


@seeded(80)
@given(RANDOMS)
def test_equal_products_agree_with_brute_force(rng):
    ways = []
    for name in "hw":
        length = f"(({name}+{rng.randint(-2, 3)})//{rng.randint(1, 3)})"
        k = rng.randint(1, 4)
        rounded = f"({k}*(({length}+{rng.choice([0, 0, 1, k - 1])})//{k}))"
        ways.append(rng.sample([length, rounded], 2))
    left, right = (f"{rng.choice([1, 1, 1, 1, 2, -1])}*{x}*{y}" for x, y in zip(*ways))
    least = rng.choice([1, 6])
    simplified = simplify([(eq(parse(left), parse(right)),), (ge(h, least),), (ge(w, least),)])
    got = " and ".join(f"({condition})" for condition, _ in simplified) or "True"
    same = compile(f"({got}) == ({left} == {right} and min(h, w) >= {least})", "both", "eval")
    assert all(eval(same, sizes) for sizes in grid("hw", 20)), (left, right, got)


@seeded(80)
@given(RANDOMS)
def test_searches_agree_with_brute_force(rng):
    names = rng.choice([["a"], ["z"], ["a", "b"], ["a", "k"]])
    clauses, hold = random_clauses(rng, names, linear=True)
    everywhere = grid(names, 150 if len(names) == 1 else 10)
    good = [sizes for sizes in everywhere if hold(sizes)]
    found = examples(clauses, names, 3)
    assert all(map(hold, found)), clauses
    assert found or not good, clauses
    start = rng.choice(everywhere)
    repairs = nearest(clauses, start)
    assert all(map(hold, repairs)), (clauses, start)
    if hold(start):
        assert repairs == []
    elif good:
        changes = [min(sum(s[name] != start[name] for name in names) for s in some) for some in (repairs, good)]
        assert changes[0] <= changes[1], (clauses, start)
        if len(names) == 1:
            below, above = ([s for s in good if (s[names[0]] > start[names[0]]) == up] for up in (False, True))
            assert all(sizes in repairs for sizes in below[-1:] + above[:1]), (clauses, start)
            assert found[0] == good[0]


@given(st.integers(2, 12), st.integers(1, 9), st.integers(-3, 9), st.sampled_from([eq, le]))
def test_a_product_with_a_factor_that_settles_is_solved(step, ceiling, scale, relate):
    n = symbol("n")
    relation = relate(n * minimum(ceiling, n // step), scale * n + step * (n // step))
    _, values = solve((relation,))
    holds = [x for x in range(1, 400) if relation.map(Substitution({"n": x})).decide()]
    assert list(takewhile(lambda x: x < 400, values.upward())) == holds
