"""Whole commands, as a shell sees them, and a slider of the report. Linux only; the slider needs Chromium.

python benchmarks/commands.py [PYTHON]

PYTHON is the interpreter of another installation to measure, such as a fresh one.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
from common import corpus, print_header, print_row

ROUNDS = 5
# A child's peak starts from its parent's, so a small process starts the command and reports on it.
LAUNCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)"""
PEER = "import onnx, sys; onnx.shape_inference.infer_shapes(onnx.load(sys.argv[1]), data_prop=True)"
MEDIAN_MOVE = """slider => Array.from({length: 21}, (_, at) => {
    const start = performance.now();
    slider.value = Number(slider.value) + (at % 2 ? 1 : -1);
    slider.dispatchEvent(new Event("input", {bubbles: true}));
    document.body.offsetHeight;  // forces the layout
    return performance.now() - start;
}).sort((a, b) => a - b)[10]"""


def used_by(python, words):
    """CPU seconds, and MiB at most."""
    done = subprocess.run([sys.executable, "-c", LAUNCHER, python, *words], capture_output=True, check=True)
    return tuple(map(float, done.stdout.split()))


def slider_ms(page_file):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(page_file.as_uri())
        return page.locator("#symbols input[type=range]").nth(1).evaluate(MEDIAN_MOVE)


def main(python, folder):
    small, large, page = folder / "minilm.onnx", folder / "llama_script.onnx", folder / "report.html"
    for path in (small, large):
        onnx.save(corpus().load(path.stem, weights=True), path)
        print(f"{path.stem}: {path.stat().st_size / 1e6:,.0f} MB")
    ours = ["-m", "shapewise"]
    commands = {
        "`import numpy`": ["-c", "import numpy"],
        "`import onnx`": ["-c", "import onnx"],
        "minilm: the summary": [*ours, small],
        "minilm: `onnx.load` and `infer_shapes`": ["-c", PEER, small],
        "llama_script: the summary": [*ours, large],
        "llama_script: `annotate`": [*ours, "annotate", large, "-o", folder / "annotated.onnx"],
        "llama_script: `report`": [*ours, "report", large, "-o", page],
        "llama_script: `onnx.load` and `infer_shapes`": ["-c", PEER, large],
    }
    rounds = [[used_by(python, words) for words in commands.values()] for _ in range(ROUNDS)]
    least = [min(each) for each in zip(*rounds)]
    print_header("Process", "CPU time, s", "Against `import numpy`", "Peak, MiB")
    for title, (seconds, mib) in zip(commands, least):
        print_row(title, f"{seconds:.2f}", f"{seconds / least[0][0]:.1f}", f"{mib:,.0f}")
    print(f"The report has {page.stat().st_size / 1e6:.1f} MB, and a slider's move takes {slider_ms(page):.0f} ms.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(sys.argv[1] if sys.argv[1:] else sys.executable, Path(name))
