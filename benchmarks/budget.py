"""Models tiled to a fifth of the memory that they take in onnxruntime. Linux only, with the `bench` extra.

python benchmarks/budget.py [NAME...]
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from common import print_header, print_row, save_model, spelt
from footprint import process_peak
from runs import MIB, times_in_turn

import shapewise as sw

CASES = {
    "dense_upscaler": {"batch": 1, "height": 360, "width": 480},
    "shuffling_upscaler": {"batch": 1, "height": 360, "width": 480},
    "vocoder": {"batch": 1, "frames": 8000},
    "fcn_segmenter": {"batch": 1, "height": 2048, "width": 2048},
    "unet_segmenter": {"batch": 1, "height": 1080, "width": 1920},
    "resizing_segmenter": {"batch": 1, "height": 2160, "width": 3840},
    "image_decoder": {"batch": 1, "height": 96, "width": 96},
    "small_decoder": {"batch": 1, "seq": 4096, "past": 0, "total": 4096},
    "minilm": {"batch_size": 64, "sequence_length": 512},
    "t5_script": {"batch": 1, "src": 4096, "tgt": 16},
    "sd_unet": {"batch": 1, "height": 96, "width": 96, "seq": 77},
}


def save(name, path):
    from convolutional import NETWORKS, export_network  # not in the measured process

    (export_network if name in NETWORKS else save_model)(name, path)


def taken(path, inputs):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(process_peak, str(path), inputs, keeps_outputs=True).result()


def row(name, sizes, folder):
    paths = source, tiled = folder / "original.onnx", folder / "tiled.onnx"
    save(name, source)
    sized = sw.analyze(source).at(sizes)
    inputs = {x: (sized.shape(x), onnx.helper.tensor_dtype_to_np_dtype(sized.dtype(x))) for x in sized.inputs}
    before, start = taken(source, inputs), time.perf_counter()
    try:
        result = sw.optimize(source, at=sizes, memory=before // 5)
    except sw.BudgetError as error:
        return (
            name,
            spelt(sizes),
            f"{before / MIB:,.0f}",
            f"refused: the least is {error.least / before:.2f}",
            "",
            "",
            "",
        )
    seconds = time.perf_counter() - start
    result.save(tiled)
    after = taken(tiled, inputs)
    old, new = times_in_turn(paths, {x: np.ones(*each) for x, each in inputs.items()})
    memory = f"{before / MIB:,.0f}", f"{after / MIB:,.0f} ({after / before:.2f})"
    return name, spelt(sizes), *memory, f"{result.splitting.extra_work:.0%}", f"{new / old:.2f}", f"{seconds:.1f}"


if __name__ == "__main__":
    print_header("Model", "Sizes", "Original, MiB", "Tiled, MiB", "Extra FLOPs", "Time / original's", "Seconds to tile")
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            print_row(*row(name, CASES[name], Path(folder)))
