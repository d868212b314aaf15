"""A module against an ONNX model that is written by hand to match it."""

import inspect
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest

import shapewise as sw

from support.models import model

torch = pytest.importorskip("torch")
nn = torch.nn

EXPORT = """(float[n,3] input) => (output) <float[3,3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9}, float[3] b = {1, 1, 1}> {
    product = Gemm<transB = 1>(input, w, b) wave = Sin(product) gated = Mul(wave, input) output = Tanh(gated) }"""


class Gate(nn.Module):
    def forward(self, hidden, x):
        wave = torch.sin(hidden)
        return wave.mul_(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gate, self.dropout = nn.Linear(3, 3), Gate(), nn.Dropout()
        self.linear.load_state_dict({"weight": torch.arange(1.0, 10).reshape(3, 3), "bias": torch.ones(3)})
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, scale=1):
        self.calls += 1
        self.last = x
        return self.dropout(self.gate(self.linear(x), x).tanh()) * scale


def test_a_module_equals_its_export_and_is_left_as_it_was():
    net, x, state = Net(), torch.ones(2, 3), torch.get_rng_state()
    assert sw.compare(net, model(EXPORT)).passed and sw.compare(model(EXPORT), net, inputs={"x": x}).passed
    assert not sw.compare(net, model(EXPORT), inputs={"input": x, "scale": 2}).passed
    assert net.training and net.dropout.training and net.calls == 0 and not hasattr(net, "last")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("module_is_a", [True, False])
def test_the_submodule_and_the_line_are_named(module_is_a):
    models = Net(), model(EXPORT.replace("Sin", "Cos"))
    found = sw.compare(*(models if module_is_a else models[::-1])).first_difference
    place = found.a if module_is_a else found.b
    assert (found.tensor, place.module, place.op_type, found.explains) == ("wave", "gate", "sin", "all")
    assert place.line == f"{__file__}:{inspect.getsourcelines(Gate.forward)[1] + 1}"


def test_a_wrong_weight_is_found_in_its_layer():
    found = sw.compare(Net(), model(EXPORT.replace("8, 9", "8, 9.1"))).first_difference
    assert (found.tensor, found.a.module, found.a.op_type) == ("product", "linear", "linear")


@dataclass
class Record:
    total: torch.Tensor
    rest: tuple


class Keywords(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, **inputs):
        return self.wrap(inputs["past.0.key"] + inputs["ids"], inputs["past.0.key"].exp())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda total, key: {"present.0.key": key, "total": total},
        lambda total, key: (total, None, [key]),
        lambda total, key: Record(total, (key,)),
        lambda total, key: OrderedDict(unused=total.sum(), first=total, second=key),
    ],
)
def test_keywords_with_dots_and_each_kind_of_result(wrap):
    text = """(int64[n] ids, float[n] "past.0.key") => (total, "present.0.key") {
        f = Cast<to = 1>(ids) total = Add("past.0.key", f) "present.0.key" = Exp("past.0.key") }"""
    assert sw.compare(Keywords(wrap), model(text)).passed
    assert sw.compare(Keywords(wrap), model(text.replace("Add", "Sub"))).first_difference.tensor == "total"


def test_a_module_that_raises_or_draws():
    result = sw.compare(nn.Linear(5, 3), model(EXPORT))
    assert (result.passed, result.refusal.model, result.first_difference) == (False, "A", None)
    noisy = Keywords(lambda total, key: torch.rand_like(total))
    with pytest.raises(sw.UsageError, match="draws output at random"):
        sw.compare(noisy, model('(float[n] ids, float[n] "past.0.key") => (y) { y = Sin(ids) }'))
    with pytest.raises(sw.UsageError, match="must be an ONNX model"):
        sw.compare(Net(), Net(), inputs={"x": np.ones((1, 3))})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [torch.jit.trace, lambda module, x: torch.export.export(module, x).module()])
def test_a_traced_or_exported_module_is_called_in_order(wrap):
    module, text = wrap(nn.Tanh(), (torch.ones(2, 3),)), "(float[2,3] x) => (y) { y = Tanh(x) }"
    assert sw.compare(module, model(text)).passed and not sw.compare(module, model(text.replace("Tanh", "Erf"))).passed


def test_a_module_has_noise_too():
    class Wave(nn.Module):
        def forward(self, x):
            return torch.sin(x * 2e4)

    text = "(float[n,64] x) => (y) <float k = {20000.002}> { p = Mul(x, k) y = Sin(p) }"
    assert sw.compare(Wave(), model(text)).passed and not sw.compare(Wave(), model(text.replace("Sin", "Cos"))).passed
