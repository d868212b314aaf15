import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@pytest.mark.parametrize("opset", [7, 14, 22])
@pytest.mark.parametrize(("direction", "ways"), [("reverse", 1), ("bidirectional", 2)])
@pytest.mark.parametrize("cell", GATES)
def test_cells(cell, direction, ways, opset):
    rows, outputs = GATES[cell] * 4, "y, h, c" if cell == "LSTM" else "y, h"
    analysis = agrees(
        f"""(float[T,B,F] x, float[{ways},{rows},3] w, float[{ways},{rows},4] r, float[{ways},{2 * rows}] b,
             float[{ways},N,4] first) => (y) {{
            {outputs} = {cell}<hidden_size=4, direction="{direction}">(x, w, r, b, "", first) }}""",
        [
            {"T": 5, "B": 2, "F": 3, "N": 2},
            {"T": 1, "B": 1, "F": 3, "N": 1},
            {"T": 5, "B": 2, "F": 2, "N": 2},
            {"T": 5, "B": 2, "F": 3, "N": 1},
        ],
        opset=opset,
    ).at(T=5, B=2, F=3, N=2)
    assert analysis.macs == ways * 5 * 2 * (3 + 4) * rows
    assert analysis.flops == 2 * analysis.macs


def test_no_length_exceeds_the_sequence():
    agrees(
        """(float[T,B,3] x, float[1,12,3] w, float[1,12,4] r) => (h) {
            n = Constant<value = int32[2] {3,1}>() "", h = GRU<hidden_size=4>(x, w, r, "", n) }"""
    )


def test_batch_first():
    text = """(float[2,5,3] x, float[1,16,3] w, float[1,16,4] r) => (y) { y, h, c = LSTM<layout=1>(x, w, r) }"""
    analysis = sw.analyze(model(text))
    assert [analysis.shape(name) for name in "yhc"] == [(2, 5, 1, 4), (2, 1, 4), (2, 1, 4)]


def test_quantised_weights_are_transposed():
    analysis = agrees(
        """(float[T,B,3] x, int8[1,3,16] w, int8[1,4,16] r, float[1] s, int8[1] z) => (y) {
            y, h, c = com.microsoft.DynamicQuantizeLSTM<hidden_size=4>(x, w, r, "", "", "", "", "", s, z, s, z) }"""
    )
    assert analysis.at(T=5, B=2).macs == 5 * 2 * 7 * 16
