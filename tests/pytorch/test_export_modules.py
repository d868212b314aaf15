"""`export` of modules. Expected values come from the modules themselves."""

import dataclasses
import math

import numpy as np
import pytest

import shapewise as sw

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

from support.exports import error, run, session_of  # noqa: E402


class Module(torch.nn.Module):
    """A Linear from 4 to 300 features, whose weight is large enough to be stored apart, and then a function."""

    def __init__(self, after=lambda y: y):
        super().__init__()
        self.linear, self.after = torch.nn.Linear(4, 300), after

    def forward(self, x):
        return self.after(self.linear(x))


SHAPES = {"x": ("batch", "seq", 4)}


def assert_equal_at(result, module, *shapes):
    session = session_of(result.model.SerializeToString())
    for shape in shapes:
        x = torch.randn(shape)
        assert error(run(session, {"x": x})["output"], module(x)) < 1e-5


def test_a_module_in_training_is_exported_for_inference_and_left_as_it_was(tmp_path):
    module = Module(torch.nn.Dropout(0.5))
    result = sw.export(module, SHAPES)
    assert module.training and module.after.training
    assert_equal_at(result, module.eval(), (1, 1, 4), (3, 200, 4))
    assert result.after.shape("output") == (*result.after.shape("x")[:2], 300)
    assert len(result.export.verification.runs) >= 3 and result.verification.runs
    result.save(tmp_path / "new" / "m.onnx")
    assert [each.name for each in (tmp_path / "new").iterdir()] == ["m.onnx"]
    assert b"test_export_modules" not in result.path.read_bytes()


def test_a_baked_size_is_an_error_with_its_line_unless_it_is_fixed():
    module = Module(lambda y: y / int(y.shape[1]))
    with pytest.raises(sw.ShapeError, match=r"bakes in seq=\d+ \(axis 1 of 'x'\), at test_export_modules.py:\d+ \(mod"):
        sw.export(module, SHAPES)
    assert_equal_at(sw.export(module, SHAPES, fix={"seq": 5}, at={"seq": 5, "batch": 2}), module, (3, 5, 4))


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y * 2 if y.shape[1] > 700 else y,
        lambda y: y * 2 if y.shape[0] == 1 else y,
        lambda y: y * 2 if y.shape[1] > 10**11 else y,
        lambda y: y * 2 if y.shape[0] > 9 and y.shape[1] > 200 else y,
        lambda y: y * 2 if all([y.shape[0] > 9, y.shape[1] > 200]) else y,
        lambda y: y * 2 if y.shape[1] ** 0.5 > 20 else y,
        lambda y: y[:, : int(y.shape[1] // 64)],
    ],
    ids=["long", "one", "too long to run", "nested", "combined", "root", "formula as a number"],
)
def test_a_branch_on_a_size_is_refused(after):
    with pytest.raises(sw.VerificationError, match=r"test_export_modules.py:\d+ \(lambda y"):
        sw.export(Module(after), SHAPES)


def test_the_general_side_of_a_branch_is_found():
    module = Module(lambda y: torch.nn.functional.pad(y, (0, 0, 0, -y.shape[1] % 4)) if y.shape[1] % 4 else y)
    result = sw.export(module, [(torch.randn(2, 8, 4),), (torch.randn(3, 12, 4),)])
    assert_equal_at(result, module, (1, 4, 4), (2, 5, 4))


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = torch.nn.LSTM(4, 2, batch_first=True, bidirectional=True)
        self.encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)

    def forward(self, x):
        causal = torch.nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.encoder(self.recurrent(x)[0], causal) / math.sqrt(x.shape[1])


def test_the_layers_of_torch_take_any_length_even_inside_a_wrapper():
    module = Layers().eval()
    assert_equal_at(sw.export(torch.nn.DataParallel(module), SHAPES), module, (1, 1, 4), (3, 90, 4))


def test_what_cannot_be_converted_or_returned_is_named():
    with pytest.raises(sw.ModelError, match=r"cannot convert aten\.sort\.stable"):
        sw.export(Module(lambda y: y.sort(stable=True)[1]), [(torch.ones(2, 4),)])
    (warning,) = sw.export(Module(lambda y: (y, object())), (torch.ones(2, 4),)).export.warnings
    assert "output.1 is no tensor" in warning


def test_a_check_that_the_export_lost_is_reported():
    def checked(y):
        assert y.shape[1] <= 200
        return y

    (warning,) = sw.export(Module(checked), SHAPES).export.warnings
    assert "torch needs seq <= 200" in warning


def test_outputs_that_could_show_no_fault_are_verified_only_in_part():
    (limit,) = sw.export(Module(lambda y: y * 0), (torch.ones(2, 4),)).export.verification.limits
    assert "show little" in limit


def test_a_module_with_state_is_refused_and_keeps_it():
    module = Module(lambda y: y + module.calls.add_(1))
    module.register_buffer("calls", torch.zeros(()))
    with pytest.raises(sw.VerificationError, match="when it is called again"):
        sw.export(module, SHAPES)
    assert module.calls == 0


def test_an_export_that_differs_from_torch_is_refused():
    module = Module(lambda y: y * 1.01 if torch.compiler.is_exporting() else y)
    with pytest.raises(sw.VerificationError, match="the export's 'output' differs"):
        sw.export(module, SHAPES)
    assert sw.export(module, SHAPES, tolerance=0.1).export.verification.error > 1e-3


@dataclasses.dataclass
class Scores:
    scores: torch.Tensor
    queries: torch.Tensor


class Matching(torch.nn.Module):
    def forward(self, queries, keys, scale=1.0):
        return Scores(torch.bmm(queries, keys.mT) * scale, queries)


def test_axes_are_inferred_from_examples_and_tied_only_where_they_must_be():
    examples = [
        {"queries": torch.randn(b, n, 4), "keys": torch.randn(b, n, 4), "scale": 2} for b, n in ((1, 3), (2, 6))
    ]
    result = sw.export(Matching(), examples)
    shapes = {name: tuple(map(str, result.after.shape(name))) for name in result.after.inputs}
    assert shapes == {"queries": ("batch", "queries_1", "4"), "keys": ("batch", "keys_1", "4")}
    feeds = {"queries": torch.randn(5, 2, 4), "keys": torch.randn(5, 9, 4)}
    outputs = run(session_of(result.model.SerializeToString()), feeds)
    assert error(outputs["scores"], Matching()(**feeds, scale=2).scores) < 1e-5
    np.testing.assert_array_equal(outputs["output.queries"], feeds["queries"])


class Nested(torch.nn.Module):
    def forward(self, batch, levels):
        return batch["image"] - levels[0], levels[1] * 2


def test_inputs_in_containers_are_named_by_their_paths_which_compare_follows():
    result = sw.export(Nested(), {"batch": {"image": ("n", 3)}, "levels": [("n", 3), ("m",)]})
    assert (result.after.inputs, result.after.outputs) == (
        ("batch.image", "levels.0", "levels.1"),
        ("output.0", "output.1"),
    )
    assert sw.compare(Nested(), result).passed


@pytest.mark.parametrize(
    ("module", "inputs", "options", "message"),
    [
        (Module(), None, {}, "needs `inputs`"),
        (Module(), [(torch.ones(2, 4),), (torch.ones(2, 3, 4),)], {}, "example 2 has x .*rank 3"),
        (Module(), SHAPES, {"fix": {"length": 3}}, "unknown symbol 'length'"),
        (Module(), SHAPES, {"fix": {"seq": 3}, "at": {"seq": 4}}, "seq is fixed to 3"),
        (Module(), SHAPES, {"opset": 17}, "from 18 on"),
        (Module(), SHAPES, {"target": "tensorrt"}, "unknown target"),
        (Module().bfloat16(), SHAPES, {}, r"call \.float\(\)"),
        (Module().to("meta"), SHAPES, {}, "weights without values"),
        ("missing.onnx", None, {}, "give an nn.Module, a folder"),
    ],
)
def test_bad_requests_are_refused(module, inputs, options, message):
    with pytest.raises(sw.ShapewiseError, match=message):
        sw.export(module, inputs, **options)
