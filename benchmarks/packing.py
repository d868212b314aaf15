"""Pack the hard instances of google/minimalloc, and compare with the lower bound and with greedy by size.

Run `python benchmarks/packing.py`. It reads `packing/*.csv` in the folder SHAPEWISE_SHARED (default ../shared).
"""

import csv
import sys
import time
from pathlib import Path
from statistics import mean

from common import SHARED

from shapewise.memory.packing import Span, lower_bound, pack
from shapewise.memory.packing.first_fit import first_fit
from shapewise.memory.packing.spans import height, on_sections


def read(path: Path) -> list[Span]:
    with path.open(newline="") as stream:
        return [Span(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(stream)]


def greedy_by_size(spans: list[Span]) -> list[int]:
    order = sorted(range(len(spans)), key=lambda index: -spans[index].size)
    offsets = first_fit(on_sections(spans), order, capacity=sum(span.size for span in spans), fixed={})
    if offsets is None:
        sys.exit("this instance is too fragmented for greedy by size")
    return offsets


def main() -> None:
    paths = sorted((SHARED / "packing").glob("*.csv"))
    if not paths:
        print(f"skipped: no instances in {SHARED / 'packing'}; set SHAPEWISE_SHARED to its parent", file=sys.stderr)
        return
    print(f"{'instance':8} {'buffers':>7} {'lower bound':>11} {'greedy by size':>17} {'shapewise':>17} {'CPU time':>8}")
    greedy_gaps, gaps = [], []
    for path in paths:
        spans = read(path)
        bound, greedy = lower_bound(spans), height(spans, greedy_by_size(spans))
        began = time.process_time()
        ours = height(spans, pack(spans))
        seconds = time.process_time() - began
        greedy_gaps.append(greedy / bound - 1)
        gaps.append(ours / bound - 1)
        print(
            f"{path.stem:8} {len(spans):7} {bound:11,} {greedy:10,} {greedy_gaps[-1]:+6.1%}"
            f" {ours:10,} {gaps[-1]:+6.1%} {seconds:6.2f} s"
        )
    print(f"{'mean':28} {mean(greedy_gaps):+17.1%} {mean(gaps):+17.1%}")


if __name__ == "__main__":
    main()
