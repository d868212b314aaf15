"""The optimiser's time from file to file, in a new process, beside its peers'.

python benchmarks/optimizer_time.py [NAME...]

Run it where the peers are installed and torch is not, since onnxsim takes two seconds to import torch if it can.
"""

import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
from common import corpus, geometric_mean, print_header, print_row

ROUNDS = 3
HOPELESS = 2  # a peer that takes this many times as long as the best gets no further round
SMALL_MB, LARGE_MB = 25, 500
TOOLS = {
    "shapewise": ("from shapewise import optimize", "optimize(source).save(target)"),
    "onnxsim": ("import onnx; from onnxsim import simplify", "onnx.save(simplify(onnx.load(source))[0], target)"),
    "onnxslim": ("import onnx; from onnxslim import slim", "onnx.save(slim(onnx.load(source)), target)"),
    "onnxscript": (
        "import onnx; from onnxscript.optimizer import optimize",
        "onnx.save(optimize(onnx.load(source)), target)",
    ),
}
SCRIPT = """{}
import sys, time
source, target = sys.argv[1:]
start = time.perf_counter()
{}
print(time.perf_counter() - start)"""


def seconds(tool, source, target):
    """Of the whole process, and of the call after its imports."""
    target.unlink(missing_ok=True)
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(*TOOLS[tool]), source, target], capture_output=True)
    whole = time.perf_counter() - start
    return (math.inf, math.inf) if done.returncode else (whole, float(done.stdout.split()[-1]))


def least_seconds(source, target):
    least = {tool: seconds(tool, source, target) for tool in TOOLS}
    for _ in range(ROUNDS - 1):
        best = min(call for tool, (_, call) in least.items() if tool != "shapewise")
        for tool in (tool for tool, (_, call) in least.items() if tool == "shapewise" or call < HOPELESS * best):
            least[tool] = tuple(map(min, least[tool], seconds(tool, source, target)))
    return least


def main(names, folder):
    source, target, speedups = folder / "original.onnx", folder / "optimised.onnx", []
    print_header("Model", "MB", "Process, s", "Fastest peer's", "Speed-up", "Call, s", "Fastest peer's", "Speed-up")
    for name in names:
        onnx.save(corpus().load(name, weights=True), source)
        megabytes, peers = source.stat().st_size / 1e6, least_seconds(source, target)
        ours, cells, ratios = peers.pop("shapewise"), [], []
        for at in (0, 1):
            best, peer = min((each[at], tool) for tool, each in peers.items())
            ratios.append(best / ours[at])
            cells += [f"{ours[at]:.2f}", f"{best:.2f} ({peer})", f"{ratios[-1]:.2f}"]
        speedups.append((megabytes, ratios))
        print_row(name, f"{megabytes:,.0f}", *cells)
    groups = {f"under {SMALL_MB} MB": (0, SMALL_MB), f"over {LARGE_MB} MB": (LARGE_MB, math.inf), "all": (0, math.inf)}
    for title, (low, high) in groups.items():
        if chosen := [ratios for megabytes, ratios in speedups if low <= megabytes < high]:
            process, call = map(geometric_mean, zip(*chosen))
            print(f"Geometric means, {title}: {process:.2f} for the process, and {call:.2f} for the call")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:] or corpus().names(), Path(scratch))
