"""Modules whose second step differs from their first, or that read a value, against real steps."""

import random
from functools import partial

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import shapewise as sw

from support.training import LiveStorage, real_step

WIDTH = 32
INPUTS = {"x": ("batch", WIDTH)}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.kept, self.calls = None, 0
        self.register_buffer("is_ready", torch.zeros(1))

    def forward(self, x):
        return self.net(x).square().mean()


class KeepsFeatures(Plain):
    def forward(self, x):
        self.kept = x.repeat(1, 9)
        return super().forward(x)


class HasMemory(Plain):
    def forward(self, x):
        both, self.kept = x if self.kept is None else torch.cat([self.kept, x]), x.clone()
        return super().forward(both)


class CachesTable(Plain):
    def forward(self, x):
        if self.kept is None:
            self.kept = torch.ones(len(x), 100) @ torch.ones(100, WIDTH)
        return super().forward(x + self.kept)


class CountsCalls(Plain):
    def forward(self, x):
        self.calls += 1
        return super().forward(x if self.calls == 1 else self.net(x))


class InitialisesFromData(Plain):
    def forward(self, x):
        if not self.is_ready:
            self.net[2].bias.data.copy_(self.net(x).detach().mean(0))
            self.mark()
        return super().forward(x)

    def mark(self):
        self.is_ready.fill_(1)


class SetsItsFlagsData(InitialisesFromData):
    def mark(self):
        self.is_ready.data = torch.tensor([1.0])


class ClipsWeights(Plain):
    def forward(self, x):
        for each in self.parameters():
            each.data = each.data.clamp(-1, 1)
        return super().forward(x)


class AveragesBatches(Plain):
    def __init__(self):
        super().__init__()
        self.net.append(nn.BatchNorm1d(WIDTH, momentum=None))


class Logs(Plain):
    def forward(self, x):
        loss = super().forward(x)
        self.kept = f"{loss:.3f} {loss.item():.3f}"
        return loss


class Decodes(Plain):
    def __init__(self):
        super().__init__()
        self.net = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 8), 1, enable_nested_tensor=False)

    def forward(self, x):
        return self.net(x, nn.Transformer.generate_square_subsequent_mask(len(x))).square().mean()


@pytest.mark.parametrize("kind", [*Plain.__subclasses__(), SetsItsFlagsData])
def test_a_step_is_the_second(kind):
    module = kind()
    step = sw.analyze(module, INPUTS, train="adamw")
    assert (module.kept, module.calls, module.is_ready.item()) == (None, 0, 0)
    for batch in 2, 300:
        copies = []

        def meter(held, copies=copies):
            return LiveStorage([held, copies[0].kept])

        real = real_step(module, INPUTS, {"batch": batch}, prepare=copies.append, meter=meter)
        sized = step.at(batch=batch)
        assert sized.weight_bytes + sized.peak_memory == pytest.approx(real.memory, rel=0.02)
        assert sized.macs == real_step(copies[0], INPUTS, {"batch": batch}).macs


def test_a_flag_that_the_data_sets_is_not_guessed():
    class Module(InitialisesFromData):
        def mark(self):
            self.is_ready.data = self.net[0].bias.detach().sum()[None]

    with pytest.raises(sw.ModelError, match="depends on a tensor's values"):
        sw.analyze(Module(), INPUTS, train="sgd")


def test_an_example_that_requires_a_gradient_gets_one():
    without, with_one = (sw.analyze(Plain(), torch.ones(7, WIDTH, requires_grad=x), train="sgd") for x in (False, True))
    assert (without.macs, with_one.macs) == (5 * 7 * WIDTH**2, 6 * 7 * WIDTH**2)


def test_a_plain_tensor_may_train():
    class Module(Plain):
        def forward(self, x):
            return super().forward(x + self.kept)

    module = Module()
    module.kept = torch.ones(WIDTH, requires_grad=True)
    assert sw.analyze(module, INPUTS, train="sgd").at(batch=7).macs == 6 * 7 * WIDTH**2
    assert module.kept.grad is None


@pytest.mark.filterwarnings("ignore")
def test_modules_that_cannot_be_copied_are_refused_unchanged():
    module = Plain()
    module.net = torch.jit.script(module.net).eval()
    with pytest.raises(sw.ModelError, match="TorchScript"):
        sw.analyze(module, INPUTS, train=sw.Training(dtype="bfloat16"))
    assert not module.net.training and next(module.parameters()).dtype == torch.float32
    module.net = nn.LazyLinear(3)
    with pytest.raises(sw.ModelError, match="call it once"):
        sw.analyze(module, INPUTS, train="sgd")


def whole(module):
    sized = sw.analyze(module, {"x": (300, WIDTH)}, train="sgd")
    return sized.weight_bytes + sized.peak_memory


@pytest.mark.filterwarnings("ignore:Anomaly")
@pytest.mark.parametrize(
    "context", [torch.inference_mode, partial(torch.autocast, "cpu"), torch.autograd.detect_anomaly]
)
def test_the_callers_context_is_no_part_of_the_step(context):
    with context():
        module = Plain()
        within = whole(module)
    assert within == whole(module) == pytest.approx(real_step(Plain(), INPUTS, {"batch": 300}, "sgd").memory, abs=64)


def test_hooks_leave_no_fake_tensor_behind():
    class Collector:
        last = None

        def hook(self, _, __, output):
            self.last = output

    module, features, collector = Plain(), {}, Collector()
    module.net[0].register_forward_hook(collector.hook)
    module.net[2].register_forward_hook(lambda _, __, output: features.update(last=output.repeat(1, 50)))
    assert whole(module) > 2 * 300 * WIDTH * 50 * 4  # the last step's are held while the next are made
    assert features == {} and collector.last is None


def test_hooks_on_parameters_are_named():
    module = Plain()
    module.net[0].weight.register_post_accumulate_grad_hook(print)
    assert "hooks" in str(sw.analyze(module, INPUTS, train="sgd").assumptions)


def test_random_numbers_are_left_alone_and_may_not_choose_the_path():
    class Mixes(Plain):
        def forward(self, x):
            torch.manual_seed(torch.initial_seed() ^ 1)
            return super().forward(x * random.random() * np.random.beta(1, 1))

    class Skips(Plain):
        def forward(self, x):
            return super().forward(x if random.random() < 0.5 else self.net(x))

    def state():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    module, before = Mixes(), state()
    assert "random numbers" in str(sw.analyze(module, INPUTS, train="sgd").assumptions)
    assert state() == before
    with pytest.raises(sw.ModelError, match="random numbers"):
        whole(Skips())


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng])
def test_so_it_is_with_the_generators_and_arrays_of_the_module(make):
    class Skips(Plain):
        def forward(self, x):
            self.calls[0] += 1
            return super().forward(x if self.generator.random() < 0.5 else self.net(x))

    module = Skips()
    module.generator, module.calls = make(0), np.zeros(1)
    with pytest.raises(sw.ModelError, match="random numbers"):
        whole(module)
    assert (module.generator.random(), module.calls[0]) == (make(0).random(), 0)


def test_a_loss_of_the_inputs_alone_is_refused():
    module = Plain()
    module.forward = lambda x: x.sum()
    with pytest.raises(sw.UsageError, match="no parameter"):
        sw.analyze(module, torch.ones(3, requires_grad=True), train="adam")


def test_memory_that_weights_share_counts_once():
    module = Plain()
    module.net[2].weight.data = module.net[0].weight.data
    module.register_buffer("rows", torch.ones(WIDTH).expand(1000, WIDTH))
    assert sw.analyze(module, INPUTS, train="sgd").weight_bytes == 4 * (WIDTH**2 + 3 * WIDTH + 1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_checkpointed_layer_gets_no_kv_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, attn_implementation="eager", **sizes))
    inputs = dict.fromkeys(("input_ids", "labels"), ((2, 5), torch.int64))
    step = sw.analyze(module, inputs | {"use_cache": True}, train=sw.Training(checkpointing="layers.0"))
    real = real_step(module, inputs, {}, prepare=lambda each: each.gradient_checkpointing_enable())
    assert step.macs == real.macs


@pytest.mark.parametrize("is_late", [False, True])
def test_the_optimiser_holds_a_parameter_that_the_module_replaces(is_late):
    class Module(Plain):
        def forward(self, x):
            loss = super().forward(x) if is_late else None
            self.net[0].weight = nn.Parameter(self.net[0].weight.detach() * 2)
            return loss if is_late else super().forward(x)

    module, x = Module(), torch.ones(2, WIDTH)
    step = sw.analyze(module, x, train="sgd")
    optimizer = torch.optim.SGD(module.parameters())
    with LiveStorage([x, *module.parameters()]) as storage:
        for _ in range(2):
            module(x).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert 1 <= (step.weight_bytes + step.peak_memory) / storage.peak <= 1.2


def test_a_large_array_is_not_written_to():
    class Module(Plain):
        def forward(self, x):
            self.kept[0] += 1
            return super().forward(x)

    module = Module()
    module.kept = np.zeros(2**18)
    sw.analyze(module, INPUTS, train="sgd")
    assert not module.kept.any()
    module.kept = np.zeros(2**26)  # too large to copy, and never paged in
    with pytest.raises(sw.ModelError, match="read-only"):
        sw.analyze(module, INPUTS, train="sgd")
    assert module.kept[0] == 0 and module.kept.flags.writeable
