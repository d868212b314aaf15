"""Symbols, requirements, unknowns, control flow and weights of an exported program."""

from collections import namedtuple

import pytest

import shapewise as sw
from shapewise.torch import torch_export_patches

from support.programs import assert_true_to_torch, export, torch

nn, Dim, ones = torch.nn, torch.export.Dim, torch.ones


def conditions(analysis):
    return {each.condition for each in analysis.requirements}


def succeeds(action, *arguments):
    try:
        action(*arguments)
    except (sw.ShapeError, AssertionError, RuntimeError):
        return False
    return True


def test_dimensions_keep_their_names_and_ranges():
    h = Dim("h", min=4, max=100)
    sizes = {0: Dim("batch", max=64), 1: 2 * h}, {0: Dim.DYNAMIC, 1: h + 1}
    a = sw.analyze(export(lambda m, x, y: (x.flatten(), y + 1), (ones(2, 10), ones(3, 6)), sizes))
    assert set(a.symbols) == {"batch", "h", "xs_1_0"}
    assert str(a.shape("flatten")) == "(2*batch*h,)"
    assert conditions(a) == {"batch <= 64", "h >= 4", "h <= 100"}
    assert a.with_inputs({"xs_0": (1, 12), "xs_1": (1, 7)}).shape("flatten") == (12,)
    with pytest.raises(sw.ShapeError, match="batch <= 64"):
        a.at(batch=65)


def test_the_sizes_that_are_refused_are_those_that_the_program_refuses():
    def forward(m, x):
        return x[:5] if x.shape[0] % 3 else x

    program = export(forward, (ones(8),), ({0: Dim.AUTO},))
    a, module = sw.analyze(program), program.module()
    assert a.assumptions == ()
    accepted = [n for n in range(1, 12) if succeeds(module, ones(n))]
    assert [n for n in range(1, 12) if succeeds(a.at, {"xs_0_0": n})] == accepted != list(range(1, 12))


def test_guards_reach_inputs_inside_containers():
    Pair = namedtuple("Pair", "keys values")

    def forward(m, nested):
        return [x + (x.shape[0] % 2 == 0 and 1) for x in (nested["a"][0], nested["b"].values)]

    inputs, auto = ({"a": [ones(4)], "b": Pair(ones(3), ones(6))},), {0: Dim.AUTO}
    a = sw.analyze(export(forward, inputs, ({"a": [auto], "b": Pair(None, auto)},)))
    assert (conditions(a), a.assumptions) == ({f"{name} % 2 == 0" for name in a.symbols}, ())


@pytest.mark.parametrize("function", [lambda m, x: x[:2], lambda m, x: x.squeeze()])
def test_a_size_of_one_is_refused_where_the_recorded_shapes_would_be_wrong(function):
    program = export(function, (ones(4, 3),), ({0: Dim.AUTO},))
    a = sw.analyze(program)
    assert_true_to_torch(a, program, ones(2, 3))
    with pytest.raises(sw.ShapeError):
        a.at(xs_0_0=1)


def test_two_dimensions_that_broadcast():
    with torch_export_patches():
        a = sw.analyze(export(lambda m, x, y: x * y, (ones(3), ones(3)), ({0: Dim("p")}, {0: Dim("q")})))
    assert [a.at(p=p, q=q).flops for p, q in [(1, 1), (1, 4), (5, 1), (3, 3)]] == [1, 4, 5, 3]
    with pytest.raises(sw.ShapeError):
        a.at(p=2, q=3)


def test_an_integer_input_is_a_symbol():
    a = sw.analyze(export(lambda m, x, n: x.repeat(n // 2), (ones(3), 8), (None, Dim.DYNAMIC)))
    assert a.at(xs_1=11).shape("repeat") == (15,)


def test_float_arithmetic_on_sizes():
    program = export(lambda m, x: nn.functional.interpolate(x, scale_factor=1.5), (ones(1, 2, 8),), ({2: Dim.AUTO},))
    a = assert_true_to_torch(sw.analyze(program), program, ones(1, 2, 7))
    assert a.assumptions == ("float arithmetic on sizes is exact",)


def test_a_size_that_rounding_may_move_has_a_name_that_at_settles():
    def forward(m, x):
        return nn.functional.interpolate(x, scale_factor=0.7)[..., 1:].exp()

    a = sw.analyze(export(forward, (ones(1, 2, 18),), ({2: Dim.AUTO},)))
    assert a.unknowns[0].about == 7 * a.shape(a.inputs[0])[2] // 10
    for n in (90, 91):  # 62 and 63, where fractions give 63 for both
        assert a.at({a.symbols[0]: n}).shape(a.outputs[0]) == forward(None, ones(1, 2, n)).shape


def test_sizes_that_depend_on_the_data_are_unknowns_with_bounds():
    def forward(m, x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= 7)
        return x[x > 0].repeat(2), torch.zeros(n) + 1

    a = sw.analyze(export(forward, (ones(4), torch.tensor(3)), ({0: Dim("n")}, None)))
    bounds = {str(unknown.bound): unknown.name for unknown in a.unknowns}
    assert a.gaps == ()
    assert bounds.keys() == {"n", "7"}
    sized = a.at({"n": 5, bounds["n"]: 3, bounds["7"]: 6})
    assert [sized.shape(name) for name in a.outputs] == [(6,), (6,)]


def test_wrappers_are_inlined():
    def forward(m, x):
        with torch.no_grad():
            y = m.layer(x)
            with torch.autocast("cpu", torch.bfloat16):
                y = m.layer(y)
        return m.layer(y.float())

    a = sw.analyze(export(forward, (ones(2, 4),), layer=nn.Linear(4, 4)))
    assert [(node.module, node.macs) for node in a.nodes if node.macs] == [("layer", 32)] * 3
    assert (a.parameters, a.gaps) == (20, ())


def test_cond_costs_its_costlier_branch_unless_the_sizes_choose():
    def forward(m, x):
        branches = (lambda t: t @ m.weight), (lambda t: t[:, :2] + 1)
        return torch.cond(x.sum() > 0, *branches, (x,)), torch.cond(x.shape[0] > 4, *branches, (x,))

    a = sw.analyze(export(forward, (ones(3, 4),), ({0: Dim("n")},), weight=nn.Parameter(ones(4, 5))))
    assert [a.at(n=n).macs for n in (4, 5)] == [4 * 20, 2 * 5 * 20]
    assert [a.at(n=n).shape(a.outputs[1]) for n in (4, 5)] == [(4, 2), (5, 5)]
    assert [unknown.bound for unknown in a.unknowns] == [5]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_count_once(device, tmp_path):
    with torch.device(device):
        layers = {"table": nn.Embedding(10, 4), "mix": nn.Linear(4, 4, False), "head": nn.Linear(4, 10, False)}
        layers["head"].weight = layers["table"].weight
        layers |= {"again": nn.Linear(4, 4, False), "scale": nn.Buffer(ones(4)), "shift": ones(4)}
        tokens = ones(2).long()
    program = export(lambda m, x: m.head(m.again(m.mix(m.table(x))) * m.scale + m.shift), (tokens,), **layers)
    torch.export.save(program, tmp_path / "tied.pt2")
    for a in map(sw.analyze, (program, tmp_path / "tied.pt2")):
        assert (a.parameters, a.weight_bytes) == (72, 320)  # its buffer of 8 is no parameter
