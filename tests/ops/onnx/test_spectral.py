import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees

NUMBERS = "two = Constant<value_int=2>() four = Constant<value_int=4>() zero = Constant<value_int=0>()"


@pytest.mark.parametrize(
    ("inputs", "call", "opset"),
    [
        ("float[A,B,C,1] x", "DFT<onesided=1>(x)", 17),
        ("float[A,B,C,1] x", "DFT<onesided=1>(x)", 20),
        ("float[A,B,C] x", "DFT(x)", 20),
        ("float[A,B,C] x", "DFT<onesided=1>(x)", 20),
        ("float[A,B,C,2] x", "DFT<axis=2, inverse=1>(x, four)", 17),
        ("float[A,B,2] x", "DFT(x, four, zero)", 20),
        ("float[A,B,2] x", "DFT<inverse=1, onesided=1>(x)", 20),
        ("float[A,B,2] x", "DFT<inverse=1, onesided=1>(x, four)", 20),
        ("float[A,B] x", "DFT(x)", 20),
        ("float[A,B,1] x, float[W] w", "STFT(x, two, w)", 17),
        ("float[A,B,1] x, float[4] w", "STFT(x, two, w, four)", 17),
        ("float[A,B,C] x", 'STFT<onesided=0>(x, two, "", four)', 17),
        ("float[A,B,C] x", 'STFT(x, two, "", four)', 17),
        ("float[A,B] x", 'STFT(x, two, "", four)', 17),
    ],
)
def test_transforms(inputs, call, opset):
    agrees(f"({inputs}) => (y) {{ {NUMBERS} y = {call} }}", opset=opset)


@pytest.mark.parametrize("call", ["HannWindow(n)", "HammingWindow<output_datatype=11>(n)", "BlackmanWindow(n)"])
def test_windows(call):
    agrees(f"(float[N] x) => (y) {{ n = Size(x) y = {call} }}")


def test_mel_weights():
    agrees(
        """(float[M] bands, float[N] frame) => (y) {
            m = Size(bands) n = Size(frame) rate = Constant<value_int=8000>()
            low = Constant<value_float=0.0>() high = Constant<value_float=3000.0>()
            y = MelWeightMatrix(m, n, rate, low, high) }""",
        [{"M": 3, "N": 16}, {"M": 8, "N": 33}],
    )


@pytest.mark.parametrize(("length", "stages"), [(1, 0), (8, 3), (9, 4), (1024, 10)])
def test_cost_of_a_transform(length, stages):
    analysis = sw.analyze(model("(float[3,N,2] x) => (y) { y = DFT(x) }"))
    assert analysis.at(N=length).flops == 3 * 5 * length * stages


def test_without_a_window_or_a_length_the_signal_is_one_frame():
    assert sw.analyze(model(f"(float[3,8,1] x) => (y) {{ {NUMBERS} y = STFT(x, two) }}")).shape("y") == (3, 1, 5, 2)


def test_cost_of_frames():
    analysis = sw.analyze(model(f"(float[1,20,1] x, float[8] w) => (y) {{ {NUMBERS} y = STFT(x, four, w) }}"))
    assert analysis.flops == 4 * (5 * 8 * 3 + 8)


def test_real_transforms_and_complex_products():
    analysis = sw.analyze(
        model(
            """(float[3,8] x, float[5,2] h) => (y) {
                f = com.microsoft.Rfft(x) p = com.microsoft.ComplexMul(f, h) y = com.microsoft.Irfft(p) }"""
        )
    )
    assert [analysis.shape(name) for name in "fpy"] == [(3, 5, 2), (3, 5, 2), (3, 8)]
    assert analysis.flops == 2 * 3 * 5 * 8 * 3 + 6 * 3 * 5
