"""Checkpoints from their configuration, against real runs of tiny ones."""

import json

import pytest

import shapewise as sw

from support.checkpoints import BASE, BATCH, GROUPED, TINY, differences, real_model, real_step, tiny
from support.cli import refusal, run, run_json

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("kind", ["gemma2", "deepseek_v3", "mamba"])
def test_the_figures_are_those_of_a_real_run(kind, tmp_path):
    assert not differences(tiny(kind), tmp_path)


SHARING = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention"] * 4, "sliding_window": 8, "laurel_rank": 4}
SHARING |= {
    "vocab_size_per_layer_input": 96,
    "hidden_size_per_layer_input": 8,
    "activation_sparsity_pattern": [0.0] * 4,
}
SPARSE = TINY["deepseek_v3"] | {"index_topk": 8, "index_n_heads": 2, "index_head_dim": 8, "num_hidden_layers": 1}
ROTARY = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("kind", "entries"),
    [
        pytest.param("gemma3n_text", GROUPED | SHARING | {"altup_num_inputs": 2}, id="layers share a cache"),
        pytest.param("deepseek_v32", SPARSE, id="the code tests a length"),
        pytest.param("llama", ROTARY, id="the rotary table depends on the length"),
        pytest.param("jetmoe", {"kv_channels": 8, "num_key_value_heads": 2}, id="a loop over experts"),
    ],
)
def test_so_are_they_where(kind, entries, tmp_path):
    assert not differences(tiny(kind, **entries), tmp_path)


@pytest.mark.parametrize(
    "is_special",
    [lambda attention: attention.layer_idx == 2, lambda attention: attention.config.special[attention.layer_idx]],
)
def test_a_layer_that_only_its_index_sets_apart_is_traced(is_special, tmp_path, monkeypatch):
    layer = transformers.models.gpt_neox.modeling_gpt_neox.GPTNeoXLayer
    forward = layer.forward

    def with_more(self, hidden, *arguments, **named):
        return forward(self, self.mlp(hidden) if is_special(self.attention) else hidden, *arguments, **named)

    monkeypatch.setattr(layer, "forward", with_more)
    assert not differences(tiny("gpt_neox", special=[False, False, True, False]), tmp_path)


def test_code_that_works_otherwise_at_long_contexts_is_sized_for_those(tmp_path, monkeypatch):
    layer = transformers.models.llama.modeling_llama.LlamaDecoderLayer
    forward = layer.forward

    def with_more(self, hidden, *arguments, cache, **named):
        hidden = self.mlp(hidden) if cache.get_seq_length() >= 10 else hidden
        return forward(self, hidden, *arguments, cache=cache, **named)

    monkeypatch.setattr(layer, "forward", with_more)
    (config := tiny("llama", num_hidden_layers=1)).save_pretrained(tmp_path)
    analysis = sw.analyze(tmp_path)
    assert list(map(str, analysis.requirements)) == ["past >= 10"]
    assert analysis.at(batch=BATCH, seq=1, past=20).macs == real_step(real_model(config), 20, 1)[2]
    assert analysis.llm().context_limit == config.max_position_embeddings


def test_a_real_limit_stays_and_is_exact(tmp_path):
    tiny("gpt_neo", num_hidden_layers=1, attention_types=[[["global"], 1]], max_position_embeddings=40).save_pretrained(
        tmp_path
    )
    analysis = sw.analyze(tmp_path)
    assert analysis.at(batch=1, seq=1, past=39).shape("present.0.keys") == (1, 4, 40, 8)
    with pytest.raises(sw.ShapeError):
        analysis.at(batch=1, seq=2, past=39)


def test_experts_that_are_rows_of_a_table_are_refused(tmp_path):
    tiny("doge", num_hidden_layers=1, is_moe=True, num_experts=16, num_experts_per_tok=2).save_pretrained(tmp_path)
    assert "rows of a table" in refusal("llm", tmp_path)


def test_states_that_are_kept_on_modules_count(tmp_path):
    blocks = {"block_types": ["recurrent", "attention"], "num_hidden_layers": 2, "attention_window_size": 8}
    tiny("recurrent_gemma", lru_width=32, conv1d_width=4, num_key_value_heads=1, **blocks).save_pretrained(tmp_path)
    recurrence, convolution, keys_and_values = 32, 3 * 32, 2 * 7 * 8
    assert sw.analyze(tmp_path).llm(context=99).cache_bytes == 4 * (recurrence + convolution + keys_and_values)


DBRX = {"d_model": 32, "n_heads": 4, "n_layers": 4, "vocab_size": 96}
DBRX["attn_config"] = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}
DBRX["ffn_config"] = {"hidden_size": 32, "ffn_hidden_size": 48, "moe_num_experts": 8, "moe_top_k": 2}
LLAMA4 = BASE | GROUPED | {"num_local_experts": 8, "num_experts_per_tok": 2, "no_rope_layers": [1] * 4}


@pytest.mark.parametrize(("kind", "entries"), [("llama4_text", LLAMA4), ("dbrx", DBRX)])
def test_only_the_chosen_experts_run_though_the_code_has_all_or_a_loop(kind, entries, tmp_path):
    analysis = sw.analyze(configured(tmp_path, model_type=kind, **entries))
    expert, attention, router, head = 3 * 32 * 48, 2 * 32 * 32 + 2 * 32 * 16, 32 * 8, 32 * 96
    assert analysis.parameters - analysis.llm().active_parameters == 4 * 6 * expert
    running = 3 if kind == "llama4_text" else 2  # with its shared expert
    scores = 2 * 32 * (5 + 3)
    rows = {row.name: row.macs for row in analysis.at(batch=1, seq=3, past=5).breakdown("module", depth=3).rows}
    assert rows["lm_head"] == 3 * head
    assert [macs for name, macs in rows.items() if name[-1:].isdigit()] == [
        3 * (running * expert + attention + router + scores)
    ] * 4


def test_depth_costs_no_tracing(tmp_path, monkeypatch):
    layer, calls = transformers.models.llama.modeling_llama.LlamaMLP, []
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    analysis = sw.analyze(configured(tmp_path, model_type="llama", **BASE | {"num_hidden_layers": 9}))
    assert len(calls) == 2 and len(analysis.inputs) == len(analysis.outputs) == 19
    rows = {row.name: (row.macs, row.parameters) for row in analysis.breakdown("module", depth=3).rows}
    assert rows["model.layers.8"] == rows["model.layers.0"]


def configured(folder, **entries):
    (folder / "config.json").write_text(json.dumps(entries), encoding="utf-8-sig")
    return folder


def test_experts_that_a_token_does_not_meet_are_not_active(tmp_path):
    entries = BASE | {
        "num_key_value_heads": 2,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 99,
    }
    found = run_json(
        "llm", configured(tmp_path, model_type="mixtral", auto_map={"AutoConfig": "own.Config"}, **entries)
    )
    assert found["parameters"] - found["active_parameters"] == 4 * 6 * 3 * 32 * 48
    assert (found["context_limit"], found["cache_bytes_per_token"]) == (99, 4 * 2 * 2 * 8 * 4)


def test_what_is_no_known_decoder_is_refused(tmp_path):
    assert "never run" in refusal(configured(tmp_path, model_type="own", auto_map={"AutoConfig": "own.Config"}))
    assert "names no model_type" in refusal(configured(tmp_path))


def test_a_model_exports_with_its_cache():
    import torch

    from shapewise.torch import torch_export_patches

    config = transformers.LlamaConfig(**BASE | {"num_hidden_layers": 1})
    model, ids = transformers.LlamaForCausalLM(config).eval().requires_grad_(False), torch.ones(2, 3, dtype=torch.int64)
    with torch_export_patches(patch_transformers=True, patch_torch=False):
        program = torch.export.export(model, (ids,), {"past_key_values": model(ids).past_key_values})
    shapes = list(map(sw.analyze(program).shape, sw.analyze(program).outputs))
    assert shapes.count((2, 4, 6, 8)) == 2


@pytest.mark.parametrize("kind", ["gpt2", "opt"])
def test_a_table_of_positions_ends(kind, tmp_path):
    entries = BASE | {"num_hidden_layers": 1, "max_position_embeddings": 40, "word_embed_proj_dim": 32}
    analysis = sw.analyze(configured(tmp_path, model_type=kind, **entries))
    assert analysis.at(batch=1, seq=10, past=30).shape("logits") == (1, 10, 96) and analysis.llm().context_limit == 40
    with pytest.raises(sw.ShapeError, match=r"past\+seq <= 40"):
        analysis.at(batch=1, seq=10, past=31)


def test_what_fits_keeps_to_a_limit_that_only_the_configuration_states(tmp_path):
    folder = configured(tmp_path, model_type="llama", **BASE | {"num_hidden_layers": 1, "max_position_embeddings": 40})
    analysis = sw.analyze(folder)
    assert analysis.at(batch=1, seq=11, past=30).shape("logits") == (1, 11, 96)  # rotary positions have no end
    prompt = analysis.at(batch=1, past=30).fit("1GB")
    assert (prompt.largest, prompt.limited_by) == (10, ["seq <= 10"])
    assert analysis.at(batch=1, seq=1).largest("past", "1GB") == 39
    assert [analysis.at(batch=1, seq=seq, past=30).fit("1GB").fits for seq in (10, 11)] == [True, False]
    refused = run("fit", folder, "--memory", "1GB", "--at", "seq=11,past=30")
    assert refused.status == 1 and "the model's own limit is 40 tokens" in refused.out

    smaller = analysis.at(batch=1, seq=5, past=30)
    tight = analysis.at(batch=1, past=30).fit(smaller.weight_bytes + smaller.peak_memory, runtime="arena")
    assert (tight.largest, tight.limited_by) == (5, [])
