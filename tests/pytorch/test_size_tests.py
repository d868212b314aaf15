"""Modules that test a size in Python, against eager torch on both sides of each test."""

import math

import numpy as np
import pytest

import shapewise as sw

torch = pytest.importorskip("torch")
nn = torch.nn
SHAPE = {"x": ("batch", "n", 4)}


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.narrow, self.wide = body, nn.Linear(4, 4), nn.Linear(4, 12)
        self.table, self.repeats, self.longest = nn.Embedding(100, 4), {1: 1, 16: 2, 64: 3}, 0

    def forward(self, x):
        return self.body(self, x, x.shape[1])


def narrow_if(test):
    return lambda net, x, n: net.narrow(x) if test(x, n) else net.wide(x)


def refusing(net, x, n):
    if n > 100:
        raise ValueError("too long")
    return net.narrow(x)


def padding(net, x, n):
    if n % 16:
        x = nn.functional.pad(x, (0, 0, 0, 16 - n % 16))
    return net.narrow(x.view(len(x), -1, 16, 4))


def square(net, x, n):
    side = int(n**0.5)
    return net.narrow(x.view(x.shape[0], side, side, 4))


def two_sizes(net, x, n):
    assert n == 64 or n == 200
    return net.narrow(x) if n == 64 else net.wide(x)


def caching(net, x, n):
    if n > net.longest:
        net.longest, net.rows = n, net.narrow(torch.ones(n, 4))
    return x + net.rows[:n]


def catching(net, x, n):
    try:
        return net.narrow(x.view(len(x), 4, -1, 4))
    except RuntimeError:
        return net.wide(x)


def looping(net, x, n):
    return net.narrow(x[:, : int(n)]) if n > 200 else x @ x.mT @ x


def attending(net, x, n):
    return net.narrow(x) if n > 128 else x @ x.mT @ x


BODIES = {
    "== 1": (narrow_if(lambda x, n: n == 1), [2]),
    "> 512": (narrow_if(lambda x, n: n > 512), [512, 513]),
    "% 16": (padding, [32, 33]),
    "len": (narrow_if(lambda x, n: len(x) > 2), [5]),
    "root": (square, [49, 50]),
    "split": (lambda net, x, n: [net.narrow(each) for each in x.split(32, 1)], [32, 33, 65]),
    "isinstance": (narrow_if(lambda x, n: isinstance(n, int)), [5]),
    "type": (narrow_if(lambda x, n: type(n) is int), [5]),
    "hidden test": (narrow_if(lambda x, n: type(n) is int and n == 100), [100, 101]),
    "range": (lambda net, x, n: [net.narrow(x[:, at : at + 40]) for at in range(0, n, 40)], [40, 41]),
    "min": (lambda net, x, n: net.narrow(x[:, : min(n, 32)]), [31, 33]),
    "max": (lambda net, x, n: net.narrow(x.new_ones(max(n, 100), 4)), [99, 101]),
    "in": (narrow_if(lambda x, n: n in (16, 64)), [16, 17, 64]),
    "key": (lambda net, x, n: net.narrow(x.repeat(1, net.repeats[n], 1)), [16, 17]),
    "Size": (narrow_if(lambda x, n: x.shape == torch.Size([3, 7, 4])), [7, 8]),
    "numel": (narrow_if(lambda x, n: x.numel() > 1200), [100, 101]),
    "empty": (narrow_if(lambda x, n: x.numel() == 0), [0]),
    "squeeze": (lambda net, x, n: net.narrow(x.squeeze()), [2]),
    "slice": (lambda net, x, n: net.narrow(x[:, 2:50]), [2, 3, 51]),
    "raise": (refusing, [100, 101]),
    "ratio": (narrow_if(lambda x, n: n / len(x) > 2.5), [7, 8]),
    "ceil": (lambda net, x, n: net.narrow(x[:, : math.ceil(n / 3)]), [3, 4]),
    "floor": (lambda net, x, n: net.narrow(x[:, : math.floor(n**0.5)]), [9]),
    "positions": (lambda net, x, n: net.narrow(x + net.table(torch.arange(n)[None] + 2)), [98, 99]),
    "state": (caching, [9, 5]),
    "try": (catching, [8, 9]),
    "returns its input": (lambda net, x, n: x if n == 1 else net.wide(x), [2]),
}


def eager(body, batch, n):
    from torch.utils.flop_counter import FlopCounterMode

    try:
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            result = Net(body)(torch.ones(batch, n, 4))
    except (RuntimeError, ValueError, LookupError):
        return None
    return counter.get_total_flops() // 2, [each.shape for each in (result if isinstance(result, list) else [result])]


@pytest.mark.parametrize("name", BODIES)
def test_macs_and_shapes_are_eager_torchs(name):
    body, lengths = BODIES[name]
    analysis = sw.analyze(Net(body), SHAPE)
    for batch, n in [(1, 1), *((3, each) for each in lengths)]:
        if (expected := eager(body, batch, n)) is None:
            with pytest.raises(sw.ShapeError, match=r"test_size_tests.py:\d+"):
                analysis.at(batch=batch, n=n)
        else:
            sized = analysis.at(batch=batch, n=n)
            assert (sized.macs, [sized.shape(each) for each in sized.outputs]) == expected


@pytest.fixture(scope="module")
def switching():
    return sw.analyze(Net(attending), SHAPE)


def test_a_formula_says_where_it_holds(switching):
    assert (str(switching.macs), switching.region, switching.requirements) == ("8*batch*n*n", ("n <= 128",), ())
    assert repr(switching) == "<Analysis of 'Net' in (batch, n) where n <= 128>"
    assert switching.to_dict()["region"] == ["n <= 128"]
    assert switching.why("n").explanations[0].question == "the formulas hold where n <= 128"
    assert not switching.lint().defects
    beyond = switching.at(n=200)
    assert (str(beyond.macs), beyond.region, beyond.outputs) == ("3200*batch", (), switching.outputs)
    assert switching.with_inputs({"x": (2, 200, 4)}).macs == 6400
    assert switching.at(n="2*batch").at(batch=100).macs == 100 * 200 * 16


@pytest.mark.parametrize(
    ("body", "region", "required"),
    [
        (refusing, (), ["n <= 100"]),
        (two_sizes, ("n == 64",), []),
        (square, ("n == 64",), []),
        (BODIES["== 1"][0], ("n >= 2",), []),
        (BODIES["isinstance"][0], (), []),
        (lambda net, x, n: x + torch.from_numpy(np.ones(4, np.float32)), (), []),
        (lambda net, x, n: x.transpose(0, 1).contiguous(), (), []),
        (narrow_if(lambda x, n: n == 64), ("n != 64",), []),
        (lambda net, x, n: net.narrow(x.view(len(x), -1, 37, 4)), (), ["n % 37 == 0"]),
    ],
)
def test_a_requirement_is_where_every_other_size_raises(body, region, required):
    analysis = sw.analyze(Net(body), SHAPE)
    assert (analysis.region, list(map(str, analysis.requirements))) == (region, required)


def test_what_ifs_carry_over(switching):
    # The input and the output, of 200 by 4 each; and the weights.
    half = switching.with_dtype("float16").at(batch=1, n=200)
    assert (half.peak_memory, half.weight_bytes) == (2 * 2 * 800, 2 * (20 + 60 + 400))


def test_the_largest_size_may_lie_beyond_sizes_that_do_not_fit(switching):
    row, weights = switching.at(batch=1), 4 * (20 + 60 + 400)
    assert row.largest("n", weights + 32 * 300) == 300
    assert not row.at(n=128).fit(weights + 32 * 300).fits
    assert row.fit(weights + 32 * 128).largest == 28  # 4*n*n + 32*n <= 4096


@pytest.mark.parametrize(("body", "largest"), [(refusing, 100), (square, 289), (looping, 300)])
def test_the_largest_size_is_one_that_runs(body, largest):
    assert sw.analyze(Net(body), {"x": (1, "n", 4)}).largest("n", 4 * (20 + 60 + 400) + 32 * 300) == largest


def test_a_comparison_claims_nothing_outside_the_region(switching):
    other = sw.analyze(Net(lambda net, x, n: net.wide(x) if n > 128 else x @ x.mT @ x), SHAPE)
    assert sw.diff(switching, other, fail_above="macs=1%").passed is None
    beyond = sw.diff(switching, other, fail_above="macs=1%").at(batch=2, n=200)
    assert beyond.passed is False and beyond.to_dict()["after"]["macs"] == "48*batch*n"


def test_a_length_whose_formula_outgrows_torch_is_traced_as_a_number():
    def growing(net, x, n):  # each step doubles the formula
        for window in range(3, 40):
            x = x.new_zeros(x.shape[0], x.shape[1] + x.shape[1] % window, 4)
        return net.narrow(x)

    analysis = sw.analyze(net := Net(growing), SHAPE)
    assert str(analysis.at(n=10).macs) == f"{16 * net(torch.ones(1, 10, 4)).shape[1]}*batch"


def test_later_changes_to_the_module_do_not_show():
    net = Net(attending)
    analysis = sw.analyze(net, SHAPE)
    net.half()
    net.narrow, net.body = (replacement := nn.Linear(4, 400)), refusing
    sized = analysis.at(batch=1, n=200)
    assert (sized.macs, sized.weight_bytes) == (3200, 4 * (20 + 60 + 400))
    assert net.narrow is replacement and net.training and net.wide.weight.dtype == torch.float16


def test_a_run_leaves_the_buffers_alone():
    net = Net(lambda net, x, n: x + net.calls.add_(1))
    net.register_buffer("calls", torch.zeros(1))
    sw.analyze(net, SHAPE).at(batch=3, n=3)
    assert net.calls == 0


def test_a_free_size_follows_one_that_it_must_equal():
    class Product(nn.Module):
        def forward(self, x, y):
            return x * y

    sized = sw.analyze(Product(), {"x": ("p",), "y": ("q",)}).at(p=7)
    assert sized.at(q=7).flops == sized.at(q=1).flops == 7
    with pytest.raises(sw.ShapeError, match="Product cannot run at p=7, q=3"):
        sized.at(q=3)


def test_a_step_applies_to_every_trace():
    from shapewise.torch.modules import read_module

    def without_the_table(source):
        weights = source.proto.graph.initializer
        weights.remove(next(each for each in weights if "table" in each.name))
        return source

    analysis = sw.analyze(read_module(Net(attending), SHAPE).then(without_the_table))
    assert analysis.parameters == analysis.at(n=200).parameters == 20 + 60


def test_a_change_outside_the_module_is_refused():
    choice = ["narrow"]
    analysis = sw.analyze(Net(lambda net, x, n: getattr(net, choice[0])(x)), SHAPE)
    choice[0] = "wide"
    with pytest.raises(sw.ModelError, match="analyse it again"):
        analysis.at(batch=7, n=7)


def test_a_path_that_reads_the_data_is_no_shape_error():
    analysis = sw.analyze(Net(lambda net, x, n: -x if n > 100 and x.sum() > 0 else x), SHAPE)
    with pytest.raises(sw.ModelError, match="cannot export Net"):
        analysis.at(n=101)


class Pair(Net):
    def forward(self, x, y):
        return self.body(self, x, y)


PAIR = {**SHAPE, "y": ("batch", "m", 4)}


@pytest.mark.parametrize(("formula", "n"), [("m//128", 7), ("m-96", 904), ("m%32", 8), ("max(m-512,0)", 488)])
def test_a_formula_that_is_0_at_the_example_is_not_0_everywhere(formula, n):
    tied = sw.analyze(Pair(lambda net, x, y: net.narrow(x)), PAIR).at(n=formula)
    assert tied.region == ()
    assert eval(str(tied.macs), {"batch": 1, "m": 1000}) == tied.at(batch=1, m=1000).macs == 16 * n


def test_a_formula_that_runs_only_at_0_says_so():
    def limited(net, x, y):
        assert x.shape[1] == 0 or y.shape[1] < 100
        return net.narrow(y)

    tied = sw.analyze(Pair(limited), PAIR).at(n="m//128")
    assert not all(eval(each, {"batch": 2, "m": 128}) for each in [*tied.region, *map(str, tied.requirements)])
    assert tied.at(batch=1, m=120).macs == 16 * 120
    with pytest.raises(sw.ShapeError):
        tied.at(batch=1, m=128)


@pytest.mark.parametrize(
    ("test", "largest"), [(lambda n: int(n) > 70, 80), (lambda n: int(n) % 25 == 0, 75), (lambda n: n & 15 == 13, 77)]
)
def test_the_largest_size_follows_a_test_that_leaves_no_mark(test, largest):
    analysis = sw.analyze(Net(lambda net, x, n: net.narrow(x) if test(n) else x @ x.mT @ x), {"x": (1, "n", 4)})
    assert analysis.largest("n", 4 * (20 + 60 + 400) + 32 * 80) == largest


def test_the_largest_size_is_found_where_too_many_are_left_to_try_each():
    limit = 4 * 496 * 496 + 32 * 496 + 1920  # x @ x.mT is 4*n*n bytes, x and the result 32*n, and the weights 1920
    for threshold, largest in ((10**9, 496), (20_000, (limit - 1920) // 32)):
        net = Net(lambda net, x, n, threshold=threshold: net.narrow(x) if int(n) > threshold else x @ x.mT @ x)
        assert sw.analyze(net, {"x": (1, "n", 4)}).largest("n", limit) == largest


@pytest.mark.parametrize(
    "body", [lambda net, x, y: net.narrow(x).add_(y), lambda net, x, y: y.expand_as(x), lambda net, x, y: (-x).copy_(y)]
)
def test_two_sizes_may_be_1_together(body):
    analysis = sw.analyze(Pair(body), PAIR)
    conditions = [*analysis.region, *map(str, analysis.requirements)]
    for n, m, runs in [(1, 1, True), (5, 1, True), (5, 5, True), (1, 5, False), (5, 3, False)]:
        assert all(eval(each, {"batch": 2, "n": n, "m": m}) for each in conditions) == runs
    sized = analysis.at(n=1).at(batch=3, m=1)
    assert sized.shape(sized.outputs[0]) == (3, 1, 4)


def test_a_module_may_run_only_at_a_batch_of_1():
    analysis = sw.analyze(Net(lambda net, x, n: net.narrow(x.squeeze(0)).t()), SHAPE)
    assert (list(map(str, analysis.requirements)), analysis.at(batch=1, n=5).macs) == (["batch == 1"], 80)
    either = sw.analyze(Net(lambda net, x, n: net.narrow(x.transpose(0, 1).view(-1, 4))), SHAPE)
    assert (either.requirements, either.at(batch=3, n=1).macs, either.at(batch=1, n=5).macs) == ((), 48, 80)


@pytest.mark.parametrize("pool", [nn.MaxPool1d(2), nn.MaxPool1d(3, 2, 1, dilation=2)])
def test_pooling_leaves_a_length_free(pool):
    net = nn.Sequential(nn.Conv1d(4, 4, 3), pool)
    analysis = sw.analyze(net, {"x": ("batch", 4, "n")})
    assert analysis.region == ()
    for n in (9, 100):
        assert eval(str(analysis.shape(analysis.outputs[0])), {"batch": 2, "n": n}) == net(torch.ones(2, 4, n)).shape


@pytest.mark.parametrize(
    "body",
    [
        lambda net, x, n: net.narrow(nn.functional.interpolate(x.mT, scale_factor=1.5).mT),
        narrow_if(lambda x, n: n * 0.25 > 24),
    ],
)
def test_float_arithmetic_is_an_assumption_that_at_does_without(body):
    analysis = sw.analyze(Net(body), SHAPE)
    assert analysis.assumptions == ("float arithmetic on sizes is exact",)
    assert [analysis.at(batch=1, n=n).macs for n in (90, 100)] == [eager(body, 1, n)[0] for n in (90, 100)]


@pytest.mark.parametrize(
    ("body", "wrong_at", "region"),
    [
        (lambda net, x, n: net.narrow(x.new_ones(math.ceil(n * 0.07), 4)), 100, "n % 100 != 0"),
        (lambda net, x, n: net.narrow(nn.functional.interpolate(x.mT, scale_factor=0.7).mT), 90, "n % 10 != 0"),
        (lambda net, x, n: net.narrow(x.new_ones(math.floor(n * (49 / n)) + n, 4)), 11, "n == 64"),
    ],
)
def test_a_region_leaves_out_the_sizes_that_float_rounding_moves(body, wrong_at, region):
    analysis = sw.analyze(Net(body), {"x": (1, "n", 4)})
    assert region in analysis.region
    for n in (wrong_at, 64):
        macs = eager(body, 1, n)[0]
        assert analysis.at(n=n).macs == macs
        is_inside = all(eval(each, {"n": n}) for each in analysis.region)
        assert is_inside == (eval(str(analysis.macs), {"n": n}) == macs) == (n == 64)


def test_a_size_that_becomes_text_is_a_number_unless_it_is_only_a_message():
    def reporting(net, x, n):
        torch._assert(n > 0, f"{n} tokens")
        print(x.shape, end="")
        return net.narrow(x)

    assert sw.analyze(Net(reporting), SHAPE).region == ()
    for test in (lambda x, n: str(n) == "100", lambda x, n: f"length {n}" in {"length 100"}):
        assert sw.analyze(Net(narrow_if(test)), SHAPE).region == ("n == 64",)


def test_the_largest_size_may_be_one_that_the_code_singles_out():
    net = Net(lambda net, x, n: net.narrow(x) if int(n) == 20011 else x @ x.mT @ x)
    assert sw.analyze(net, {"x": (1, "n", 4)}).largest("n", 10**6, runtime="arena") == 20011


def test_an_adaptive_pool_to_a_formula_has_a_cost_at_given_sizes():
    net = Net(lambda net, x, n: nn.functional.adaptive_avg_pool2d(x, (n // 4, 2)))
    sized = sw.analyze(net, SHAPE).at(batch=1, n=17)
    assert (sized.macs, sized.flops, sized.gaps) == (0, 4 * 5 * 2 * 2, ())  # 4 windows of 5 by 2 windows of 2


def test_a_range_takes_each_path_where_the_module_does():
    analysis = sw.analyze(Net(narrow_if(lambda x, n: n > 100)), SHAPE).at(batch=1)
    assert analysis.at(n="0..200").worst("macs") == (100 * 4 * 12, {"n": 100}, True)
    assert analysis.at(n="1..400").macs == 400 * 4 * 4
    with pytest.raises(sw.ShapeError, match="too long") as error:
        sw.analyze(Net(refusing), SHAPE).at(batch=1, n="1..200")
    assert error.value.sizes["n"] > 100


def test_the_verdict_is_for_eager_torch():
    analysis = sw.analyze(Net(lambda net, x, n: net.narrow(x).sin().cos()), SHAPE).at(batch=1, n=1024)
    eager, arena = analysis.fit("1MiB"), analysis.fit("1MiB", runtime="arena")
    assert (eager.runtime_name, eager.needed - arena.needed) == ("torch", 1024 * 4 * 4)  # nothing is overwritten
    assert analysis.with_dtype("float16").fit("1MiB").runtime_name == "torch"
    with pytest.raises(sw.UsageError, match="which is a torch program"):
        analysis.fit("1MiB", runtime="onnxruntime")
