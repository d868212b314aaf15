"""A command that lacks a package names the extra that has all it needs."""

import sys

import pytest

from support.cli import DECODER, refusal
from support.shared import ROOT


@pytest.mark.parametrize(
    ("missing", "words", "extra"),
    [
        ("huggingface_hub.utils", ["hf://owner/repo/model.onnx"], "hub"),
        ("huggingface_hub.utils", ["llm", "hf://owner/repo"], "transformers"),
        ("onnxruntime", ["compare", DECODER, DECODER], "check"),
        ("onnxruntime", ["compare", ROOT / "examples" / "tiny-bert", DECODER], "export"),
    ],
)
def test_one_installation_is_enough(monkeypatch, missing, words, extra):
    monkeypatch.setitem(sys.modules, missing, None)
    assert f'pip install ".[{extra}]"' in refusal(*words)
