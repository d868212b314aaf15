"""The inputs that `bench` makes up."""

from fractions import Fraction

import numpy as np
import pytest

import shapewise as sw
from shapewise.runtime.typical import row_lengths, typical_inputs

from support.models import model

EMBEDDING = """(int64[b,s] input_ids, int64[b,s] token_type_ids, int64[b,s] position_ids, float[b,p,1] past,
    bool[1] cached) => (y, present) <int64[2] many = {50, 1}, int64[2] one = {1, 1}, int64[2] few = {12, 1}> {
    words = ConstantOfShape(many) types = ConstantOfShape(one) places = ConstantOfShape(few)
    w = Gather(words, input_ids) t = Gather(types, token_type_ids) q = Gather(places, position_ids)
    x = Sum(w, t, q) present = Concat<axis = 1>(past, x) y = Relu(present) }"""
ROLES = {"input_ids": "tokens", "position_ids": "positions", "p": "past"}


def made_up(text, roles, padding=None, **sizes):
    sized = sw.analyze(model(text), roles=roles).at(sizes).inner
    return {name: each.array for name, each in typical_inputs(sized, sized.roles, {}, padding).items()}


def test_ids_and_positions_are_valid():
    feeds = made_up(EMBEDDING, ROLES, b=100, s=3, p=4)
    assert 4 <= feeds["input_ids"].min() < 10 < 40 < feeds["input_ids"].max() < 50
    assert not feeds["token_type_ids"].any()
    assert feeds["position_ids"].tolist() == [[4, 5, 6]] * 100
    assert feeds["cached"].all() and not made_up(EMBEDDING, ROLES, b=1, s=3, p=0)["cached"].any()


def test_positions_beyond_their_table_are_refused():
    with pytest.raises(sw.ShapeError, match="Gather"):
        sw.bench(sw.analyze(model(EMBEDDING), roles=ROLES), at={"b": 1, "s": 3, "p": 10})


@pytest.mark.parametrize("rows", [1, 2, 3, 16])
@pytest.mark.parametrize("length", [1, 2, 7, 128])
@pytest.mark.parametrize("percent", [0, 1, 25, 50, 75, 99])
def test_rows_hold_the_share(rows, length, percent):
    lengths, real = row_lengths(rows, length, Fraction(percent, 100)), rows * length * (100 - percent) / 100
    assert len(lengths) == rows and 1 <= min(lengths) <= max(lengths) <= length
    assert abs(sum(lengths) - max(real, rows)) <= 0.5
    assert max(lengths) == length or real < length + rows - 1


def test_rows_are_uneven():
    assert len(set(row_lengths(16, 128, Fraction(1, 2)))) == 16


@pytest.mark.parametrize(
    ("dtype", "role", "real", "padded"),
    [("int64", "0", 1, 0), ("bool", "1", False, True), ("float", "-inf", 0, np.finfo(np.float32).min)],
)
def test_a_mask_is_padded_with_its_own_value(dtype, role, real, padded):
    text, roles = f"({dtype}[b,s] m) => (y) {{ y = Identity(m) }}", {"m": f"mask:{role}"}
    assert made_up(text, roles, b=2, s=4)["m"].tolist() == [[real] * 4] * 2
    assert made_up(text, roles, Fraction(1, 4), b=2, s=4)["m"].tolist() == [[real] * 4, [real, real, padded, padded]]


def test_after_a_past_the_padding_is_on_the_left():
    text = "(int64[b,t] m, float[b,p] past) => (y) { y = Identity(m) }"
    mask = made_up(text, {"m": "mask:0", "p": "past"}, Fraction(1, 4), b=2, t=4, p=3)["m"]
    assert mask.tolist() == [[1, 1, 1, 1], [0, 0, 1, 1]]


def test_a_mask_is_padded_along_its_keys():
    roles, rows = {"m": "mask:0", "b": "batch", "s": "sequence"}, np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    for shape, expected in ("s,b", rows.T), ("b,1,s,s", np.broadcast_to(rows[:, None, None], (2, 1, 4, 4))):
        mask = made_up(f"(int64[{shape}] m) => (y) {{ y = Identity(m) }}", roles, Fraction(1, 4), b=2, s=4)["m"]
        assert mask.tolist() == expected.tolist()
