"""One step of generation with `--shared-cache`, beside our result without it and onnxruntime-genai's graph.

python benchmarks/shared_cache.py [--folder FOLDER] [--prepare] [NAME...]

Needs the `bench` extra, torch, transformers and onnxruntime-genai, and downloads the models, which FOLDER keeps.
"""

import argparse
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from common import print_header, print_row
from decoder import export_decoder
from runs import session

import shapewise as sw

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each has its checkpoint, its precision, and the tokens before the step. genai's builder knows only SmolLM2 of these.
CASES = {
    "smollm2": (SMOL, "fp32", (4096, 1024, 128)),
    "smollm2_int4": (SMOL, "int4", (4096, 1024, 128)),
    "gpt2": ("openai-community/gpt2", "fp32", (1000, 128)),
}
SPARE_ROWS, SECONDS = 256, 8


def prepared(checkpoint, precision, folder):
    """The models by their columns: ours without sharing, ours with it, and genai's where it has one."""
    folder = folder / checkpoint.rpartition("/")[2]
    folder.mkdir(parents=True, exist_ok=True)
    if not (original := folder / "original.onnx").exists():
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32", attn_implementation="eager")
        export_decoder(model, original)
    paths = {}
    for column in "unshared", "shared":
        paths[column] = folder / f"{column}_{precision}.onnx"
        if not paths[column].exists():
            options = {"shared_cache": column == "shared", "quantize": None if precision == "fp32" else precision}
            sw.optimize(original, target="onnxruntime", **options).save(paths[column])
    if checkpoint == SMOL:
        paths["genai"] = folder / f"genai_{precision}" / "model.onnx"
        if not paths["genai"].exists():
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", checkpoint, "-e", "cpu"]
            options = ["-p", precision, "-o", paths["genai"].parent, "-c", folder / "hub"]
            subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True, capture_output=True)
    return paths


def stepper(model, cache_shape, past, *, is_shared):
    """A function that runs one step. Every model gets IO binding, so that none copies its cache to or from numpy."""
    feeds = {"input_ids": [[100]], "attention_mask": [[1] * (past + 1)], "position_ids": [[past]]}
    feeds = {name: np.array(value, np.int64) for name, value in feeds.items()}
    heads, width = cache_shape
    rows = np.random.default_rng(0).standard_normal((1, heads, past + SPARE_ROWS * is_shared, width), np.float32)
    binding, buffers = model.io_binding(), {}
    for name in (each.name for each in model.get_inputs()):
        value = onnxruntime.OrtValue.ortvalue_from_numpy(feeds[name] if name in feeds else rows.copy())
        binding.bind_ortvalue_input(name, value)
        buffers[f"present.{name.partition('.')[2]}"] = value
    outputs = [each.name for each in model.get_outputs()]

    def step():
        for name in outputs:
            if is_shared and name in buffers:
                binding.bind_ortvalue_output(name, buffers[name])
            else:
                binding.bind_output(name)
        start = time.perf_counter()
        model.run_with_iobinding(binding)
        return 1000 * (time.perf_counter() - start)

    return step


def rows_for(name, paths, pasts):
    sessions = {column: session(path) for column, path in paths.items()}
    _, heads, _, width = sessions["shared"].get_inputs()[-1].shape
    for past in pasts:
        steps = {
            key: stepper(each, (heads, width), past, is_shared=key != "unshared") for key, each in sessions.items()
        }
        rounds, end = [], time.perf_counter() + SECONDS
        while time.perf_counter() < end or len(rounds) < 5:
            rounds.append([step() for step in steps.values()])
        times = dict(zip(steps, map(statistics.median, zip(*rounds[2:]))))
        cells = [f"{times[key]:.1f}" if key in times else "" for key in ("unshared", "shared", "genai")]
        ratios = [f"{times[key] / times['shared']:.2f}" if key in times else "" for key in ("unshared", "genai")]
        yield name, f"{past:,}", *cells, *ratios


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--prepare", action="store_true", help="only write the models")
    given = parser.parse_args()
    logging.disable()
    print_header("Model", "Past", "Without, ms", "Shared", "genai's graph", "Gain", "Over genai's")
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.names:
            checkpoint, precision, pasts = CASES[name]
            paths = prepared(checkpoint, precision, given.folder or Path(scratch))
            for row in () if given.prepare else rows_for(name, paths, pasts):
                print_row(*row)
