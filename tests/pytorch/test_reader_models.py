"""Whole models: the exported program, its ONNX export and torch's own counter agree."""

import runpy
import subprocess
import sys

import pytest

import shapewise as sw

from support.programs import assert_true_to_torch, counted_macs, export, torch
from support.shared import ROOT

nn, Dim = torch.nn, torch.export.Dim
EXAMPLE = ROOT / "examples" / "llama_7b.py"


def cnn():
    layers = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding=1, groups=4), nn.ConvTranspose2d(8, 6, 2, 2, groups=2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 5)),
    )
    sizes = {0: Dim("batch"), 2: 4 * Dim("h", min=2, max=64)}
    return export(lambda m, x: m.layers(x), (torch.randn(2, 3, 16, 16),), (sizes,), layers=layers), (3, 3, 24, 16)


def vit():
    def forward(m, x):
        patches = m.patches(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([m.token.expand(x.shape[0], -1, -1), patches], 1)
        return m.head(m.encoder(tokens)[:, 0])

    layers = {
        "patches": nn.Conv2d(3, 16, 4, 4),
        "token": nn.Parameter(torch.randn(1, 1, 16)),
        "encoder": nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=True),
        "head": nn.Linear(16, 5),
    }
    return export(forward, (torch.randn(2, 3, 8, 8),), ({0: Dim("batch")},), **layers), (3, 3, 8, 8)


def decoder():
    llama = runpy.run_path(str(EXAMPLE))["Llama"](vocabulary=50, width=32, hidden=48, layers=1, heads=4, kv_heads=2)
    sizes = {0: Dim("batch"), 1: Dim("seq", max=64)}
    return export(lambda m, x: m.llama(x), (torch.zeros(2, 5, dtype=torch.long),), (sizes,), llama=llama), (3, 7)


@pytest.mark.parametrize("make", [cnn, vit, decoder])
def test_macs_agree_with_onnx_and_with_torch(make):
    pytest.importorskip("onnxscript")
    program, shape = make()
    x = torch.ones(shape, dtype=program.example_inputs[0][0].dtype)
    expected, decomposed = counted_macs(program.module(), x), program.run_decompositions()
    for form in (program, decomposed):
        a = sw.analyze(form)
        assert a.symbols[0] == "batch"
        assert (a.gaps, a.assumptions, a.conflicts) == ((), (), ())
        sized = assert_true_to_torch(a, form, x)
        assert sized.macs == expected
        assert sized.plan().size >= sized.peak_memory
    twin = sw.analyze(torch.onnx.export(decomposed, verbose=False, optimize=False).model)
    assert twin.with_inputs({twin.inputs[0]: shape}).macs == expected


def test_llama_7b_on_the_meta_device():
    pytest.importorskip("resource")
    run = f"import resource, runpy; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
    report = "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    result = subprocess.run([sys.executable, "-c", f"{run}; {report}"], capture_output=True, text=True, check=True)
    parameters, doubled_macs, requirements, _, most_memory = result.stdout.splitlines()
    assert parameters == "parameters: 6,738,415,616"
    assert doubled_macs == "2*macs: 13214154752*batch*seq+524288*batch*seq*seq"
    assert requirements == "requirements: seq <= 4096"
    assert int(most_memory) * (1 if sys.platform == "darwin" else 1024) < 2 * 10**9
