"""Each model of the corpus beside its optimised forms, at a short, a usual and a long input, in float and quantised.

python benchmarks/never_slower.py [NAME...] [--seconds S] [--types float,int8,int4]

A cell is the result's time over the original's. "Itself" is a second session of the original, and shows the noise.
A row with a ratio above the limit is measured twice more, in new sessions, and then has the medians of the three.
Exits with 1 where a ratio is still above the limit.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from common import corpus, geometric_mean, print_header, print_row, save_model
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from runs import session

import shapewise as sw

LIMIT, LEAST_ROUNDS, REPEATS = 1.03, 3, 3
TARGETS = "onnx", "onnxruntime"


def sizes(names, *rows):
    """By label, the sizes of these symbols."""
    return {"x".join(map(str, row)): dict(zip(names.split(), row)) for row in rows}


def decoding(batch="batch", seq="seq", past="past", total="total", **fixed):
    steps = {"1 after 16": (1, 16), "a prompt of 256": (256, 0), "1 after 1,000": (1, 1000)}
    return {label: {batch: 1, seq: new, past: old, total: new + old, **fixed} for label, (new, old) in steps.items()}


ENCODING = sizes("batch_size sequence_length", (1, 16), (1, 128), (2, 512))
IMAGES = sizes("batch height width", (1, 64, 64), (1, 224, 224), (2, 384, 384))
BATCHES = sizes("batch", (1,), (2,), (3,))
PADDLE_NAMES = " ".join(f"p2o.DynamicDimension.{at}" for at in range(3))
GENAI_NAMES = "batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"
CASES = {
    "gpt2_script": decoding(),
    "llama_dynamo": decoding(),
    "llama_script": decoding(),
    "magika": sizes("unk__214", (1,), (4,), (32,)),
    "minilm": ENCODING,
    "minilm_fused": ENCODING,
    "minilm_int8": ENCODING,
    "piper": sizes("batch_size phonemes", (1, 5), (1, 20), (1, 60)),
    "ppocr_cls": sizes("x_0 x_2 x_3", (1, 48, 48), (1, 48, 192), (16, 48, 192)),
    "ppocr_det": sizes(PADDLE_NAMES, (1, 64, 64), (1, 320, 320), (1, 960, 960)),
    "resnet50_script": IMAGES,
    "silero_vad": sizes("input_0 state_1 input_1", (1, 1, 576), (8, 8, 576), (128, 128, 576)),
    "smollm_int4": decoding(*GENAI_NAMES, kv_cache_dim=64),
    "swin_script": BATCHES,
    "t5_script": sizes("batch src tgt", (1, 8, 1), (1, 128, 32), (1, 512, 64)),
    "unet_script": IMAGES,
    "vit_dynamo": BATCHES,
    "whisper_dynamo": sizes("batch tgt", (1, 1), (1, 32), (1, 224)),
}
# Each is quantised after it is optimised. minilm_int8 and smollm_int4 show the other order. The quantisers find no
# weight in the originals of silero_vad and ppocr_cls, and fail on those of ppocr_det and minilm_fused.
QUANTISED = {
    "int8": [
        *("gpt2_script", "minilm", "swin_script", "t5_script", "vit_dynamo", "whisper_dynamo"),
        *("magika", "piper", "resnet50_script", "unet_script"),
    ],
    "int4": ["llama_dynamo", "llama_script"],
}


def quantize(source, path, dtype):
    if dtype == "int8":
        quantize_dynamic(source, path)
    else:
        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        onnx.save(quantizer.model.model, path)


def files(name, folder, dtype):
    """The original, and its result for each target. A file that is there already is used as it is."""
    paths = [folder / f"{name}.{dtype}.{form}.onnx" for form in ("original", *TARGETS)]
    for at, path in enumerate(paths):
        if path.exists():
            continue
        if dtype != "float":
            quantize(files(name, folder, "float")[at], path, dtype)
        elif at:
            sw.optimize(paths[0], target=TARGETS[at - 1]).save(path)
        else:
            save_model(name, path)
    return paths


def feeds_at(name, general, at):
    sized = general.at(at)
    values = {
        # Without noise, every run makes speech of the same length.
        "piper": {"input_lengths": [at.get("phonemes")], "scales": [0, 1, 0]},
        "silero_vad": {"sr": 16000},
    }
    run = {"inputs": {each: sized.shape(each) for each in sized.inputs}, "values": values.get(name, {})}
    feeds = corpus().feeds(corpus().load(name), run)
    return {key: np.ones_like(x) if key == "attention_mask" else x for key, x in feeds.items()}


def in_turn(sessions, feeds, seconds):
    """The first one's milliseconds, and the median ratio of each other's time to the first's in the same round."""
    for each in sessions:
        each.run(None, feeds)
    rounds, end = [], time.perf_counter() + seconds
    order, shuffle = list(range(len(sessions))), np.random.default_rng(0).shuffle
    while len(rounds) < LEAST_ROUNDS or time.perf_counter() < end:
        rounds.append(times := [0.0] * len(sessions))
        shuffle(order)
        for at in order:
            start = time.perf_counter()
            sessions[at].run(None, feeds)
            times[at] = time.perf_counter() - start
    times = np.array(rounds)
    return [1000 * np.median(times[:, 0]), *np.median(times[:, 1:] / times[:, :1], axis=0)]


def rows(name, paths, seconds):
    """By label: the original's milliseconds, and the ratios of itself and of each result."""
    general, measured = sw.analyze(paths[0]), {label: [] for label in CASES[name]}
    pending = {label: feeds_at(name, general, at) for label, at in CASES[name].items()}
    for _ in range(REPEATS):
        sessions = [session(path) for path in (paths[0], *paths)] if pending else []
        for label, feeds in pending.items():
            measured[label].append(in_turn(sessions, feeds, seconds))
        pending = {label: feeds for label, feeds in pending.items() if max(measured[label][0][2:]) > LIMIT}
        sessions.clear()
    return {label: list(map(statistics.median, zip(*each))) for label, each in measured.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(CASES))
    parser.add_argument("--seconds", type=float, default=2, help="the least time for which a row is measured")
    parser.add_argument("--types", default="float,int8,int4")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to keep the models for the next run")
    options, ratios = parser.parse_args(), []
    if unknown := set(options.names) - set(CASES):
        parser.error(f"not in the corpus: {', '.join(sorted(unknown))}")
    logging.disable(logging.WARNING)
    print_header("Model", "Quantised", "Input", "Original, ms", "Itself", "Default", "`--target onnxruntime`")
    for name in options.names:
        with tempfile.TemporaryDirectory() as temporary:
            (folder := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
            for dtype in (each for each in options.types.split(",") if name in QUANTISED.get(each, CASES)):
                for label, (original, *row) in rows(name, files(name, folder, dtype), options.seconds).items():
                    ratios.append(row)
                    cells = (f"{each:.2f}" for each in row)
                    print_row(name, "" if dtype == "float" else dtype, label, f"{original:,.2f}", *cells)
    for title, summary in ("Least", min), ("Geometric mean", geometric_mean), ("Greatest", max):
        print_row(title, "", "", "", *(f"{summary(column):.2f}" for column in zip(*ratios)))
    return int(any(max(row[1:]) > LIMIT for row in ratios))


if __name__ == "__main__":
    sys.exit(main())
