"""Exports of tiny configurations against torch, and the time and memory of a real one. Needs the `export` extra.

python benchmarks/exports.py architectures [--target onnxruntime] [MODEL_TYPE...]
python benchmarks/exports.py cost [--optimum PATH_OF_OPTIMUM_CLI] [CHECKPOINT]

optimum pins an older transformers, so it needs an environment of its own. Memory is read from /proc.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from common import print_header, print_row

import shapewise as sw

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.exports import ARCHITECTURES, greatest_error, session_of, tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRANSFORMERS = """
import sys, torch, transformers
from transformers.exporters.exporter_onnx import OnnxConfig, OnnxExporter
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    past = model(torch.ones(2, 5, dtype=torch.int64)).past_key_values
ids, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64)
inputs = {"input_ids": ids, "attention_mask": mask, "past_key_values": past}
OnnxExporter().export(model, inputs, config=OnnxConfig(dynamic=True)).save_pretrained(sys.argv[2])
"""


def architectures(options):
    print_header("Model type", "Symbols", "Attention fused", "Error")
    for kind in options.kinds or ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            (model := tiny_model(kind)).save_pretrained(folder)
            try:
                result = sw.export(folder, target=options.target)
            except sw.ShapewiseError as error:
                print_row(kind, "", "", f"refused: {error}")
                continue
            error = greatest_error(model, session_of(result.model.SerializeToString()))
            fused = f"{result.attention.fused} of {result.attention.fused + len(result.attention.left)}"
            print_row(kind, ", ".join(result.after.symbols), fused, f"{error:.0e}")


def resident_bytes(process):
    """Of a process and its children."""
    with suppress(OSError):
        children = [
            x for task in Path(f"/proc/{process}/task").iterdir() for x in (task / "children").read_text().split()
        ]
        return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * 4096 + sum(map(resident_bytes, children))
    return 0


def measured(command):
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.02)
    return ("failed", "") if process.returncode else (f"{time.perf_counter() - start:.0f}", f"{peak >> 20:,}")


def cost(options):
    address = options.checkpoint if Path(options.checkpoint).is_dir() else f"hf://{options.checkpoint}"
    ours = [sys.executable, "-m", "shapewise", "export", address, "--target", "onnxruntime"]
    commands = {
        "shapewise": [*ours, "-o"],
        "shapewise, int4 and shared cache": [*ours, "--quantize", "int4", "--shared-cache", "-o"],
        "transformers": [sys.executable, "-c", TRANSFORMERS, options.checkpoint],
    }
    if options.optimum:
        commands["optimum"] = [options.optimum, "export", "onnx", "--model", options.checkpoint]
    print_header("Exporter", "Seconds", "Peak MiB", "Written MiB")
    for name, command in commands.items():
        with tempfile.TemporaryDirectory() as folder:
            figures = measured([*command, folder])
            print_row(name, *figures, f"{sum(each.stat().st_size for each in Path(folder).glob('*.onnx*')) >> 20:,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    tiny, real = commands.add_parser("architectures"), commands.add_parser("cost")
    tiny.add_argument("kinds", nargs="*")
    tiny.add_argument("--target", default="onnx")
    tiny.set_defaults(run=architectures)
    real.add_argument("checkpoint", nargs="?", default=SMOL)
    real.add_argument("--optimum")
    real.set_defaults(run=cost)
    options = parser.parse_args()
    options.run(options)
