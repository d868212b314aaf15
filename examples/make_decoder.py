"""Writes decoder.onnx: a two-layer decoder over bytes, with a key/value cache and untrained weights.

masked_decoder.onnx is the same with an attention mask.
"""

from pathlib import Path

import numpy as np
import onnx

LAYERS, HEADS, HEAD = 2, 4, 8
WIDTH, HIDDEN, VOCABULARY, POSITIONS = HEADS * HEAD, 64, 256, 512

# A node's name gives its module: /layers.0/mlp/up/MatMul is in layers.0.mlp.up.
EMBEDDING = """
    ["/embed/Shape_past"] past = Shape <start = 2, end = 3> ("past.0.key")
    ["/embed/Shape_seq"] seq = Shape <start = 1> (input_ids)
    ["/embed/Add_total"] total = Add (past, seq)
    ["/embed/tokens/Gather"] tokens = Gather ("embed.tokens", input_ids)
    ["/embed/Squeeze_past"] past_length = Squeeze (past)
    ["/embed/Squeeze_total"] total_length = Squeeze (total)
    ["/embed/positions/Range"] places = Range (past_length, total_length, one)
    ["/embed/positions/Gather"] positions = Gather ("embed.positions", places)
    ["/embed/Add"] x_0 = Add (tokens, positions)
"""
CAUSAL_MASK = """
    ["/mask/Concat"] mask_shape = Concat <axis = 0> (seq, total)
    ["/mask/Expand"] blocked = Expand (never, mask_shape)
    ["/mask/Add"] diagonal = Add (past_length, one)
    ["/mask/Trilu"] mask = Trilu (blocked, diagonal)
"""
CAUSAL_AND_PADDING_MASK = """
    ["/mask/Range"] keys = Range (zero, total_length, one)
    ["/mask/Unsqueeze_places"] queries = Unsqueeze (places, last_axis)
    ["/mask/LessOrEqual"] is_earlier = LessOrEqual (keys, queries)
    ["/mask/Gather"] given = Gather <axis = 1> (attention_mask, keys)
    ["/mask/Unsqueeze"] by_key = Unsqueeze (given, middle_axes)
    ["/mask/Cast"] is_token = Cast <to = 9> (by_key)
    ["/mask/And"] is_seen = And (is_earlier, is_token)
    ["/mask/Where"] mask = Where (is_seen, nothing, lowest)
"""
PADDING_CONSTANTS = """
    int64 zero = {0}, int64[1] last_axis = {-1}, int64[2] middle_axes = {1, 2},
    float nothing = {0}, float lowest = {-3.4028234e38}
"""
PROJECTION = """
    ["/layers.{n}/attention/{part}/MatMul"] {part}_flat_{n} = MatMul (normed_{n}, "layers.{n}.{part}")
    ["/layers.{n}/attention/{part}/Reshape"] {part}_split_{n} = Reshape ({part}_flat_{n}, split_heads)
    ["/layers.{n}/attention/{part}/Transpose"] {part}_{n} = Transpose <perm = [0, 2, 1, 3]> ({part}_split_{n})
"""
LAYER = """
    ["/layers.{n}/attention/LayerNormalization"] normed_{n} = LayerNormalization (x_{n}, "layers.{n}.attention_gain")
    {projections}
    ["/layers.{n}/attention/Concat_key"] "present.{n}.key" = Concat <axis = 2> ("past.{n}.key", key_{n})
    ["/layers.{n}/attention/Concat_value"] "present.{n}.value" = Concat <axis = 2> ("past.{n}.value", value_{n})
    ["/layers.{n}/attention/Transpose_key"] keys_{n} = Transpose <perm = [0, 1, 3, 2]> ("present.{n}.key")
    ["/layers.{n}/attention/Mul"] scaled_{n} = Mul (query_{n}, scale)
    ["/layers.{n}/attention/MatMul_scores"] scores_{n} = MatMul (scaled_{n}, keys_{n})
    ["/layers.{n}/attention/Add_mask"] masked_{n} = Add (scores_{n}, mask)
    ["/layers.{n}/attention/Softmax"] focus_{n} = Softmax (masked_{n})
    ["/layers.{n}/attention/MatMul_values"] heads_{n} = MatMul (focus_{n}, "present.{n}.value")
    ["/layers.{n}/attention/Transpose"] by_token_{n} = Transpose <perm = [0, 2, 1, 3]> (heads_{n})
    ["/layers.{n}/attention/Reshape"] joined_{n} = Reshape (by_token_{n}, join_heads)
    ["/layers.{n}/attention/out/MatMul"] attended_{n} = MatMul (joined_{n}, "layers.{n}.out")
    ["/layers.{n}/attention/Add"] middle_{n} = Add (x_{n}, attended_{n})
    ["/layers.{n}/mlp/LayerNormalization"] mlp_in_{n} = LayerNormalization (middle_{n}, "layers.{n}.mlp_gain")
    ["/layers.{n}/mlp/up/MatMul"] wide_{n} = MatMul (mlp_in_{n}, "layers.{n}.up")
    ["/layers.{n}/mlp/Relu"] active_{n} = Relu (wide_{n})
    ["/layers.{n}/mlp/down/MatMul"] mlp_out_{n} = MatMul (active_{n}, "layers.{n}.down")
    ["/layers.{n}/mlp/Add"] x_{next} = Add (middle_{n}, mlp_out_{n})
"""
TIED_HEAD = f"""
    ["/head/Transpose"] unembed = Transpose ("embed.tokens")
    ["/head/MatMul"] logits = MatMul (x_{LAYERS}, unembed)
"""


def cache(name, length):
    shape = f"float[batch, {HEADS}, {length}, {HEAD}]"
    return ", ".join(f'{shape} "{name}.{n}.{part}"' for n in range(LAYERS) for part in ("key", "value"))


def layer(n):
    projections = "".join(PROJECTION.format(n=n, part=part) for part in ("query", "key", "value"))
    return LAYER.format(n=n, next=n + 1, projections=projections)


def weights():
    shapes = {"embed.tokens": (VOCABULARY, WIDTH), "embed.positions": (POSITIONS, WIDTH)}
    each_layer = dict.fromkeys(("query", "key", "value", "out"), (WIDTH, WIDTH))
    each_layer |= {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH), "attention_gain": (WIDTH,), "mlp_gain": (WIDTH,)}
    shapes |= {f"layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in each_layer.items()}
    for offset, (name, shape) in enumerate(shapes.items()):
        pattern = (np.arange(np.prod(shape)) + offset) ** 2 % 61 - 30  # the same on every machine
        yield onnx.numpy_helper.from_array((pattern / 128).astype(np.float32).reshape(shape), name)


def decoder(*, is_masked=False):
    inputs = "int64[batch, seq] input_ids" + ", int64[batch, total] attention_mask" * is_masked
    mask, constants = (
        (CAUSAL_AND_PADDING_MASK, PADDING_CONSTANTS) if is_masked else (CAUSAL_MASK, "float never = {-1e9}")
    )
    present = cache("present", '"past+seq"')
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        decoder ({inputs}, {cache("past", "past")})
            => (float[batch, seq, {VOCABULARY}] logits, {present})
        <
            int64 one = {{1}}, {constants}, float scale = {{{HEAD**-0.5}}},
            int64[4] split_heads = {{0, 0, {HEADS}, {HEAD}}}, int64[3] join_heads = {{0, 0, {WIDTH}}}
        >
        {{ {EMBEDDING} {mask} {"".join(map(layer, range(LAYERS)))} {TIED_HEAD} }}
    """)
    model.graph.initializer.extend(weights())
    return model


if __name__ == "__main__":
    onnx.save(decoder(), Path(__file__).with_name("decoder.onnx"))
    onnx.save(decoder(is_masked=True), Path(__file__).with_name("masked_decoder.onnx"))
