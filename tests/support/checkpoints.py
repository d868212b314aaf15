"""Tiny configurations, and what a real run of each takes."""

import warnings

import shapewise as sw

BASE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 96}
BASE |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
TINY = {
    "gpt2": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "gpt_neox": {},
    "bloom": {},
    "falcon": {},
    "phi": {},
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "phi3": {"num_key_value_heads": 2},
    "starcoder2": GROUPED,
    "mistral": GROUPED | {"sliding_window": 8},
    "gemma2": GROUPED | {"sliding_window": 8},
    "gemma3_text": GROUPED | {"sliding_window": 8, "num_hidden_layers": 7},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "qwen3_moe": GROUPED | EXPERTS | {"num_experts": 4},
    "gpt_oss": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "deepseek_v3": EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
    | {"num_key_value_heads": 4},
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 8},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"] * 2},
}  # fmt: skip
BATCH, PAST = 2, 20


def against_a_run(kind, folder):
    """Pairs of our figure and torch's: parameters, the cache after PAST+1 tokens, and the MACs of that last token."""
    import torch
    import transformers
    from torch.utils._pytree import tree_leaves
    from torch.utils.flop_counter import FlopCounterMode

    config = transformers.AutoConfig.for_model(kind, **BASE | TINY[kind])
    config.save_pretrained(folder)
    analysis = sw.analyze(folder)
    sizes = {name: size for name, size in (("batch", BATCH), ("seq", 1), ("past", PAST)) if name in analysis.symbols}
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}  # whose products the counter sees
    model, ids = transformers.AutoModelForCausalLM.from_config(config, **eager).eval(), torch.ones(BATCH, PAST).long()
    model.requires_grad_(False)
    with warnings.catch_warnings(action="ignore"):
        cache = next(each for each in model(ids, use_cache=True).values() if hasattr(each, "layers"))
        with FlopCounterMode(display=False) as counter:
            model(ids[:, :1], cache=cache, use_cache=True)
    held = (
        each for layer in cache.layers for each in tree_leaves(vars(layer)) if torch.is_tensor(each) and each.dim() > 1
    )
    return [
        (analysis.parameters, model.num_parameters()),
        (
            analysis.llm(batch=BATCH, context=PAST + 1).cache_bytes,
            sum(each.numel() * each.element_size() for each in held),
        ),
        (analysis.at(sizes).macs, counter.get_total_flops() // 2),
    ]
