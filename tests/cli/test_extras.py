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
        ("huggingface_hub.utils", ["compare", "hf://owner/repo", DECODER], "export"),
        ("onnxruntime", ["compare", DECODER, DECODER], "check"),
        ("onnxruntime", ["compare", ROOT / "examples" / "tiny-bert", DECODER], "export"),
    ],
)
def test_one_installation_is_enough(monkeypatch, missing, words, extra):
    monkeypatch.setitem(sys.modules, missing, None)
    assert f'pip install ".[{extra}]"' in refusal(*words)


def test_a_bare_repository_may_need_either_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub.utils", None)
    said = refusal("hf://owner/repo")
    assert 'pip install ".[hub]"' in said
    assert "a checkpoint needs the transformers extra" in said
