"""`export` of checkpoints. benchmarks/exports.py runs every architecture of the list."""

import json

import numpy as np
import pytest

import shapewise as sw
from shapewise.cli import main

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from support.exports import as_pasts, empty_pasts, error, greatest_error, run, session_of, tiny_model  # noqa: E402


def checkpoint(kind, folder, **saving):
    (model := tiny_model(kind)).save_pretrained(folder, **saving)
    return model


def test_a_decoder_goes_from_shards_to_a_folder_that_equals_torch(tmp_path, capsys):
    model = checkpoint("mistral", source := tmp_path / "source", max_shard_size="20KB")
    for name in "tokenizer.json", "modeling_mine.py", "pytorch_model.bin":
        (source / name).write_text("{}")
    out = tmp_path / "out"
    assert main(["export", str(source), "-o", str(out), "--target", "onnxruntime"]) == 0
    assert "torch and the export agree" in capsys.readouterr().out
    assert {x.name for x in out.iterdir()} == {"model.onnx", "config.json", "generation_config.json", "tokenizer.json"}
    session = session_of(out / "model.onnx")
    names = [each.name for each in session.get_inputs()]
    assert names[:5] == ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.0.{x}" for x in KINDS)]
    assert [each.name for each in session.get_outputs()][:3] == ["logits", *(f"present.0.{x}" for x in KINDS)]
    assert greatest_error(model, session) < 1e-4
    model.model.layers[1].mlp.up_proj.weight.data *= 1.05
    assert greatest_error(model, session) > 1e-3
    assert main(["compare", str(source), str(out / "model.onnx")]) == 0
    model.save_pretrained(other := tmp_path / "other")
    assert sw.compare(other, out / "model.onnx").first_difference.a.module == "model.layers.1.mlp.up_proj"


KINDS = "key", "value"


def test_a_classifier_takes_its_segments_and_a_model_in_memory_is_left_alone():
    model = tiny_model("bert")
    model.set_attn_implementation("sdpa")
    result = sw.export(model)
    assert result.after.inputs == ("input_ids", "attention_mask", "token_type_ids")
    assert model.config._attn_implementation == "sdpa" and model.config.use_cache
    assert greatest_error(model, session_of(result.model.SerializeToString())) < 1e-4


def test_layers_that_only_seem_alike_are_each_traced(monkeypatch):
    model = tiny_model("opt")
    kind = type(model.model.decoder.layers[0])
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda x, *a, **k: forward(x, *a, **k) + 0.5**x.self_attn.layer_idx * a[0])
    assert greatest_error(model, session_of(sw.export(model).model.SerializeToString())) < 1e-4


def test_an_image_size_that_transformers_bakes_in_is_fixed_as_configured():
    model = tiny_model("mobilenet_v2")
    result = sw.export(model, verify=False)
    assert result.after.shape("pixel_values")[1:] == (3, 32, 32)
    assert "modeling_mobilenet_v2.py" in result.export.warnings[0]


def test_the_parts_of_an_encoder_decoder_give_its_logits():
    model = tiny_model("marian")
    encoder, decoder = (session_of(sw.export(model, part=x).model.SerializeToString()) for x in ("encoder", "decoder"))
    ids, targets, mask = torch.randint(3, 90, (2, 9)), torch.randint(3, 90, (2, 6)), torch.ones(2, 9, dtype=torch.int64)
    mask[1, 5:] = 0
    feeds = empty_pasts(decoder, 2) | as_pasts(run(encoder, {"input_ids": ids, "attention_mask": mask}))
    logits = []
    for new in targets.split([2, 1, 3], 1):
        feeds |= as_pasts(run(decoder, feeds | {"input_ids": new, "encoder_attention_mask": mask}))
        logits.append(feeds["logits"])
    assert error(np.concatenate(logits, 1), model(ids, mask, targets).logits) < 1e-4


def test_files_beside_the_result_are_replaced_only_if_an_export_put_them_there(tmp_path, capsys):
    checkpoint("resnet", source := tmp_path / "source")
    (out := tmp_path / "out").mkdir()
    (out / "config.json").write_text("mine")
    (source / "preprocessor_config.json").write_text("first")
    (source / "vocab.txt").write_text("first")
    (source / "tokenizer.json").symlink_to(out / "config.json")
    sw.export(source, verify=False).save(out)
    (source / "preprocessor_config.json").write_text("second")
    (source / "vocab.txt").unlink()
    assert main(["export", str(source), "-o", str(out), "--no-verify", "--fix", "batch=1,height=8", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert (document["copied"], document["not_copied"]) == (["preprocessor_config.json"], ["config.json"])
    assert document["inputs"][0]["shape"] == [1, 3, 8, "width"]
    texts = {each.name: each.read_text() for each in out.iterdir() if each.suffix != ".onnx"}
    assert texts == {"config.json": "mine", "preprocessor_config.json": "second"}


def test_an_export_into_the_checkpoint_takes_nothing_of_it(tmp_path):
    checkpoint("resnet", source := tmp_path / "source")
    (source / "vocab.txt").write_text("mine")
    before = {each: each.read_bytes() for each in source.iterdir()}
    (result := sw.export(source, verify=False)).save(source)
    with pytest.raises(sw.UsageError, match=r"neither a folder nor an \.onnx file"):
        result.save(source / "model.safetensors")
    tiny_model("convnext").save_pretrained(tmp_path / "other")
    (other := sw.export(tmp_path / "other", verify=False)).save(source)
    assert other.not_copied == ["config.json"] and all(each.read_bytes() == data for each, data in before.items())


def without_head(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({key: x.clone() for key, x in weights.items() if key != "classifier.1.weight"}, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")


def pickled(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def pickled_behind_an_index(folder):
    pickled(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "pytorch_model.bin"}}')


def configured(**entries):
    def change(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | entries))

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_head, "has no weights for classifier.1.weight"),
        (pickled, "never loaded"),
        (pickled_behind_an_index, "no safetensors file"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "Git LFS"),
        (configured(embedding_size=4), "but its config.json needs"),
        (configured(quantization_config={"quant_method": "awq"}), "is quantised"),
    ],
)
def test_a_checkpoint_without_its_weights_is_refused_and_nothing_is_written(damage, message, tmp_path, capsys):
    checkpoint("resnet", source := tmp_path / "source")
    damage(source)
    assert main(["export", str(source), "-o", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
