"""What a Dim promises: its identities, its text, its errors and its limits."""

import copy
import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shapewise.dims import Dim, at_least, ceil_divide, maximum, minimum, parse, product, symbol, total
from shapewise.dims.expr.atoms import MAX_NESTING
from shapewise.errors import LimitError, UndecidedError, UsageError

x, y, q = symbol("x"), symbol("y"), symbol("q")


def test_the_identities_of_floor_division():
    assert (4 * q + x) // 4 is q + x // 4
    assert (x // 3 + 1) // 5 is (x + 3) // 15
    assert (6 * x + 7) // 12 is (x + 1) // 2
    assert ceil_divide(x, 8) is (x + 7) // 8
    assert x % 8 is x - 8 * (x // 8)
    assert minimum(x, y) // 4 is minimum(x // 4, y // 4)
    assert 4 * (x // 4) != x
    assert 4 * (8 * x // 4) is 8 * x


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (symbol("seq") ** 2 * symbol("d_head") * symbol("batch") * 2, "2*batch*d_head*seq*seq"),
        (ceil_divide(symbol("height"), 32), "(height+31)//32"),
        (maximum(y, x), "max(x,y)"),
        (y - x, "y-x"),
        (2 * symbol("n-mels"), "2*`n-mels`"),
        (symbol("n-mels"), "n-mels"),
        (symbol("past.0.key") + 1, "past.0.key+1"),
        (symbol("x²") + 1, "`x²`+1"),
    ],
)
def test_text(size, text):
    assert str(size) == text


def test_two_hundred_strided_convolutions_stay_short():
    size, value = x, 2**210 + 12345
    for layer in range(200):
        pad, kernel = [(1, 3), (0, 3), (3, 7)][layer % 3]
        size, value = ((n + 2 * pad - kernel) // 2 + 1 for n in (size, value))
    assert str(size).count("x") == str(size).count("//") == 1
    assert size.at(x=2**210 + 12345) == value


def test_comparisons_answer_where_they_can():
    assert x + y > x >= 1
    assert x // 2 < x
    assert x % 8 <= 7
    assert not x * y < x


@pytest.mark.parametrize("ask", [lambda d: d < 100, lambda d: d >= 100, int, bool, float, range])
def test_an_open_question_names_its_symbols(ask):
    with pytest.raises(UndecidedError, match="depends on x, y"):
        ask(x * y)


@pytest.mark.parametrize(
    ("size", "sizes", "message"),
    [
        (maximum(x, 1) + 1, {"x": 0}, "only for x >= 1"),
        (x + 1, {"x": y - 1}, "only for x >= 1"),
        (x + 1, {"x": 2.5}, "must be an integer"),
        (x + 1, {"x": "3"}, "must be an integer"),
        (x + 1, {"x": True}, "must be an integer"),
        (symbol("u", 0, x) + 1, {"x": 3, "u": 4}, "only for u <= 3"),
        (x // (y - 1), {"y": 1}, "divides by zero"),
    ],
)
def test_at_refuses_what_would_give_a_wrong_number(size, sizes, message):
    with pytest.raises(UsageError, match=message):
        size.at(sizes)


def test_at_takes_some_symbols_formulas_and_numpy_integers():
    assert (x * y).at(x=np.int64(3), other=5) is 3 * y
    assert (x - y).at(x=y, y=x) is y - x
    assert (symbol("z", 0) + 2).at(z=0) == 2


def test_a_ceiling_follows_a_substitution():
    found = symbol("found", 0, x)
    assert at_least(x, found)
    assert at_least(x, found.at(x=2 * x)) is None
    assert at_least(5, found.at(x=5))


def test_numpy_integers_never_overflow_inside_a_formula():
    big = np.int64(2**62)
    assert product([x, big, big]).at(x=1) == 2**124
    assert total([x, big, big]).at(x=1) == 2**63 + 1
    assert (maximum(x, big) * 4).at(x=1) == 2**64


def test_threads_build_the_same_objects():
    def build(_):
        t = symbol("threaded")
        return [maximum((t + n) // 7, y) * (t + n) for n in range(150)]

    with ThreadPoolExecutor(6) as pool:
        first, *others = pool.map(build, range(6))
    assert all(a is b for other in others for a, b in zip(first, other))


@pytest.mark.parametrize(
    "step",
    [lambda d, n: (3 * d + 1) // 2, lambda d, n: (minimum if n % 2 else maximum)(d + 1, symbol(f"s{n}"))],
)
def test_the_deepest_formula_works_and_one_more_is_refused(step):
    size = x
    for level in range(MAX_NESTING):
        size = step(size, level)
    assert parse(str(size)) is size
    assert pickle.loads(pickle.dumps(size)) is copy.deepcopy(size) is size
    assert size.at(dict.fromkeys(size.symbols, 1)) >= 1
    assert at_least(size, x // 2 - y) in (True, None)
    with pytest.raises(LimitError, match="levels deep"):
        step(size, MAX_NESTING)


def test_a_long_chain_of_ceilings_needs_no_recursion():
    size = x
    for n in range(400):
        size = symbol(f"u{n}", 0, size)
    assert pickle.loads(pickle.dumps(size)) is size
    assert size.at(x=7) <= 7


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_names_one_public_function_and_holds_plain_data(protocol):
    size = maximum(x, 2 * y) * ((symbol("found", 0, x * y) + 3) // 4) - minimum(x, symbol("none", 0, 0) + y) + 7
    pickled = pickle.dumps(size, protocol)
    assert pickle.loads(pickled) is size
    codes = [(code.name, argument) for code, argument, _ in pickletools.genops(pickled)]
    calls = {"GLOBAL", "STACK_GLOBAL", "REDUCE", "BUILD", "INST", "OBJ", "NEWOBJ", "NEWOBJ_EX"}
    assert [name for name, _ in codes if name in calls] == ["STACK_GLOBAL" if protocol >= 4 else "GLOBAL", "REDUCE"]
    words = [word for _, argument in codes if isinstance(argument, str) for word in argument.split()]
    assert words[:2] == ["shapewise", "unpickle_dim"]


def test_other_limits():
    wide = total(symbol(f"s{n}") for n in range(300))
    with pytest.raises(LimitError, match="terms"):
        wide * wide
    with pytest.raises(LimitError, match="multiply more than"):
        x ** (10**9)
    with pytest.raises(LimitError, match="digits"):
        str(x * 10**5000)
    with pytest.raises(LimitError, match="characters"):
        symbol("n" * 200_000) // 2


def test_dim_reads_a_formula():
    assert Dim("2*x") is 2 * x
    assert Dim("6//2") == 3
