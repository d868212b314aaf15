import pytest

import shapewise as sw

from support.models import model


@pytest.mark.parametrize(("unit", "activation"), [("GeGLU", "Gelu"), ("SwiGLU", "Swish")])
def test_a_unit_costs_what_its_parts_do_and_does_not_broadcast(unit, activation):
    inputs = "(float[N,4] a, float[M,4] b) => (y)"
    fused = sw.analyze(model(f"{inputs} {{ y = {unit}(a, b) }}", 29))
    apart = sw.analyze(model(f"{inputs} {{ g = {activation}(a) y = Mul(g, b) }}", 29))
    assert fused.at(N=3, M=3).shape("y") == (3, 4)
    assert fused.at(N=3, M=3).flops == apart.at(N=3, M=3).flops
    with pytest.raises(sw.ShapeError):
        fused.at(N=3, M=1)
