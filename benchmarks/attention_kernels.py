"""One causal layer of attention in each of onnxruntime's CPU kernels. Linux only.

python benchmarks/attention_kernels.py
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
from common import print_header, print_row
from runs import memory_rise, times_in_turn

HEADS, TOKENS, WIDTH = 9, 2048, 9 * 64
GROUPED = f"""y, keys, values = com.microsoft.GroupQueryAttention<num_heads = {HEADS}, kv_num_heads = {HEADS},
    causal = %d>(q, k, v, "", "", last, total, "", "", "", bias)"""
KERNELS = {
    "MultiHeadAttention": f'y = com.microsoft.MultiHeadAttention<num_heads = {HEADS}>(q, k, v, "", "", bias)',
    "Standard Attention": f"y = Attention<q_num_heads = {HEADS}, kv_num_heads = {HEADS}>(q, k, v, bias)",
    "GroupQueryAttention, `causal=0`": GROUPED % 0,
    "GroupQueryAttention, `causal=1`": GROUPED % 1,
}


def layer(node):
    rows = f"float[1,{TOKENS},{WIDTH}]"
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>
        layer ({rows} q, {rows} k, {rows} v, float[1,1,{TOKENS},{TOKENS}] bias) => ({rows} y)
        <int32[1] last = {{{TOKENS - 1}}}, int32 total = {{{TOKENS}}}> {{ {node} }}""")


if __name__ == "__main__":
    feeds = {name: np.random.default_rng(0).random((1, TOKENS, WIDTH), np.float32) for name in "qkv"}
    feeds["bias"] = np.triu(np.full((1, 1, TOKENS, TOKENS), np.finfo(np.float32).min), 1)
    print_header("Kernel", "ms", "MiB")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{at}.onnx") for at in range(len(KERNELS))]
        for node, path in zip(KERNELS.values(), paths):
            onnx.save(layer(node), path)
        for name, path, ms in zip(KERNELS, paths, times_in_turn(paths, feeds)):
            print_row(name, f"{ms:.0f}", f"{memory_rise(path, feeds):.0f}")
