"""Operators and recurrent layers in a step of training: one formula for all sizes, held against real steps."""

import pytest

import shapewise as sw
from shapewise.dims import Substitution, symbols_of

torch = pytest.importorskip("torch", reason="these tests need torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from support.flop_formulas import FORMULAS  # noqa: E402
from support.training import real_step  # noqa: E402

nn, F, ones = torch.nn, torch.nn.functional, torch.ones
SIGNALS, IMAGES, SEQUENCES = ("batch", 4, "n"), ("batch", 4, "n", 6), ("n", "batch", 8)
SIZES = {"batch": 19, "n": 25}  # past the batch at which torch would choose another convolution


class Step(nn.Module):
    """The function's input requires a gradient, unless `is_first`."""

    def __init__(self, function, layer=None, *, is_first=False):
        super().__init__()
        self.function, self.layer = function, layer
        self.scale = nn.Parameter(ones(()), requires_grad=not is_first)

    def forward(self, x):
        y = self.function(self.layer, x * self.scale)
        return (y * y).sum()


def assert_true_to_a_real_step(module, shape, autocast=None):
    """The first trace's own formulas are evaluated, so a size that it fixed would show."""
    a = sw.analyze(module, {"x": shape}, train=sw.Training("sgd", autocast=autocast))
    assert a.gaps == ()
    assert set(symbols_of(a.peak_memory)) == set(SIZES)
    real = real_step(module, {"x": shape}, SIZES, "sgd", autocast=autocast and torch.bfloat16, formulas=FORMULAS)
    put = Substitution(SIZES)
    assert put(a.macs) == real.macs
    assert a.weight_bytes + put(a.peak_memory) == pytest.approx(real.memory, rel=0.02)
    return a


def called(layer, x):
    return layer(x)


def attention(_, x):
    return F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True)


def alignment(_, x):
    length, batch, _ = x.shape
    targets = ones(batch, 2, dtype=torch.int64)
    return F.ctc_loss(x.log_softmax(2), targets, torch.full([batch], length), torch.full([batch], 2))


def added_to(_, x):
    loss = F.mse_loss(x, x.detach())
    loss += F.binary_cross_entropy(x, x.detach())
    return loss


OPERATORS = {
    "grouped convolution": (called, nn.Conv2d(4, 6, 3, 2, 1, groups=2), IMAGES),
    "transposed convolution": (called, nn.ConvTranspose1d(4, 6, 4, 2, 1, 1, groups=2, dilation=2), SIGNALS),
    "frozen convolution": (called, nn.Conv1d(4, 6, 4, padding="same").requires_grad_(False), SIGNALS),
    "batch norm": (called, nn.Sequential(nn.BatchNorm2d(4), nn.Hardswish(inplace=True), nn.ReLU()), IMAGES),
    "attention": (attention, None, IMAGES),
    "resizing": (lambda _, x: F.interpolate(F.interpolate(x, None, 1.5), x.shape[2:], mode="bilinear"), None, IMAGES),
    "max_pool1d": (lambda _, x: F.max_pool1d(x, 2), None, SIGNALS),
    "a pool over all the steps": (lambda _, x: F.max_pool1d(x, x.shape[2]), None, SIGNALS),
    "an average over all the steps": (lambda _, x: F.avg_pool1d(input=x, kernel_size=x.shape[2]), None, SIGNALS),
    "a whole slice": (lambda _, x: x[:, 1:, :], None, SIGNALS),
    "linspace": (lambda _, x: x * torch.linspace(0, 1, x.shape[2]), None, SIGNALS),
    "reduced losses": (added_to, None, SIGNALS),
    "ctc_loss": (alignment, None, SEQUENCES),
    "a distribution": (lambda _, x: torch.distributions.Normal(x, x.exp()).log_prob(x), None, SIGNALS),
    "cell": (lambda cell, x: cell(x.flatten(0, 1)), nn.GRUCell(8, 16), SEQUENCES),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_keeps_its_sizes_symbolic(name):
    function, layer, shape = OPERATORS[name]
    assert_true_to_a_real_step(Step(function, layer), shape)


def test_the_gradient_of_a_grouped_weight_costs_as_much_as_the_convolution():
    module, inputs = Step(called, nn.Conv1d(4, 6, 3, groups=2), is_first=True), {"x": (5, 4, 9)}
    forward = (5 * 6 * 7) * (2 * 3)
    assert sw.analyze(module, inputs, train="sgd").macs == 2 * forward
    assert real_step(module, inputs, {}).macs == 3 * forward  # torch's counter takes it once for each group


def test_a_convolution_refuses_what_torch_does():
    with pytest.raises(sw.ShapewiseError, match="channel"):
        sw.analyze(Step(called, nn.Conv1d(5, 6, 3)), {"x": SIGNALS}, train="sgd")
    with pytest.raises(sw.ShapewiseError, match="larger than its padded input"):
        sw.analyze(Step(called, nn.Conv1d(4, 6, 3)), {"x": ("batch", 4, 2)}, train="sgd")


def output(layer, x):
    return layer(x)[0]


def packed(layer, x):
    sequences = nn.utils.rnn.pack_padded_sequence(x, torch.full([x.shape[1]], x.shape[0]), enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(layer(sequences)[0])[0]


RECURRENT = {
    "LSTM": Step(output, nn.LSTM(8, 64, 2, dropout=0.1, bidirectional=True, batch_first=True)),
    "LSTM without biases": Step(lambda layer, x: layer(x)[1][0], nn.LSTM(8, 20, bias=False), is_first=True),
    "projection": Step(output, nn.LSTM(8, 16, proj_size=4)),
    "GRU": Step(output, nn.GRU(8, 16, 2, dropout=0.1), is_first=True),
    "frozen GRU": Step(output, nn.GRU(8, 16).requires_grad_(False)),
    "initial state": Step(lambda layer, x: layer(x, layer(x)[1])[0], nn.GRU(8, 8)),
    "checkpointed": Step(lambda layer, x: checkpoint(layer, x, use_reentrant=False)[0], nn.GRU(8, 8)),
    "RNN": Step(output, nn.RNN(8, 16, bidirectional=True)),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_is_a_formula_in_its_length(name):
    assert assert_true_to_a_real_step(RECURRENT[name], SEQUENCES).assumptions == ()


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_recurrent_loop_under_autocast(is_trained):
    """A frozen weight is cast anew at each step."""
    assert_true_to_a_real_step(Step(output, nn.GRU(8, 16).requires_grad_(is_trained)), SEQUENCES, "bfloat16")


def test_packed_sequences_are_taken_at_their_full_length():
    (assumption,) = assert_true_to_a_real_step(Step(packed, nn.LSTM(8, 32)), SEQUENCES).assumptions
    assert "packed" in assumption


@pytest.mark.parametrize(("kind", "gates", "reported"), [(nn.LSTM, 4, 736_000_000), (nn.GRU, 3, 864_000_000)])
def test_a_gpu_keeps_the_reserve_that_cudnn_was_reported_to_ask_for(kind, gates, reported):
    """pytorch/pytorch#2895. Its counts of parameters give the layers, and the difference of its sizes the steps."""
    module = Step(output, kind(123, 320, 4), is_first=True)
    a = sw.analyze(module, {"x": (1000, 25, 123)}, train=sw.Training("sgd", device="h100"))
    (node,) = (each for each in a.nodes if each.op_type == "_cudnn_rnn")
    assert a.shape(node.outputs[3]) == (reported // 4,)
    assert a.macs == 3 * 25_000 * gates * 320 * (123 + 7 * 320)
    assert "cuDNN" in a.assumptions[0]


def test_a_frozen_layer_on_a_gpu_takes_no_gradient_of_its_weights():
    module = Step(output, nn.LSTM(8, 16).requires_grad_(False))
    a = sw.analyze(module, {"x": (5, 3, 8)}, train=sw.Training("sgd", device="h100"))
    assert a.macs == 2 * (5 * 3) * (4 * 16) * (8 + 16)


def test_a_fold_keeps_as_much_memory_as_its_input():
    def folded(_, x):
        return F.fold(x, (10, 10), 3).sin().repeat(1, 30, 1, 1)

    a = sw.analyze(Step(folded), {"x": ("batch", 36, 64)}, train="sgd").at(batch=5)
    real = real_step(Step(folded), {"x": (5, 36, 64)}, {}, "sgd")
    assert a.weight_bytes + a.peak_memory == pytest.approx(real.memory, rel=0.01)
