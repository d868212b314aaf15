"""Encoders with their published weights on padded batches, beside the original and each peer's result.

python benchmarks/padding.py [NAME ...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from common import print_header, print_row
from encoders import CHECKPOINTS, export_checkpoint
from onnxruntime.quantization import quantize_dynamic
from runs import session, times_in_turn

import shapewise as sw

CASES = [(16, 128, 0.5), (16, 128, 0.75), (16, 128, 0), (1, 128, 0), (1, 16, 0)]  # batch, length, share of padding
PEERS = {
    "onnxruntime": "from onnxruntime.transformers.optimizer import optimize_model as f; f(a).save_model_to_file(b)",
    "onnxsim": "import onnx, onnxsim; onnx.save(onnxsim.simplify(a)[0], b)",
    "onnxslim": "import onnxslim; onnxslim.slim(a, b)",
    "onnxscript": "import onnx_ir as ir; from onnxscript.rewriter.ort_fusions import optimize_for_ort as f;"
    " ir.save(f(ir.load(a))[0], b)",
}


def feeds_for(batch, length, padding):
    """Rows of evenly spread lengths, of which the longest is full."""
    steepness = 1 / (1 - padding) - 1
    lengths = np.ceil(length * np.linspace(1, 0, batch) ** steepness).clip(1)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask, "attention_mask": mask}


def output_of(path):
    return session(path).run(None, feeds_for(4, 32, 0.5))[0]


def error_of(path, expected):
    return np.abs(output_of(path) - expected).max() / np.abs(expected).max()


def results_for(name, folder):
    """By tool. A peer that fails, or whose outputs differ, is left out."""
    paths = {tool: folder / f"{name}_{tool}.onnx" for tool in ("shapewise", "original", *PEERS)}
    export_checkpoint(name, paths["original"])
    sw.optimize(paths["original"], target="onnxruntime").save(paths["shapewise"])
    expected = output_of(paths["original"])
    assert error_of(paths["shapewise"], expected) < 1e-4
    for tool, code in PEERS.items():
        command = [sys.executable, "-c", f"import sys; a, b = sys.argv[1:]; {code}", paths["original"], paths[tool]]
        if (
            subprocess.run(command, capture_output=True, check=False).returncode
            or error_of(paths[tool], expected) > 1e-2
        ):
            print(f"{tool} gave no equal result for {name}", file=sys.stderr)
            del paths[tool]
    return paths


def in_int8(path):
    quantised = path.with_suffix(".int8.onnx")
    quantize_dynamic(path, quantised, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    return quantised


def main(names):
    print_header(
        "Model", "Type", "Batch", "Padding", "Original, ms", "Best peer, ms", "shapewise, ms", "Against the best"
    )
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            floats = results_for(name, Path(folder))
            for kind, paths in ("float", floats), ("int8", {tool: in_int8(path) for tool, path in floats.items()}):
                for batch, length, padding in CASES:
                    feeds = feeds_for(batch, length, padding)
                    times = dict(zip(paths, times_in_turn(list(paths.values()), feeds)))
                    ours = times.pop("shapewise")
                    best, share = min(times, key=times.get), 1 - feeds["attention_mask"].mean()
                    cells = f"{times['original']:.1f}", f"{times[best]:.1f} ({best})", f"{ours:.1f}"
                    print_row(name, kind, f"{batch}x{length}", f"{share:.0%}", *cells, f"{times[best] / ours:.2f}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(CHECKPOINTS))
