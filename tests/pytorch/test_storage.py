"""The bytes of a checkpoint's weights, by hand arithmetic and against files that transformers saves."""

import json
import struct

import pytest

import shapewise as sw

from support.cli import refusal, run

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

LLAMA = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 100, "dtype": "float16"}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 1}
ATTENTION, MLP, TABLE, NORMS = 2 * 128 * 128 + 2 * 64 * 128, 3 * 256 * 128, 100 * 128, 3 * 128
LINEAR, ROWS, COLUMNS = ATTENTION + MLP, 2 * 128 + 2 * 64 + 2 * 256 + 128, 6 * 128 + 256
REST = 2 * (2 * TABLE + NORMS)


def configured(folder, quantization=None, **entries):
    (folder / "config.json").write_text(json.dumps(LLAMA | entries | {"quantization_config": quantization}))
    return folder


def with_headers(path, tensors):
    """A safetensors file that ends after its header. Each tensor is a type, its bits and a shape."""
    header, end = {}, 0
    for name, (dtype, bits, *shape) in tensors.items():
        start, end = end, end + bits * torch.Size(shape).numel() // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    return end


def stored_bytes(folder):
    """Without tracing, which these do not bear on."""
    from shapewise.io.checkpoint import Location
    from shapewise.io.checkpoint_files import read_files
    from shapewise.torch.checkpoints import describe_checkpoint

    storage = describe_checkpoint(read_files(Location(folder / "config.json", "", "")))[1].storage
    return storage.weights_refusal or sum(each.nbytes for each in storage.weights.values())


def compressed(layout, ignore=("lm_head",), targets=("Linear",), **weights):
    groups = {"group_0": {"targets": list(targets), "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "ignore": list(ignore), "config_groups": groups}


AWQ, GPTQ = {"quant_method": "awq", "bits": 4, "group_size": 64}, {"quant_method": "gptq", "bits": 4, "group_size": 64}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def grouped(count):
    return count // 2 + count // 64 * 20 // 8


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (AWQ, grouped(LINEAR)),
        (AWQ | {"modules_to_not_convert": ["self_attn"]}, grouped(MLP) + 2 * ATTENTION),
        (AWQ | {"modules_to_not_convert": ["*.mlp", "gate"]}, grouped(ATTENTION) + 2 * MLP),
        (AWQ | {"modules_to_not_convert": ["mlp.gate", "layers.00"]}, grouped(LINEAR)),
        (GPTQ, grouped(LINEAR) + 4 * COLUMNS),
        (GPTQ | {"bits": 8, "group_size": -1}, LINEAR + 3 * ROWS + 4 * COLUMNS),
        (GPTQ | {"lm_head": True}, grouped(LINEAR + TABLE) + 4 * (COLUMNS + 128) - 2 * TABLE),
        (GPTQ | {"dynamic": {"-:.*mlp.*": {}}}, grouped(ATTENTION) + 4 * 4 * 128 + 2 * MLP),
        (NF4, LINEAR // 2 + 4 * LINEAR // 64),
        (NF4 | {"bnb_4bit_use_double_quant": True}, LINEAR // 2 + LINEAR // 64 + 4 * LINEAR // 64 // 256),
        ({"load_in_8bit": True}, LINEAR + 4 * ROWS),
        ({"load_in_8bit": True, "llm_int8_skip_modules": []}, LINEAR + 4 * (ROWS + 100) - TABLE),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, LINEAR + 4 * 10),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.0.mlp.up_proj"]}, LINEAR + 4 * 6 + MLP // 3),
        ({"quant_method": "fbgemm_fp8"}, LINEAR + 4 * ROWS),
        (compressed("int-quantized", strategy="channel"), LINEAR + 2 * ROWS),
        (compressed("pack-quantized", num_bits=4, group_size=64, symmetric=False), grouped(LINEAR)),
        (compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16), LINEAR // 2 + LINEAR // 16),
        (compressed("float-quantized", targets=["re:.*mlp"], type="float"), MLP + 2 * 3 + 2 * ATTENTION),
        (compressed("int-quantized", ignore=[]), LINEAR + 2 * 8 - TABLE),
        (compressed("dense", num_bits=4), 2 * LINEAR),
    ],
)
def test_each_method_by_its_configuration(tmp_path, quantization, expected):
    assert stored_bytes(configured(tmp_path, quantization)) == expected + REST


@pytest.mark.parametrize(("version", "left"), [("4.50.0", MLP), ("5.1.0", 0)])
def test_what_bitsandbytes_skips_depends_on_the_release_that_saved_it(tmp_path, version, left):
    folder = configured(tmp_path, NF4 | {"llm_int8_skip_modules": ["lm_head", "mlp"]}, transformers_version=version)
    assert stored_bytes(folder) == (LINEAR - left) * 9 // 16 + 2 * left + REST


def test_experts_are_named_as_the_files_have_them(tmp_path):
    folder = configured(tmp_path, AWQ | {"modules_to_not_convert": ["gate", "w3"]}, **EXPERTS)
    assert stored_bytes(folder) == grouped(ATTENTION + 4 * MLP * 2 // 3) + 2 * (4 * MLP // 3 + 4 * 128) + REST


def test_settings_in_a_file_of_their_own(tmp_path):
    (configured(tmp_path) / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 64}')
    assert stored_bytes(tmp_path) == grouped(LINEAR) + REST


@pytest.mark.parametrize(
    ("quantization", "reason"),
    [
        ({"bits": 4, "group_size": 64}, "the method is unknown"),
        (AWQ | {"bits": "four"}, "'four' is no number of bits"),
        (AWQ | {"modules_to_not_convert": [3]}, "no list of modules"),
        ({"quant_method": "gptq"}, "missing or odd: 'bits'"),
        ({"quant_method": "mxfp4"}, "names none of the model's matrices"),
        (compressed("marlin-24"), "the format is 'marlin-24'"),
        (compressed("dense") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
    ],
)
def test_what_is_not_understood_is_not_counted(tmp_path, quantization, reason):
    assert reason in stored_bytes(configured(tmp_path, quantization))


def test_an_unknown_method_needs_the_type_from_the_user(tmp_path):
    analysis = sw.analyze(configured(tmp_path, {"quant_method": "hqq", "kv_cache_scheme": {"num_bits": 2}}))
    with pytest.raises(sw.UsageError, match=r"hqq .* not understood .* --weights"):
        analysis.llm(cache="int8")
    with pytest.raises(sw.UsageError, match=r"KV cache .* --cache"):
        analysis.llm(weights="int8")
    with pytest.raises(sw.UsageError, match="quantization_config"):
        analysis.at(batch=1, seq=1, past=1).fit("1GB")
    assert analysis.llm(weights="int8", cache="int8").weight_bytes == LINEAR + 2 * LINEAR // 128 + REST


def test_a_quantised_weight_is_read_at_its_stored_size(tmp_path):
    plain, narrow = (sw.analyze(configured(tmp_path, each)).at(batch=1, seq=1, past=9) for each in (None, AWQ))
    assert plain.traffic - narrow.traffic == plain.weight_bytes - narrow.weight_bytes == 2 * LINEAR - grouped(LINEAR)
    assert narrow.with_dtype("float32").weight_bytes == grouped(LINEAR) + 2 * REST
    cache = 10 * 2 * 64 * 2
    assert sw.analyze(tmp_path).llm(context=10).decode.traffic == grouped(LINEAR) + 2 * TABLE + cache


def test_the_headers_of_saved_shards_are_the_truth(tmp_path):
    config = transformers.AutoConfig.for_model(**LLAMA | EXPERTS | {"tie_word_embeddings": True})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(tmp_path, max_shard_size="600KB")
    configured(tmp_path, **EXPERTS, tie_word_embeddings=True)  # which says float16
    analysis = sw.analyze(tmp_path)
    assert (analysis.weight_bytes, analysis.llm().weights_source) == (4 * model.num_parameters(), "headers")
    rows = {row.name: row.weight_bytes for row in analysis.breakdown("module", depth=4).rows}
    assert rows["model.layers.0.mlp"] == 4 * (4 * MLP + 4 * 128)
    assert analysis.with_dtype("float16").weight_bytes == 2 * model.num_parameters()

    (shard := next(tmp_path.glob("model-00002-*"))).unlink()
    llm = sw.analyze(tmp_path).llm()
    assert (llm.weight_bytes, llm.weights_source) == (2 * model.num_parameters(), "configuration")
    assert f"{shard.name} is missing" in llm.notes[0]


def test_headers_serve_for_any_method_and_give_the_type(tmp_path):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LLAMA))
    tensors = {"model.layers.1.draft.weight": ("BF16", 16, 50)}
    for name, weight in model.state_dict().items():
        stem = name.removesuffix(".weight")
        packed = {f"{stem}.codes": ("U8", 8, weight.numel() // 4), f"{stem}.zero_scale": ("F32", 32, 3)}
        tensors |= packed if "proj" in name else {name: ("BF16", 16, *weight.shape)}
    whole = with_headers(tmp_path / "model.safetensors", tensors)
    analysis = sw.analyze(configured(tmp_path, {"quant_method": "new"}, dtype=None))
    llm = analysis.llm()
    assert (llm.weight_bytes, llm.scale_bytes) == (whole, 7 * 12) and whole == LINEAR // 4 + 7 * 12 + REST + 100
    assert analysis.llm(devices=2).per_device.weight_bytes == (whole - 2 * NORMS) // 2 + 2 * NORMS
    assert llm.types["cache"] == "bfloat16" and "most floats in its files" in llm.notes[0]
    assert "by the safetensors headers; new, with 84 B of scales; 100 B of" in " ".join(run(tmp_path).out.split())


def test_files_that_are_not_the_whole_model_are_passed_over(tmp_path):
    configured(tmp_path)
    with_headers(tmp_path / "model.safetensors", {"lm_head.weight": ("F16", 16, 100, 128)})
    assert stored_bytes(tmp_path) == 2 * LINEAR + REST
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert stored_bytes(tmp_path) == 2 * LINEAR + REST
    renamed = with_headers(tmp_path / "model.safetensors", {"all": ("F32", 32, 99_999)})
    assert stored_bytes(tmp_path) == renamed
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit.safetensors")
    with_headers(tmp_path / "adapter_model.safetensors", {"lora_A": ("F32", 32, 8, 128)})
    assert stored_bytes(tmp_path) == renamed


TOWERS = ["vision_tower.vision_model", "model.vision_tower.vision_model", "model.vision_tower"]


@pytest.mark.parametrize("tower", TOWERS)
def test_a_tower_is_left_out_under_the_name_of_any_release(tmp_path, tower):
    vision = {"model_type": "siglip_vision_model", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    entries = {"model_type": "llava", "text_config": LLAMA, "vision_config": vision | {"num_attention_heads": 2}}
    listed, plain = (compressed("int-quantized", ignore) for ignore in ([f"{tower}.encoder.layers.0.mlp.fc1"], []))
    saved = stored_bytes(configured(tmp_path, listed, **entries)) - stored_bytes(configured(tmp_path, plain, **entries))
    assert saved == 64 * 64 - 2


def test_an_adapter_is_no_checkpoint(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "name the checkpoint that it adapts" in refusal("llm", tmp_path)


def test_a_recurrent_model_reads_its_prompt_in_chunks_too(tmp_path):
    analysis = sw.analyze(configured(tmp_path, model_type="mamba", state_size=16))
    short, long = (analysis.llm(context=context).activation_bytes for context in (1, 1001))
    assert 2 * 2 * 256 <= (long - short) // 1000 < 2 * 256 * 16  # at least its first projection, and less than a state


def test_the_float_type(tmp_path):
    assert stored_bytes(configured(tmp_path, dtype=None, torch_dtype="bfloat16")) == 2 * LINEAR + REST
    assert stored_bytes(configured(tmp_path, dtype=None)) == 4 * LINEAR + 2 * REST
    assert "dtype, 'int8', is none of" in refusal(configured(tmp_path, dtype="int8"))


def test_devices_hold_whole_key_value_heads(tmp_path):
    analysis, keys_and_values = sw.analyze(configured(tmp_path, **EXPERTS)), 2 * 64 * 128
    llm, whole = analysis.llm(devices=4, context=10), NORMS + 4 * 128  # the router is not divided
    divided = ATTENTION - keys_and_values + 4 * MLP + 2 * TABLE
    assert llm.per_device.weight_bytes == 2 * (divided // 4 + keys_and_values // 2 + whole)
    assert (llm.per_device.cache_bytes, llm.device_counts) == (10 * 2 * 32 * 2, (1, 2, 4))


def test_each_device_holds_all_of_a_latent_cache(tmp_path):
    ranks = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
    folder = configured(tmp_path, model_type="deepseek_v3", first_k_dense_replace=1, num_key_value_heads=4, **ranks)
    llm, whole = sw.analyze(folder).llm(devices=4, context=10), NORMS + 16 + 32 + 128 * (32 + 16 + 8)
    assert llm.per_device.cache_bytes == llm.cache_bytes == 10 * (16 + 8) * 2
    assert llm.per_device.weight_bytes == 2 * (whole + (llm.parameters - whole) // 4)
