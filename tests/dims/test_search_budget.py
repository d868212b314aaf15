from shapewise.dims import eq, maximum, nearest, symbol
from shapewise.dims.solver import search


def test_hopeless_choices_of_symbols_share_one_budget(monkeypatch):
    steps, consequences = [], search.consequences
    monkeypatch.setattr(search, "consequences", lambda clauses: steps.append(1) or consequences(clauses))
    a, b, c = map(symbol, "abc")
    size = (4 * b + 2) * maximum(0, a * c - 2)
    found = nearest([(eq(size % 23, 0),), (eq(size // 23, 10),)], {"a": 3, "b": 4, "c": 4})
    assert {(4 * at["b"] + 2) * (at["a"] * at["c"] - 2) for at in found} == {230}
    assert len(steps) <= 2001
