"""The algebra against Python's integers, fractions and sympy."""

import copy
import math
import pickle
from fractions import Fraction

import pytest
from hypothesis import given

from shapewise.dims import Dim, Ratio, Relation, Substitution, at_least, equal, exact_quotient, parse
from shapewise.dims.expr.core import bounds

from .trees import RANDOMS, SYMBOLS, A, formula_and_tree, plain, points, seeded


def defined(rng, *trees, count=12):
    """(sizes, the trees' values) at points where none divides by zero."""
    for sizes in points(rng, count):
        values = [plain(tree, sizes) for tree in trees]
        if None not in values:
            yield sizes, *values


@seeded(400)
@given(RANDOMS)
def test_a_formula_and_its_text_equal_plain_arithmetic(rng):
    size, tree = formula_and_tree(rng)
    low, high = bounds(size)
    for sizes, value in defined(rng, tree):
        assert Substitution(sizes)(size) == value, tree
        assert eval(str(size), dict(sizes)) == value, tree
        assert low <= value <= high, tree


@seeded(400)
@given(RANDOMS)
def test_text_pickles_and_copies_give_the_same_object(rng):
    size, tree = formula_and_tree(rng, 5)
    for again in (parse(str(size), SYMBOLS), pickle.loads(pickle.dumps(size)), copy.deepcopy(size)):
        assert again is size if isinstance(size, Dim) else again == size, tree


@seeded(100)
@given(RANDOMS)
def test_substituting_in_two_steps_equals_plain_arithmetic(rng):
    size, tree = formula_and_tree(rng)
    for sizes, value in defined(rng, tree, count=4):
        first = {name: n for name, n in sizes.items() if rng.random() < 0.5}
        assert Substitution(sizes)(Substitution(first)(size)) == value, tree


@seeded(400)
@given(RANDOMS)
def test_the_prover_claims_no_falsehood(rng):
    (x, left), (y, right) = formula_and_tree(rng, 3), formula_and_tree(rng, 2)
    rows = list(defined(rng, left, right, count=30))
    # The claims most likely to be wrong lie just past the smallest and the largest gap.
    gaps = [p - q for _, p, q in rows] or [0]
    for shift in {0, min(gaps) + 1, max(gaps)}:
        ordered, same = at_least(x, y + shift), equal(x, y + shift)
        for gap in gaps[: len(rows)]:
            assert ordered in (None, gap >= shift), (left, right, shift)
            assert same in (None, gap == shift), (left, right, shift)


@seeded(100)
@given(RANDOMS)
def test_an_indicator_is_one_where_the_relation_holds(rng):
    (x, left), (y, right) = formula_and_tree(rng, 2), formula_and_tree(rng, 2)
    for sizes, p, q in defined(rng, left, right, count=6):
        put = Substitution(sizes)
        for sign, truth in {"==": p == q, "!=": p != q, "<=": p <= q}.items():
            relation = Relation(x, sign, y)
            assert put(relation.indicator()) == truth == eval(str(relation), dict(sizes))
            assert put(relation.negated().indicator()) == (not truth)


@seeded(100)
@given(RANDOMS)
def test_an_exact_quotient_undoes_a_product(rng):
    (x, _), (y, _) = formula_and_tree(rng, 3), formula_and_tree(rng, 3)
    assert exact_quotient(x * y, y) == (None if y == 0 else x)


@seeded(100)
@given(RANDOMS)
def test_ratios_equal_fractions(rng):
    (x, left), (y, right) = formula_and_tree(rng, 2), formula_and_tree(rng, 2)
    below = [rng.choice([1, 2, 4, 10, A, 2 * A + 1]) for _ in range(2)]
    r, s = Ratio.reduced(x, below[0]), Ratio.reduced(y, below[1])
    for sizes, top, other in defined(rng, left, right, count=4):
        put = Substitution(sizes)
        f, g = Fraction(top, put(below[0])), Fraction(other, put(below[1]))
        cases = [
            (r + s, f + g),
            (r - s, f - g),
            (r * s, f * g),
            (r.maximum(s), max(f, g)),
            (r.minimum(s), min(f, g)),
        ]
        if (quotient := r.divided_by(s)) is not None:
            cases.append((quotient, f / g))
        for ratio, value in cases:
            assert put(ratio.denominator) > 0
            assert Fraction(put(ratio.numerator), put(ratio.denominator)) == value
            rounded = [put(way) for way in (ratio.floor(), ratio.ceil(), ratio.truncated(), ratio.rounded())]
            assert rounded == [math.floor(value), math.ceil(value), math.trunc(value), round(value)]


@seeded(30)
@given(RANDOMS)
def test_sympy_agrees(rng):
    sympy = pytest.importorskip("sympy")
    size, tree = formula_and_tree(rng, 3)
    if isinstance(size, Dim):
        exported = size.to_sympy()
        for sizes, value in defined(rng, tree, count=3):
            assert exported.xreplace({s: sympy.Integer(sizes[s.name]) for s in exported.free_symbols}) == value
