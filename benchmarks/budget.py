"""Models tiled to a third of their peak, beside their originals in onnxruntime. Linux only, with the `bench` extra.

python benchmarks/budget.py [NAME...]
"""

import sys
import tempfile
from pathlib import Path

from common import feeds_for, print_header, print_row, save_model, spelt
from runs import MIB, memory_rise, times_in_turn

import shapewise as sw

CASES = {
    "small_decoder": {"batch": 1, "seq": 4096, "past": 0, "total": 4096},
    "minilm": {"batch_size": 8, "sequence_length": 512},
    "t5_script": {"batch": 1, "src": 4096, "tgt": 16},
    "sd_unet": {"batch": 1, "height": 96, "width": 96, "seq": 77},
}


def row(name, sizes, folder):
    paths = source, tiled = folder / "original.onnx", folder / "tiled.onnx"
    model, before = save_model(name, source), sw.analyze(source).at(sizes)
    result = sw.optimize(source, at=sizes, memory=before.weight_bytes + before.peak_memory // 3)
    result.save(tiled)
    feeds = feeds_for(model, before)
    peaks = [each.peak_memory / MIB for each in (before, result.after.at(sizes))]
    figures = peaks, [memory_rise(path, feeds) for path in paths], times_in_turn(paths, feeds)
    return name, spelt(sizes), *(f"{old:,.0f} to {new:,.0f} ({new / old:.2f})" for old, new in figures)


if __name__ == "__main__":
    print_header("Model", "Sizes", "Peak, MiB", "Rise in onnxruntime, MiB", "Time, ms")
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            print_row(*row(name, CASES[name], Path(folder)))
