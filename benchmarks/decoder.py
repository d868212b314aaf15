"""Decoders with a KV cache, exported from transformers. Needs torch and transformers."""

import warnings

LAYERS, HEADS, KV_HEADS, WIDTH, VOCABULARY = 4, 8, 4, 256, 4096


def export_small_decoder(path):
    """A Llama with random weights."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 3 * WIDTH}
    counts = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    export_decoder(LlamaForCausalLM(LlamaConfig(**sizes, **counts, attn_implementation="eager")), path)


def export_decoder(model, path):
    import torch
    from transformers import DynamicCache

    class WithFlatCache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask, position_ids, *past):
            cache = DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            given = {"attention_mask": attention_mask, "position_ids": position_ids, "past_key_values": cache}
            logits = self.model(input_ids, **given).logits
            return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    with torch.no_grad():
        layers = model.eval()(
            torch.ones(2, 3, dtype=torch.int64), past_key_values=DynamicCache()
        ).past_key_values.layers
    parts = [f"{layer}.{kind}" for layer in range(len(layers)) for kind in ("key", "value")]
    inputs = {"input_ids": {1: "seq"}, "attention_mask": {1: "total"}, "position_ids": {1: "seq"}}
    inputs |= {f"past.{part}": {2: "past"} for part in parts}
    example = [torch.ones(2, length, dtype=torch.int64) for length in (5, 8, 5)]
    example += [each for layer in layers for each in (layer.keys, layer.values)]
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
