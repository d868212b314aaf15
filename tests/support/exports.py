"""Tiny checkpoints of many architectures, and an independent comparison of their exports with torch."""

import numpy as np
import onnxruntime

from support.checkpoints import BASE, GROUPED, TINY

TEXT = BASE | {"num_hidden_layers": 3, "initializer_range": 0.2}
IMAGE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
IMAGE |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
PAIR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
PAIR |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "vocab_size": 96, "init_std": 0.2}
PAIR |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SOUND = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 8}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4}
DECODERS = {kind: entries for kind, entries in TINY.items() if "mamba" not in kind} | {
    "lfm2": TINY["lfm2"] | {"num_hidden_layers": 4},
    "gemma3_text": GROUPED | {"sliding_window": 8, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]},
    "phi3": TINY["phi3"] | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 256},
    "gptj": {"rotary_dim": 4},
    "gpt_neo": {"attention_types": [[["global", "local", "local"], 1]], "window_size": 8},
    "gpt_bigcode": {},
    "mpt": {},
    "olmo2": GROUPED,
    "cohere": GROUPED,
    "granite": GROUPED,
    "stablelm": {"num_key_value_heads": 2},
}  # fmt: skip
# Each has its Auto class and the entries of its configuration.
ARCHITECTURES = {kind: ("ForCausalLM", TEXT | entries) for kind, entries in DECODERS.items()} | {
    "bert": ("ForSequenceClassification", TEXT),
    "roberta": ("ForMaskedLM", TEXT),
    "distilbert": ("ForQuestionAnswering", TEXT | {"hidden_dim": 48}),
    "mpnet": ("", TEXT | {"pad_token_id": 1}),
    "albert": ("ForTokenClassification", TEXT | {"embedding_size": 16}),
    "deberta-v2": ("", TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}),
    "modernbert": ("ForSequenceClassification", TEXT | {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}),
    "vit": ("ForImageClassification", IMAGE),
    "dinov2": ("", IMAGE),
    "swin": ("ForImageClassification", {"image_size": 32, "patch_size": 2, "embed_dim": 8, "window_size": 4}
             | {"depths": [2, 1], "num_heads": [2, 2]}),
    "resnet": ("ForImageClassification", STAGES | {"embedding_size": 8}),
    "convnext": ("ForImageClassification", STAGES | {"num_stages": 2}),
    "mobilenet_v2": ("ForImageClassification", {"depth_multiplier": 0.25, "image_size": 32, "initializer_range": 0.3}),
    "segformer": ("ForSemanticSegmentation", STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2]}
                  | {"sr_ratios": [2, 1], "decoder_hidden_size": 16}),
    "clip": ("", {"text_config": TEXT, "vision_config": IMAGE}),
    "wav2vec2": ("ForCTC", TEXT | SOUND | {"num_conv_pos_embedding_groups": 2}),
    "t5": ("ForSeq2SeqLM", {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": 96}),
    "bart": ("ForSeq2SeqLM", PAIR),
    "marian": ("ForSeq2SeqLM", PAIR),
    "whisper": ("ForSpeechSeq2Seq", PAIR | {"num_mel_bins": 8, "max_source_positions": 20}),
}  # fmt: skip
# Of each symbol, in three runs.
SIZES = {"seq": (1, 11, 40), "decoder_seq": (6, 1, 13), "height": (32, 48, 80), "width": (64, 48, 56)}
SIZES |= {"batch": (1, 3, 4), "image_batch": (2, 1, 5), "samples": (400, 977, 2000)}


def tiny_model(kind):
    import torch
    import transformers

    task, entries = ARCHITECTURES[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **entries)
    return getattr(transformers, f"AutoModel{task}").from_config(config, attn_implementation="eager").eval()


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model if isinstance(model, bytes) else str(model), options)


def run(session, feeds):
    taken = {each.name: np.asarray(feeds[each.name]) for each in session.get_inputs()}
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, taken)))


def error(actual, expected):
    """Relative to the greatest element."""
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def greatest_error(model, session):
    has_cache = any(each.name.startswith("past_key_values") for each in session.get_inputs())
    return max((_in_steps if has_cache else _in_one_call)(model, session, at) for at in range(3))


def empty_pasts(session, batch):
    pasts = (each for each in session.get_inputs() if each.name.startswith("past_key_values"))
    return {
        x.name: np.zeros([batch, *(n if isinstance(n, int) else 0 for n in x.shape[1:])], np.float32) for x in pasts
    }


def as_pasts(outputs):
    return {name.replace("present", "past_key_values"): x for name, x in outputs.items()}


def _in_steps(model, session, at):
    """A prompt, one token and a second chunk, on the export's own presents, against one call on the whole text."""
    import torch

    batch, prompt = SIZES["batch"][at], (2, 6, 23)[at]
    ids = torch.randint(3, 90, (batch, prompt + 6))
    mask = torch.ones_like(ids)
    mask[1:, : prompt // 2] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    numbered = {"position_ids": positions} if any(x.name == "position_ids" for x in session.get_inputs()) else {}
    expected = model(input_ids=ids, attention_mask=mask, use_cache=False, **numbered).logits
    pasts, logits = empty_pasts(session, batch), []
    for start, end in (0, prompt), (prompt, prompt + 1), (prompt + 1, prompt + 6):
        new = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
        outputs = run(session, pasts | new)
        pasts = as_pasts(outputs)
        logits.append(outputs["logits"])
    return error(np.concatenate(logits, 1)[mask.bool()], expected[mask.bool()])


def _in_one_call(model, session, at):
    import torch

    feeds = {}
    for each in session.get_inputs():
        shape = [size if isinstance(size, int) else SIZES[size][at] for size in each.shape]
        if each.name == "attention_mask":
            feeds[each.name] = torch.ones(shape, dtype=torch.int64)
            feeds[each.name][1:, shape[1] // 2 + 1 :] = 0
        elif each.name.endswith("_ids"):
            feeds[each.name] = torch.randint(*((0, 2) if each.name == "token_type_ids" else (3, 90)), shape)
        else:
            feeds[each.name] = torch.randn(shape)
    expected = model(**feeds)
    return max(error(x, expected[name]) for name, x in run(session, feeds).items())
