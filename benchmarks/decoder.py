"""A small Llama with a cache, exported from transformers with random weights. Needs torch and transformers."""

import warnings

LAYERS, HEADS, KV_HEADS, WIDTH, VOCABULARY = 4, 8, 4, 256, 4096


def export_small_decoder(path):
    import torch
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    class WithFlatCache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 3 * WIDTH}
            counts = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
            self.model = LlamaForCausalLM(LlamaConfig(**sizes, **counts, attn_implementation="eager"))

        def forward(self, input_ids, attention_mask, position_ids, *past):
            cache = DynamicCache(config=self.model.config)
            for layer in range(LAYERS):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(input_ids, attention_mask, position_ids, cache).logits
            return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    torch.manual_seed(0)
    parts = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]
    inputs = {"input_ids": {1: "seq"}, "attention_mask": {1: "total"}, "position_ids": {1: "seq"}}
    inputs |= {f"past.{part}": {2: "past"} for part in parts}
    example = [torch.ones(2, length, dtype=torch.int64) for length in (5, 8, 5)]
    example += [torch.randn(2, KV_HEADS, 3, WIDTH // HEADS) for _ in parts]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            WithFlatCache().eval(),
            tuple(example),
            path,
            input_names=list(inputs),
            output_names=["logits", *(f"present.{part}" for part in parts)],
            dynamic_axes={name: {0: "batch", **axes} for name, axes in inputs.items()},
            opset_version=18,
            dynamo=False,
        )
