"""The time of `--target onnxruntime`, beside that of the form for the installed release alone.

python benchmarks/targets.py [NAME...]
"""

import sys
import tempfile
from pathlib import Path

import onnxruntime
from common import feeds_for, print_header, print_row, save_model, spelt
from runs import times_in_turn

import shapewise as sw

PROMPT = {"batch": 1, "seq": 2048, "past": 0, "total": 2048}
CASES = {
    "llama_script": [
        PROMPT,
        {"batch": 1, "seq": 1, "past": 1024, "total": 1025},
        {"batch": 4, "seq": 16, "past": 256, "total": 272},  # the case that runs row by row
    ],
    "small_decoder": [PROMPT],
    "gpt2_script": [{"batch": 1, "seq": 512, "past": 0, "total": 512}],
    "minilm": [{"batch_size": 4, "sequence_length": 512}, {"batch_size": 1, "sequence_length": 16}],
    "t5_script": [{"batch": 1, "src": 512, "tgt": 128}],
}
TARGETS = "onnxruntime", f"onnxruntime:{onnxruntime.__version__}"


def rows(name, folder):
    source, *results = (folder / f"{stem}.onnx" for stem in ("original", "any", "installed"))
    model, general = save_model(name, source), sw.analyze(source)
    for target, path in zip(TARGETS, results):
        sw.optimize(source, target=target).save(path)
    for sizes in CASES[name]:
        original, *times = times_in_turn([source, *results], feeds_for(model, general.at(sizes)))
        yield name, spelt(sizes), f"{original:,.1f}", *(f"{original / each:.2f}" for each in times)


if __name__ == "__main__":
    print_header("Model", "Sizes", "Original, ms", *(f"Speed-up with `{each}`" for each in TARGETS))
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            for row in rows(name, Path(folder)):
                print_row(*row)
