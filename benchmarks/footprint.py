"""The estimate for onnxruntime, beside what that takes. Linux only: python benchmarks/footprint.py"""

import tempfile
from pathlib import Path

from common import EVERYDAY, print_header, print_row, save_model, spelt
from runs import MIB

import shapewise as sw
from shapewise.results.footprint import Measured
from shapewise.runtime.measuring import measured

CASES = EVERYDAY | {
    "llama_script": {"batch": 1, "seq": 512, "past": 0, "total": 512},
    "t5_script": {"batch": 1, "src": 768, "tgt": 128},
    "whisper_dynamo": {"batch": 1, "tgt": 64},
    "swin_script": {"batch": 4},
    "sd_unet": {"batch": 1, "height": 64, "width": 64, "seq": 77},
}

if __name__ == "__main__":
    print_header("Model", "Sizes", "Estimated rise, MiB", "Range", "Measured", "Ratio", "With the session")
    for name, sizes in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            save_model(name, path := Path(folder, "model.onnx"))
            sized = sw.analyze(path).at(sizes)
            ours, real = sized.memory(runtime="onnxruntime").runtime, Measured(*measured(sized.inner))
        rise, low, high, actual = (f"{x / MIB:,.0f}" for x in (ours.rise, ours.rise_low, ours.rise_high, real.rise))
        ratios = ours.rise / real.rise, (ours.session + ours.rise) / (real.session + real.rise)
        print_row(name, spelt(sizes), rise, f"{low} to {high}", actual, *(f"{each:.2f}" for each in ratios))
