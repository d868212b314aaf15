"""The solver's work grows in proportion to the symbols. It is counted in clauses that get sizes put in."""

import pytest

from shapewise.dims import Condition, Substitution, eq, examples, first_contradiction, ge, le, ne, symbol
from shapewise.dims.expr.order import never_negative
from shapewise.dims.solver.groups import Groups
from shapewise.dims.solver.relations import Relation
from shapewise.dims.solver.ties import Ties

a, b, c, d = map(symbol, "abcd")
FAMILIES = {
    "apart": lambda x, _: (eq(x % 3, 0),),
    "equal": lambda x, before: (eq(x, before),),
    "rising": lambda x, before: (le(before + 1, x),),
    "broadcast": lambda x, before: (eq(x, before), eq(x, 1), eq(before, 1)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_examples_take_work_in_proportion(family, monkeypatch):
    calls, original = [], Relation.map
    monkeypatch.setattr(Relation, "map", lambda *arguments: calls.append(None) or original(*arguments))

    def work(count):
        symbols = [symbol(f"{family}{count}_{at}") for at in range(count)]
        clauses = list(map(FAMILIES[family], symbols[1:], symbols))
        calls.clear()
        found = examples(clauses, list(map(str, symbols)), 2)
        done = len(calls)
        assert len(found) == 2
        assert all(Condition(clause).map(Substitution(sizes)).decide() for clause in clauses for sizes in found)
        return done

    assert work(100) < 15 * work(10)


def test_a_first_choice_that_fails_later_is_searched_again():
    symbols = [symbol(f"n{at}") for at in range(10)]
    clauses = [*((eq(x, before),) for x, before in zip(symbols[1:], symbols)), (ge(symbols[-1], 9),)]
    assert examples(clauses, list(map(str, symbols)), 1) == [dict.fromkeys(map(str, symbols), 9)]


def test_symbols_in_different_groups_get_different_sizes():
    _, varied = examples([(eq(a % 2, 0),), (eq(b % 2, 0),)], "abc", 2)
    assert len(set(varied.values())) == 3


def test_a_later_clause_joins_two_groups():
    clauses = [(le(a, 8),), (le(c, b),), (le(d, 2),), (ne(a, c),)]
    groups = Groups(clauses)
    assert groups.of("b") == ({"a", "b", "c"}, [clauses[0], clauses[1], clauses[3]])
    assert groups.around("de") == ({"d", "e"}, [clauses[2]])


def test_a_tie_reaches_the_earlier_ones():
    ties = Ties({"a": 12 // (b - 1)})
    assert ties.add("b", c + d) and ties.add("c", 3)
    assert ties.sizes == {"a": 12 // (d + 2), "b": d + 3, "c": 3}
    assert not ties.add("d", -2) and not ties.add("c", 4)
    assert ties.put(b + c) == d + 6


def test_a_contradiction_is_found_through_later_ties():
    assert first_contradiction([(le(a + d, 5),), (eq(a, b),), (eq(b, c + 4),)]) == 2


def test_bounds_decide_a_sum_only_where_its_symbols_are_independent():
    assert not never_negative(symbol("u", 0, 9) - symbol("v", 0, 9) + 8)
    assert never_negative(a - symbol("v", 0, a))
