"""What eager torch holds, by hand arithmetic and against torch's own allocations."""

from itertools import accumulate

import pytest

import shapewise as sw

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

MIB = 2**20


class Net(nn.Module):
    def __init__(self, body, *layers):
        super().__init__()
        self.body, self.layers = body, nn.ModuleList(layers)

    def forward(self, x):
        return self.body(x, *self.layers)


def allocated(analysis):
    return analysis.inner.derivation.eager_run.allocated(analysis.inner.figure)


def profiled(module, *tensors, **named):
    """The most that torch's allocator had given out at once, with the inputs."""
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        module(*tensors, **named)
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return max(accumulate(changes)) + sum(each.nbytes for each in (*tensors, *named.values()))


def profiled_on_one_thread(module, x):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # each has a buffer, which counts with the libraries
    try:
        return profiled(module, x)
    finally:
        torch.set_num_threads(threads)


def named(x):
    a = x.sin()
    b = a.cos()
    c = b.exp()
    return c.tanh()


def listed(x):
    kept = [x + at for at in range(5)]
    return kept[-1].sin()


def deleted(x):
    a = x.sin()
    b = a.cos()
    del a
    return b.exp()


def looped(x, *layers):
    for layer in layers:
        x = layer(x).relu()
    return x


@pytest.mark.parametrize(
    ("body", "tensors"),
    [
        (lambda x: x.sin().cos().exp().tanh(), 3),
        (lambda x: x.sin().cos_().exp_(), 2),
        (lambda x: x.sin().t().unsqueeze(0)[..., 1:], 2),
        (named, 5),
        (listed, 7),
        (deleted, 3),
    ],
)
def test_a_tensor_lives_while_python_names_it(body, tensors):
    analysis = sw.analyze(Net(body), {"x": ("n", 8)}).at(n=100)
    assert allocated(analysis) == tensors * 3200 == profiled(Net(body), torch.ones(100, 8))
    assert [analysis.fit(tensors * 3200 - less).fits for less in (0, 1)] == [True, False]


def test_what_is_made_from_weights_is_made_in_each_run():
    net = Net(lambda x, layer: x @ (2 * layer.weight).t(), nn.Linear(64, 32))
    assert allocated(sw.analyze(net, {"x": (1, 64)})) == 4 * (64 + 64 * 32 + 32)


def sequence(count):
    return nn.Sequential(*(nn.Tanh() for _ in range(count)))


@pytest.mark.parametrize(
    ("module", "real", "safe"),
    [
        (sequence(6), 3, 3),
        (nn.Sequential(nn.Tanh(), sequence(3)), 4, 4),  # the inner call's argument lives until it returns
        (Net(named), 5, 5),
        (Net(deleted), 3, 4),
        (Net(looped, *sequence(6)), 4, 5),  # two turns of the loop, however many there are
    ],
)
def test_a_file_goes_by_the_calls_of_modules(module, real, safe, tmp_path):
    x = torch.ones(100, 8)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "model.pt2")
    assert profiled(module, x) == real * x.nbytes
    assert allocated(sw.analyze(tmp_path / "model.pt2")) == safe * x.nbytes


def attention(x, mask=None):
    return functional.scaled_dot_product_attention(x, x, x, mask)


def encoder_layer(**settings):
    return nn.TransformerEncoderLayer(32, 4, 64, **settings)


def masked(x, layer):
    return layer(x, x.new_ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1))


IMAGE, HEADS, STEPS = (2, 32, 48, 48), (8, 4, 256, 32), (8, 256, 32)
KERNELS = {
    "convolution": (nn.Conv2d(32, 64, 3), IMAGE),
    "of a picture": (nn.Conv2d(3, 32, 3), (2, 3, 64, 64)),
    "strided": (nn.Conv2d(32, 64, 1, 2), IMAGE),
    "transposed": (nn.ConvTranspose2d(32, 16, 4, 2, 1), IMAGE),
    "of one volume": (nn.Conv3d(16, 16, 3), (1, 16, 16, 16, 32)),
    "in doubles": (nn.Conv2d(32, 16, 3).double(), IMAGE),
    "channels last": (Net(lambda x, conv: conv(x.permute(0, 3, 1, 2)), nn.Conv2d(48, 64, 3)), IMAGE),
    "max pool": (nn.MaxPool2d(2), IMAGE),
    "norm of a view": (Net(lambda x, norm: norm(x.mT), nn.LayerNorm(48)), IMAGE),
    "norm in half precision": (nn.RMSNorm(48).bfloat16(), IMAGE),
    "softmax in another type": (Net(lambda x: x.half().softmax(-1, torch.float32)), IMAGE),
    "promotion": (Net(lambda x: x * (x > 0)), IMAGE),
    "linear of a view": (Net(lambda x, layer: layer(x.transpose(1, 2)), nn.Linear(48, 96)), IMAGE),
    "matmul of views": (Net(lambda x: x.transpose(1, 2) @ x.permute(0, 2, 3, 1)), IMAGE),
    "matmul by a transpose": (Net(lambda x: x @ x.mT), IMAGE),
    "blockwise attention": (Net(lambda x: attention(x, x.new_ones(8, 1, 256, 256, dtype=torch.bool))), HEADS),
    "plain attention": (Net(attention), STEPS),
    "fused encoder layer": (encoder_layer(batch_first=True), STEPS),
    "under a mask": (Net(masked, encoder_layer(batch_first=True)), STEPS),
    "unfused encoder layer": (encoder_layer(), (64, 64, 32)),
    "GRU": (nn.GRU(32, 64, batch_first=True, bidirectional=True), (128, 12, 32)),
    "GRU cell": (nn.GRUCell(32, 64), (512, 32)),
    "small resize": (nn.Upsample(scale_factor=1.25), IMAGE),
    "large resize": (nn.Upsample(scale_factor=2), IMAGE),
    "bilinear picture": (nn.Upsample(scale_factor=2, mode="bilinear"), (2, 3, 64, 64)),
    "unfold": (nn.Unfold(3), IMAGE),
    "median": (Net(lambda x: x.median(0)), (256, 256)),
    "count": (Net(lambda x: x.count_nonzero(0)), IMAGE),
    "magnitude": (Net(lambda x: torch.view_as_complex(x).abs()), (256, 256, 2)),
    "similarity of all pairs": (Net(lambda x: functional.cosine_similarity(x[:, None], x, -1)), (64, 64)),
    "masks": (Net(lambda x: (x > 0) & (x < 2)), IMAGE),
    "closeness": (Net(lambda x: x.isclose(x)), IMAGE),
    "distances": (Net(lambda x: torch.cdist(x, x)), (256, 256)),
    "without a rule for its workspace": (Net(torch.fft.fft2), IMAGE),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_has_its_workspace(name):
    module, shape = KERNELS[name]
    x = torch.ones(shape, dtype=next(module.parameters(), torch.ones(())).dtype)
    real = profiled_on_one_thread(module.eval(), x)
    assert 0.95 * real <= allocated(sw.analyze(module, {"x": x})) <= 1.25 * real


@pytest.mark.parametrize("body", [lambda x: x @ x, lambda x: x.mm(x), lambda x: functional.linear(x, x)])
def test_a_product_in_bfloat16_adds_up_in_float32(body):
    x = torch.ones(256, 256, dtype=torch.bfloat16)
    assert allocated(sw.analyze(Net(body), {"x": x})) == (2 + 2 + 4) * 256 * 256


@pytest.mark.parametrize(
    ("module", "shape"),
    [(nn.Conv1d(32, 256, 1), (1, 32, 2048)), (nn.GRU(32, 64), (8, 128, 32)), (nn.GRUCell(32, 64), (512, 32))],
)
def test_layers_in_bfloat16_have_room_for_their_sums(module, shape):
    x = torch.ones(shape, dtype=torch.bfloat16)
    assert profiled_on_one_thread(module.bfloat16(), x) <= allocated(sw.analyze(module, {"x": x}))


@pytest.mark.parametrize(
    ("equation", "path", "partial"),
    [
        ("ia,ja,jb->ib", None, 64 * 64),
        ("...a,ja,jb->...b", None, 64 * 64),
        ("ia,ja,jb", None, 64 * 64),
        ("ia,ja,jb->ib", [1, 2, 0, 1], 8 * 8),
    ],
)
def test_an_einsum_has_partial_results(equation, path, partial):
    net = Net(lambda x: torch.ops.aten.einsum(equation, [x, x, x], path=path))
    given, permuted, made = 64 * 8, 3 * 64 * 8, 64 * 8
    expected = 4 * (given + permuted + 2 * partial + made)
    assert profiled(net, torch.ones(64, 8)) <= allocated(sw.analyze(net, {"x": (64, 8)})) == expected


def test_an_lstm_keeps_its_cell_states():
    analysis = sw.analyze(nn.LSTM(16, 32), {"x": (10, 1, 16)})
    given, made, cells, weights = 10 * 16 + 2 * 32, 10 * 32 + 2 * 32, 11 * 32, 4 * 32 * (32 + 32)
    assert allocated(analysis) == 4 * (given + made + cells + weights)


def test_an_lstm_keeps_the_cell_states_of_both_directions():
    analysis = sw.analyze(nn.LSTM(16, 32, bidirectional=True), {"x": (10, 1, 16)})
    given, made, weights = 10 * 16 + 2 * 2 * 32, 10 * 64 + 2 * 2 * 32, 4 * 32 * (32 + 32)
    cells, backward = 2 * 11 * 32, 2 * 11 * 32
    assert allocated(analysis) == 4 * (given + made + cells + backward + weights)


@pytest.mark.parametrize(
    ("mib", "needed"),
    [
        (0.25, 0.75),  # a toy
        (10, 4 * 10 + 2 * (2 * 10) + 28),  # the heap has holes beside the two activations
        (100, 4 * 100 + 28),  # the input, two activations and the last result, each mapped on its own
    ],
)
def test_a_process_takes_more_than_its_tensors(mib, needed):
    analysis = sw.analyze(sequence(3), {"x": ("n", 256)}).at(n=int(1024 * mib))
    assert [analysis.fit(int(needed * MIB) - less).fits for less in (0, 1)] == [True, False]


def test_the_heap_stays_large_while_blocks_are_mapped():
    analysis = sw.analyze(Net(lambda x: x.sin().cos().repeat(4, 1)), {"x": (10 * 1024, 256)})
    given, mapped, heap = 10, 40, 3 * (10 + 10)  # the sine is freed before the mapped block is made
    assert [analysis.fit((given + 2 * mapped + heap + 28) * MIB - less).fits for less in (0, 1)] == [True, False]


def test_a_small_copy_beside_a_large_result_is_in_the_heap():
    analysis = sw.analyze(nn.Conv2d(16, 64, 1, bias=False), {"x": (16, 16, 128, 128)})
    given, copy, result = 16, 16, 64
    assert not analysis.fit((given + 3 * copy + 2 * result + (result - copy) + 36) * MIB).fits
    assert analysis.fit((given + 3 * copy + 3 * result + 36) * MIB).fits


def test_each_direction_of_an_lstm_has_its_result_in_the_heap():
    analysis = sw.analyze(nn.LSTM(16, 32, bidirectional=True), {"x": (160, 1024, 16)})
    given, each_direction, states, kept = 10, 20, 80, 40
    assert not analysis.fit((given + 3 * 2 * each_direction + states + kept + 28) * MIB).fits


def test_the_largest_size_may_lie_beyond_the_heap():
    analysis = sw.analyze(sequence(3), {"x": ("n", 256)})
    assert analysis.largest("n", 160 * MIB) == (160 - 28) // 4 * 1024
    assert not analysis.at(n=30 * 1024).fit(160 * MIB).fits


def test_a_checkpoint_counts_the_layers_that_were_not_traced(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).eval()
    model.config.architectures, model.config.dtype = ["LlamaForCausalLM"], torch.float32
    model.config.save_pretrained(tmp_path)
    real = profiled(model, input_ids=torch.ones(8, 32, dtype=torch.int64))
    assert real <= allocated(sw.analyze(tmp_path / "config.json").at(batch=8, seq=32, past=0)) <= 1.15 * real
