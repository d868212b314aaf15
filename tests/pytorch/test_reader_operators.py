"""The cost and the buffer behaviour of ATen operators."""

import pytest

import shapewise as sw

from support.programs import assert_true_to_torch, counted_macs, export, torch

nn, F, Dim, ones = torch.nn, torch.nn.functional, torch.export.Dim, torch.ones
BATCH = ({0: Dim("batch")},)

# Each takes x of shape (batch, 4, 6).
CONTRACTIONS = {
    "linear": lambda x: F.linear(x, ones(5, 6), ones(5)),
    "matmul": lambda x: ones(7, 1, 3, 4) @ x,
    "mm": lambda x: torch.mm(x.flatten(1), ones(24, 2)),
    "addmm": lambda x: torch.addmm(ones(2), x.flatten(1), ones(24, 2)),
    "bmm": lambda x: torch.bmm(x, x.mT),
    "baddbmm": lambda x: torch.baddbmm(ones(4), x, x.mT),
    "einsum": lambda x: torch.einsum("bij,bkj->bik", x, x),
    "tensordot": lambda x: torch.tensordot(x, ones(4, 6, 3), 2),
    "conv1d": lambda x: F.conv1d(x, ones(6, 2, 3), padding="same", groups=2),
    "conv3d": lambda x: F.conv3d(x[:, None, None], ones(2, 1, 1, 2, 3), stride=2),
    "conv_transpose1d": lambda x: F.conv_transpose1d(x, ones(4, 3, 2), stride=2, groups=2),
    "attention": lambda x: F.scaled_dot_product_attention(x, x[:, :3], x[:, :3, :2], ones(4, 3)),
}
# The flops for each of the batch, by hand from docs/cost.md.
FLOPS = {
    "sigmoid": (torch.sigmoid, 3 * 24),
    "silu": (F.silu, 4 * 24),
    "softmax": (lambda x: x.softmax(-1), 3 * 24),
    "layer_norm": (lambda x: F.layer_norm(x, [6]), 6 * 24),
    "group_norm": (lambda x: F.group_norm(x, 2), 6 * 24),
    "rms_norm": (lambda x: F.rms_norm(x, [6]), 4 * 24),
    "sum": (lambda x: x.sum(1), 24),
    "max": (lambda x: x.max(1).values, 24),
    "where": (lambda x: torch.where(x.bool(), x, 0.0), 24),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2, 1), 3 * 5 * 4),
    "adaptive_avg_pool1d": (lambda x: F.adaptive_avg_pool1d(x, 4), 4 * 4 * 2),
    "upsample_linear1d": (lambda x: F.interpolate(x, scale_factor=2, mode="linear"), 48 * 4),
    "upsample_nearest1d": (lambda x: F.interpolate(x, scale_factor=2), 0),
    "scatter_add": (lambda x: x.scatter_add(1, x[:, :2].long(), x), 12),
    "cat": (lambda x: torch.cat([x, x]), 0),
    "pad": (lambda x: F.pad(x, (1, 1)), 0),
    "mul_": (lambda x: x.clone().mul_(2), 24),
}


@pytest.mark.parametrize("decomposed", [False, True])
def test_contractions_cost_what_torch_counts(decomposed):
    layers = {name: type(name, (nn.Module,), {"forward": staticmethod(f)})() for name, f in CONTRACTIONS.items()}
    program = export(lambda m, x: [layer(x) for layer in m.children()], (ones(2, 4, 6),), BATCH, **layers)
    program = program.run_decompositions() if decomposed else program
    a = assert_true_to_torch(sw.analyze(program), program, x := ones(3, 4, 6))
    assert a.gaps == ()
    by_module = {name: sum(node.macs for node in a.nodes if node.module == name) for name in layers}
    assert by_module == {name: counted_macs(layer, x) for name, layer in layers.items()}


def test_flops_follow_the_table():
    program = export(lambda m, x: [f(x) for f, _ in FLOPS.values()], (ones(2, 4, 6),), BATCH)
    a = assert_true_to_torch(sw.analyze(program), program, ones(3, 4, 6))
    assert a.gaps == ()
    found = {node.op_type: node.flops for node in a.nodes if node.op_type in FLOPS}
    assert found == {name: 3 * flops for name, (_, flops) in FLOPS.items()}


def test_recurrent_layers_count_every_matrix_at_every_step():
    layers = {"lstm": nn.LSTM(6, 5, 2, bidirectional=True, proj_size=3), "gru": nn.GRU(6, 5), "cell": nn.RNNCell(6, 5)}
    a = sw.analyze(export(lambda m, x: (m.lstm(x)[0], m.gru(x)[0], m.cell(x[0])), (ones(2, 4, 6),), **layers))
    assert {node.module: node.macs for node in a.nodes if node.macs} == {
        "lstm": 8 * 2 * 2 * (4 * 5 * (6 + 3) + 5 * 3),
        "gru": 8 * 3 * 5 * (6 + 5),
        "cell": 4 * 5 * (6 + 5),
    }


def test_a_view_is_free_just_where_torch_makes_one():
    def forward(m, x):
        turned, part = x.transpose(1, 2), x[:, :, :4]
        return [
            *(turned.reshape(-1, 24), turned.reshape(-1, 2, 3, 4), part.flatten(0, 1), part.flatten(1)),
            *(x.reshape(-1), turned.contiguous(), x.to(torch.float32), x.half(), F.dropout(x, training=False)),
            *(*x.split([1, 3], 1), *x.unbind(2), x[:, None].expand(-1, 3, -1, -1).flatten(1), x.permute(2, 0, 1)),
        ]

    program = export(forward, (ones(2, 4, 6),), BATCH)
    assert assert_true_to_torch(sw.analyze(program), program, ones(3, 4, 6)).gaps == ()


@pytest.mark.parametrize(
    ("function", "floats"),
    [
        (lambda m, x: (x + 1).relu().t()[1:], 16 + 16),
        (lambda m, x: x.mul_(2), 16),
        (lambda m, x: (y := x + 1) + y.t(), 16 + 16 + 16),
        (lambda m, x: x.sum(0).expand(4, 4).relu(), 16 + 4 + 16),
        (lambda m, x: m.cache[:4].copy_(x).sum(), 16 + 1),
        (lambda m, x: torch.zeros(100, 4)[:4].copy_(x), 16 + 400),
    ],
)
def test_peak_memory(function, floats):
    assert sw.analyze(export(function, (ones(4, 4),), cache=nn.Buffer(ones(100, 4)))).peak_memory == 4 * floats


def test_a_gather_reads_only_what_it_takes():
    a = sw.analyze(export(lambda m, x: m.table(x), (ones(2).long(),), BATCH, table=nn.Embedding(1000, 8)))
    assert a.at(batch=3).traffic == 3 * (8 + 2 * 8 * 4)


def test_work_on_sizes_or_on_a_written_cache_is_not_done_at_load():
    def forward(m, x):
        m.cache[:2] = x[:2]
        return torch.arange(x.shape[0]), m.table[: x.shape[0]] * 2, m.cache + 1, m.table.exp()

    sizes = ({0: Dim("n", min=3, max=9)},)
    a = sw.analyze(export(forward, (ones(4),), sizes, cache=nn.Buffer(ones(7)), table=nn.Buffer(ones(10))))
    assert (str(a.flops), a.load_flops) == ("2*n+17", 10)


def test_an_operator_without_a_rule_keeps_its_shape_and_costs_an_unknown():
    a = sw.analyze(export(lambda m, x: torch.linalg.inv(torch.linalg.inv(x)), (ones(2, 4, 4),), BATCH)).at(batch=3)
    assert a.shape(a.outputs[0]) == (3, 4, 4)
    assert [gap.op_type for gap in a.gaps] == ["linalg_inv"] * 2
    assert len(a.flops.symbols) == len(a.traffic.symbols) == 2
    assert a.peak_memory == 3 * 3 * 16 * 4


def test_bilinear_contracts_one_operand_and_then_the_other():
    a = sw.analyze(export(lambda m, x, y: m.layer(x, y), (ones(2, 3), ones(2, 4)), layer=nn.Bilinear(3, 4, 5)))
    macs = 2 * 5 * 3 * 4 + 2 * 5 * 4
    assert (a.macs, a.flops) == (macs, 2 * macs + 2 * 5)


def test_fused_attention_has_four_projections_and_two_products():
    def forward(m, x):
        weights = ones(18, 6), ones(18), ones(6, 6), ones(6)
        return torch._native_multi_head_attention(x, x, x, 6, 2, *weights, need_weights=False)[0]

    a = sw.analyze(export(forward, (ones(3, 4, 6),)))
    assert (a.gaps, a.macs) == ((), 4 * (3 * 4 * 6 * 6) + 2 * (3 * 2 * 4 * 4 * 3))


@pytest.mark.parametrize(("mode", "neighbours"), [("nearest", 0), ("bilinear", 4), ("bicubic", 16)])
def test_grid_sampling_weighs_each_neighbour(mode, neighbours):
    inputs = ones(1, 2, 8, 8), ones(1, 3, 5, 2)
    a = sw.analyze(export(lambda m, x, grid: F.grid_sample(x, grid, mode, align_corners=False), inputs))
    assert (a.gaps, a.flops) == ((), 2 * 3 * 5 * 2 * neighbours)


@pytest.mark.parametrize("weighted", [False, True])
def test_an_embedding_bag_costs_the_rows_that_it_takes(weighted):
    def forward(m, ids, starts, weights):
        return m.bag(ids, starts, weights if weighted else None)

    inputs = ones(6).long(), torch.tensor([0, 2]), ones(6)
    small, large = (sw.analyze(export(forward, inputs, bag=nn.EmbeddingBag(n, 8, mode="sum"))) for n in (10, 1000))
    assert (large.gaps, large.flops, large.traffic) == ((), 6 * 8 * (1 + weighted), small.traffic)


def test_a_program_can_be_listed_without_its_shapes():
    assert "relu(" in sw.pretty_onnx(export(lambda m, x: x.relu(), (ones(2),)))
