"""Entering and leaving `torch_export_patches`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import shapewise as sw
from shapewise.compat import torch_export_patches

from support.examples import run_example
from support.shared import needs_shared


@pytest.fixture
def torch():
    from support.programs import torch  # which skips the test where there is none

    return torch


@pytest.fixture
def exported(torch):
    """A function that exports `x * y` and returns the program as text."""

    class Product(torch.nn.Module):
        def forward(self, x, y):
            return x * y

    shapes = [{0: torch.export.Dim.DYNAMIC}] * 2
    return lambda: str(torch.export.export(Product(), (torch.ones(3), torch.ones(3)), dynamic_shapes=shapes))


@pytest.fixture
def state(torch):
    """A function that returns all that the patches replace."""
    from shapewise.torch.patches import hooks, switch

    def read(hook):
        if isinstance(hook, switch.Attribute):
            return vars(hook.owner).get(hook.name)
        return dict(hook.table if isinstance(hook, switch.Entry) else hook.operator.py_kernels)

    known = hooks.checked()
    return lambda: [*map(read, known), torch.fx.experimental._config.backed_size_oblivious]


def fake_vectors(*sizes):
    import torch
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = torch._subclasses.FakeTensorMode(shape_env=ShapeEnv())
    return mode, [mode.from_tensor(torch.zeros(size), static_shapes=False) for size in sizes]


@needs_shared
def test_the_worked_example_prints_max(torch):
    printed, variables = run_example("torch_broadcast")
    assert "error The size of tensor a" in printed
    assert "output is FakeTensor(..., size=(Max(" in printed
    assert printed.splitlines()[-1].startswith("output shape is  torch.Size([Max(")
    assert variables["ep"].module()(torch.ones(1), torch.ones(4)).shape == (4,)


def test_nesting_and_leaving_restore_torch(exported, state):
    text, before = exported(), state()
    with torch_export_patches():
        with torch_export_patches():
            assert "Max(" in exported()
        assert "Max(" in exported()
    assert state() == before
    assert exported() == text
    assert "Max(" not in text


def test_an_exception_restores_torch(state):
    before = state()
    with pytest.raises(KeyError), torch_export_patches():
        assert state() != before
        raise KeyError
    assert state() == before


def test_cached_results_do_not_cross_the_border(torch):
    mode, (x, y) = fake_vectors(2, 3)
    for _ in range(2):
        with mode, pytest.raises(RuntimeError, match=r"broadcast|must match"):
            torch.ops.aten.mse_loss(x, y, 0)
        with torch_export_patches(), mode:
            assert str(torch.ops.aten.mse_loss(x, y, 0).shape[0]).startswith("Max(")


def test_fake_propagation_through_matmul(torch):
    from torch.fx.passes.fake_tensor_prop import FakeTensorProp

    mode, operands = fake_vectors((2, 4, 4), (3, 4, 4))
    with torch_export_patches():
        result = FakeTensorProp(torch.fx.symbolic_trace(lambda x, y: x @ y), mode).propagate(*operands)
    assert str(result.shape[0]).startswith("Max(")


def test_other_threads_are_unaffected(torch, exported):
    text = exported()
    with torch_export_patches(), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(lambda: torch.fx.experimental._config.backed_size_oblivious).result()
        assert pool.submit(exported).result() == text


def test_real_tensors_are_unaffected(torch):
    with torch_export_patches(), pytest.raises(RuntimeError, match="must match"):
        torch.ones(2) * torch.ones(3)


@pytest.mark.parametrize("missing", [True, False])
def test_a_different_torch_is_refused_before_any_change(torch, state, monkeypatch, missing):
    if missing:
        monkeypatch.delattr(torch.export._trace, "make_fake_inputs")
    else:
        monkeypatch.setattr(torch.export._trace, "make_fake_inputs", lambda other: None)
    before = state()
    with pytest.raises(sw.ShapewiseError, match=r"written for torch 2\.13.*make_fake_inputs"), torch_export_patches():
        pass
    assert state() == before


def test_arguments_of_onnx_diagnostic(state):
    before, inputs = state(), {"x": 1}
    with torch_export_patches(patch_torch=False, patch_transformers=False, stop_if_static=0, verbose=1) as modify:
        assert state() == before
        assert modify(inputs) is inputs


@pytest.mark.parametrize("name", ["patch_diffusers", "custom_patches", "misspelt"])
def test_what_is_not_done_is_refused(name):
    with pytest.raises(sw.ShapewiseError, match=f"does not support {name}"), torch_export_patches(**{name: True}):
        pass


def test_without_torch_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(sw.ShapewiseError, match=r"needs torch.*\[torch\]"), torch_export_patches():
        pass


def test_importing_does_not_import_torch():
    code = "import sys, shapewise.torch, shapewise.compat; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
