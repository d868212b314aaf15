"""Random expression trees, read once as plain integer arithmetic and once as formulas."""

import operator
from itertools import product

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from shapewise.dims import Relation, ceil_divide, maximum, minimum, symbol

A = symbol("a")
SYMBOLS = {
    "a": A,
    "b": symbol("b"),
    "z": symbol("z", 0),
    "u": symbol("u", 0, 2 * A),
    "k": symbol("k", 2, 9),
}
_SHARED = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}
_PLAIN = {**_SHARED, "max": max, "min": min, "ceil": lambda x, y: x // y + (x % y != 0)}
_SYMBOLIC = {**_SHARED, "max": maximum, "min": minimum, "ceil": ceil_divide}
_COMPARE = {"==": operator.eq, "!=": operator.ne, "<=": operator.le}


def seeded(count):
    """Repeatable settings. With `--hypothesis-profile` naming a larger budget, the runs grow in step."""
    scale = settings().max_examples / 100
    return settings(
        max_examples=int(count * scale),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def grow(rng, names, depth, linear=False):
    """A name, a number or (operation, left, right). A linear tree scales and divides by numbers only."""
    if depth == 0 or rng.random() < 0.12:
        return rng.choice(names) if rng.random() < 0.72 else rng.randint(-6, 14)
    sign = rng.choice(["+", "+", "-", "-", "*", "*", "//", "//", "%", "ceil", "max", "min"])
    left = grow(rng, names, depth - 1, linear)
    if sign in ("*", "//", "%", "ceil") and (linear or rng.random() < 0.65):
        return sign, left, rng.choice([2, 2, 2, 3, 4, 4, 6, 8, -1, -2, -3])
    return sign, left, grow(rng, names, rng.randrange(depth), linear)


# Drawing a seed rather than each node makes an example many times cheaper.
RANDOMS = st.randoms(use_true_random=True)


def _fold(tree, leaves, operations):
    if isinstance(tree, tuple):
        return operations[tree[0]](_fold(tree[1], leaves, operations), _fold(tree[2], leaves, operations))
    return leaves[tree] if isinstance(tree, str) else tree


def plain(tree, sizes):
    """Its value by Python's own arithmetic, or None where it divides by zero."""
    try:
        return _fold(tree, sizes, _PLAIN)
    except ZeroDivisionError:
        return None


def symbolic(tree):
    return _fold(tree, SYMBOLS, _SYMBOLIC)


def formula_and_tree(rng, depth=4):
    while True:
        tree = grow(rng, rng.sample(list(SYMBOLS), rng.randint(1, 3)), depth)
        try:
            return symbolic(tree), tree
        except ZeroDivisionError:
            continue


def points(rng, count=12):
    """Sizes within the symbols' ranges, often at their ends."""
    for _ in range(count):
        top = rng.choice([1, 3, 12, 12, 100, 10**12])
        a = rng.randint(1, top)
        u = rng.choice([0, 2 * a, rng.randint(0, 2 * a)])
        yield {"a": a, "b": rng.randint(1, top), "z": rng.randint(0, top), "u": u, "k": rng.randint(2, 9)}


def grid(names, top):
    """Every assignment up to `top` that is within the symbols' ranges."""
    ranges = {"z": range(top + 1), "u": range(top + 1), "k": range(2, 10)}
    every = (dict(zip(names, row)) for row in product(*(ranges.get(n, range(1, top + 1)) for n in names)))
    return [sizes for sizes in every if "u" not in sizes or sizes["u"] <= 2 * sizes["a"]]


def random_clauses(rng, names, linear):
    """Clauses, and a function that says by plain arithmetic whether the first few hold (None: undefined)."""
    trees, clauses = [], []
    while len(trees) < 1 or (len(trees) < 5 and rng.random() < 0.6):
        clause = [
            (
                grow(rng, names, rng.randint(0, 3), linear),
                rng.choice(["==", "!=", "<=", "<="]),
                grow(rng, names, rng.randint(0, 2), linear),
            )
            for _ in range(rng.choice([1, 1, 2, 3]))
        ]
        try:
            clauses.append(tuple(Relation(symbolic(x), sign, symbolic(y)) for x, sign, y in clause))
        except ZeroDivisionError:
            continue
        trees.append(clause)

    def hold(sizes, count=None):
        rows = [[(plain(x, sizes), sign, plain(y, sizes)) for x, sign, y in clause] for clause in trees]
        if any(None in relation for row in rows for relation in row):
            return None
        return all(any(_COMPARE[sign](x, y) for x, sign, y in row) for row in rows[:count])

    return clauses, hold
