import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees


def einsum(equation, shapes):
    inputs = {f"x{at}": shape.replace("[]", "") for at, shape in enumerate(shapes.split())}
    declared = ", ".join(f"float{shape} {name}" for name, shape in inputs.items())
    return f'({declared}) => (y) {{ y = Einsum<equation="{equation}">({", ".join(inputs)}) }}'


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk->ik", "[A,B] [C,D]"),
        ("b i j, b j k -> b k i", "[A,2,3] [B,3,C]"),
        ("kj,ji", "[A,B] [B,C]"),
        ("ba", "[A,B]"),
        ("aB->Ba", "[A,B]"),
        ("ii->i", "[A,B]"),
        ("ii", "[A,A]"),
        ("...ii->...i", "[A,B,B]"),
        ("...ij,...jk", "[A,1,2,3] [B,C,3,4]"),
        ("i...j,j->...i", "[A,B,C,2] [2]"),
        ("...i,...i->...", "[1,A] [B,A]"),
        ("i,j->ij", "[A] [B]"),
        (",i->i", "[] [A]"),
        ("ij,jk,kl->il", "[A,B] [B,C] [C,D]"),
    ],
)
def test_shapes(equation, shapes):
    agrees(einsum(equation, shapes))


@pytest.mark.parametrize(
    ("equation", "shapes", "macs", "other"),
    [
        ("bij,bjk->bik", "[2,3,5] [2,5,7]", 2 * 3 * 5 * 7, 0),
        ("ij,jk,kl->il", "[2,3] [3,5] [5,7]", 2 * 3 * 5 + 2 * 5 * 7, 0),
        ("i,j->ij", "[3] [5]", 0, 15),
        ("ij->ji", "[3,5]", 0, 0),
        ("ij->i", "[3,5]", 0, 15),
        ("ii", "[4,4]", 0, 4),
        ("ij,jk->k", "[2,3] [3,5]", 3 * 5, 2 * 3),
        ("ij,jk->ik", "[2,1] [3,5]", 0, 3 * 5 + 2 * 5),
        ("i,i,i->", "[4] [4] [4]", 4, 4),
    ],
)
def test_cost(equation, shapes, macs, other):
    analysis = sw.analyze(model(einsum(equation, shapes)))
    assert (analysis.macs, analysis.flops) == (macs, 2 * macs + other)


@pytest.mark.parametrize("equation", ["ij,jk", "ijk", "i", "ij->k", "ij->ii", "i1", "i..j", "...ijk"])
def test_bad_equations(equation):
    with pytest.raises(sw.ShapeError):
        sw.analyze(model(einsum(equation, "[2,3]")))
