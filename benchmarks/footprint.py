"""What onnxruntime's process takes at the largest size that `fit` gives, over the budget. Linux only.

python benchmarks/footprint.py
python benchmarks/footprint.py a.onnx b.onnx:batch=1,past=0 --memory 1GiB    # each with all its sizes but one
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from common import SHARED, print_header, print_row, reset_high_water, resident, save_model, spelt
from footprint_models import BUILT

PADDLE = "p2o.DynamicDimension"
CORPUS = {
    "minilm": ({"sequence_length": 128}, "512MiB"),
    "minilm_int8": ({"batch_size": 4}, "256MiB"),
    "minilm_fused": ({"sequence_length": 384}, "768MiB"),
    "smollm_int4": ({"batch_size": 1, "past_sequence_length": 0, "kv_cache_dim": 64}, "1GiB"),
    "gpt2_script": ({"batch": 1, "past": 0}, "1280MiB"),
    "gemma3_fp16": ({"batch_size": 1, "past_sequence_length": 0}, "512MiB"),
    "whisper_dynamo": ({"tgt": 32}, "1GiB"),
    "resnet50_script": ({"height": 224, "width": 224}, "768MiB"),
    "vit_dynamo": ({}, "1GiB"),
    "unet_script": ({"batch": 1, "width": 512}, "512MiB"),
    "ppocr_det": ({f"{PADDLE}.0": 1, f"{PADDLE}.2": 960}, "384MiB"),
    "yolo11n_qdq": ({"height": 640, "width": 640}, "384MiB"),
    "sd_unet": ({"height": 32, "width": 32, "seq": 77}, "256MiB"),
    "magika": ({}, "640MiB"),
}
BUDGETS = "64MiB", "192MiB", "640MiB"  # which the built models take in turn


def process_peak(path, inputs, keeps_outputs):
    """The rise from before the session is made, over three runs."""
    before = reset_high_water()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    # Integers are ones, which suits a mask and any table of two rows or more.
    feeds = {name: np.ones(shape, dtype) for name, (shape, dtype) in inputs.items()}
    for _ in range(3):
        outputs = session.run(None, feeds)
        if not keeps_outputs:
            outputs.clear()
    return resident("VmHWM") - before


def judge(title, path, sizes, memory):
    import shapewise as sw  # not in the measured process

    fit = sw.analyze(path).at(sizes).fit(memory)
    if fit.largest is None:
        print_row(title, spelt(sizes), memory, "no limit" if fit.fits else "nothing fits", "", "")
        return
    sized = fit.at_largest
    inputs = {
        name: (sized.shape(name), onnx.helper.tensor_dtype_to_np_dtype(sized.dtype(name))) for name in sized.inputs
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        taken = [fresh.submit(process_peak, str(path), inputs, keeps).result() for keeps in (False, True)]
    largest = f"{fit.solve}={fit.largest}" + " (its own limit)" * bool(fit.limits)
    print_row(title, spelt(sizes), memory, largest, *(f"{each / fit.memory:.2f}" for each in taken))


def judge_own(folder, memory):
    path = Path(folder, "model.onnx")
    for at, (title, build) in enumerate(BUILT.items()):
        onnx.save(build(), path)
        judge(title, path, {}, memory or BUDGETS[at % len(BUDGETS)])
    for name, (sizes, budget) in CORPUS.items() if SHARED.exists() else ():
        save_model(name, path)
        judge(name, path, sizes, memory or budget)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="FILE[:SIZES]")
    parser.add_argument("--memory", help="one budget for all. For files it is 512MiB by default")
    arguments = parser.parse_args()
    print_header("Model", "Sizes", "Budget", "Largest", "Share of the budget", "With outputs kept")
    for each in arguments.models:
        file, _, assignments = each.partition(":")
        given = {name: int(size) for name, size in (pair.split("=") for pair in assignments.split(",") if pair)}
        judge(Path(file).name, file, given, arguments.memory or "512MiB")
    if not arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            judge_own(folder, arguments.memory)
