"""The cost of Llama 7B, from a module on the meta device: no weight is ever allocated.

Needs the `torch` extra. Run it with `python examples/llama_7b.py`.
"""

import torch
from torch import nn
from torch.nn import functional

import shapewise as sw


def rotated(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


class Attention(nn.Module):
    def __init__(self, width, heads, kv_heads):
        super().__init__()
        self.head_width, self.grouped = width // heads, heads != kv_heads
        self.query, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, kv_heads * self.head_width, bias=False) for _ in range(2))

    def forward(self, x, cos, sin):
        projections = self.query, self.key, self.value
        q, k, v = (each(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for each in projections)
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.grouped)
        return self.output(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width, hidden, heads, kv_heads):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(width), Attention(width, heads, kv_heads)
        self.feed_norm = nn.RMSNorm(width)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x, cos, sin):
        x = x + self.attention(self.attention_norm(x), cos, sin)
        normed = self.feed_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, vocabulary=32000, width=4096, hidden=11008, layers=32, heads=32, kv_heads=32):
        super().__init__()
        self.head_width = width // heads
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Layer(width, hidden, heads, kv_heads) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        rates = 10000 ** (torch.arange(0, self.head_width, 2, device=x.device) / -self.head_width)
        angles = (torch.arange(tokens.shape[1], device=x.device)[:, None] * rates).repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.head(self.norm(x))


def main():
    with torch.device("meta"):
        model, tokens = Llama().half(), torch.zeros(2, 8, dtype=torch.long)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("seq", max=4096)}
    a = sw.analyze(torch.export.export(model, (tokens,), dynamic_shapes=[sizes]))
    print(f"parameters: {a.parameters:,}")
    print(f"2*macs: {2 * a.macs}")
    print(f"requirements: {', '.join(each.condition for each in a.requirements)}")
    print(f"largest batch of 2048 tokens in 24 GiB: {a.at(seq=2048).largest('batch', memory='24GiB')}")


if __name__ == "__main__":
    main()
