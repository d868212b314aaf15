"""A checkpoint's answers from the trace cache are those of a fresh trace."""

import json

import pytest

import shapewise as sw
from shapewise.analysis import loading
from shapewise.io.trace_cache import customising, faults, recall

from support.checkpoints import BASE
from support.cli import run

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

SMALL = BASE | {"num_hidden_layers": 1}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 16}


@pytest.fixture
def traces(trace_folder, monkeypatch):
    """The checkpoints that were built."""
    built, trace = [], loading._trace_checkpoint
    monkeypatch.setattr(
        loading, "_trace_checkpoint", lambda files, **named: built.append(files) or trace(files, **named)
    )
    monkeypatch.setattr(recall, "software_key", lambda: "this")  # the source may be edited while the tests run
    monkeypatch.setattr(customising, "_imported", set())
    customising.accept_imported_code()  # whatever other tests have left behind
    return built


def configured(folder, **entries):
    (folder / "config.json").write_text(json.dumps(SMALL | entries))
    return folder


def test_a_decoder(tmp_path, traces, trace_folder):
    folder = configured(
        tmp_path, model_type="mistral", num_key_value_heads=2, sliding_window=8, quantization_config=AWQ
    )
    fresh = sw.analyze(folder, trace_cache=False)
    assert list(trace_folder.iterdir()) == []
    printed, kept = run("llm", folder, "--device", "l4"), sw.analyze(folder)
    assert (printed.status, "AWQ" in printed.out) == (0, True)
    assert run("llm", folder, "--device", "l4") == printed
    assert kept.to_dict() == fresh.to_dict()
    assert kept.llm(batch=3).to_dict() == fresh.llm(batch=3).to_dict() != fresh.llm(batch=4).to_dict()
    assert (kept.inner.source.formulas, kept.inner.source.proto) == (
        fresh.inner.source.formulas,
        fresh.inner.source.proto,
    )
    assert len(traces) == 2


def test_a_step_of_training_at_other_sizes(tmp_path, traces):
    folder = configured(tmp_path, model_type="llama")

    def figures(**options):
        return sw.analyze(folder, train="sgd", **options).at(batch=2, seq=7).to_dict()

    assert figures(trace_cache=False) == figures() == figures()
    assert len(traces) == 2


def test_a_fault_of_the_machine_in_a_model_s_code_is_noticed():
    from shapewise.torch.exporting import blaming_its_line

    before = faults.faults_seen()
    for error in (ValueError(), OSError()):
        with pytest.raises(sw.ModelError), blaming_its_line("cannot trace"):
            raise error
    assert faults.faults_seen() == before + 1


def test_the_option_turns_it_off(tmp_path, traces, trace_folder, monkeypatch):
    monkeypatch.setattr(recall.store, "user_store", pytest.fail)
    assert run("llm", configured(tmp_path), "--no-trace-cache").status == 2
    assert len(traces) == 1


def test_a_registered_class_or_another_default_keeps_the_cache_out(traces, monkeypatch):
    class Mine(transformers.PreTrainedConfig):
        model_type = "mine"

    registry = transformers.CONFIG_MAPPING
    monkeypatch.setattr(registry, "_extra_content", {})
    customising.accept_imported_code()
    assert not customising.is_customised()
    for mode in (torch.device("meta"), torch.autocast("cpu"), torch.no_grad()):
        with mode:
            assert customising.is_customised()
    transformers.AutoConfig.register("mine", Mine)
    assert customising.is_customised()
