"""Tiny configurations of many architectures, sized from config.json and then really run. Needs the `bench` extra.

python benchmarks/checkpoints.py [MODEL_TYPE...]
"""

import sys
import tempfile
from pathlib import Path

from common import print_header, print_row

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.checkpoints import TINY, against_a_run

if __name__ == "__main__":
    print_header("Architecture", "Parameters", "Cache bytes", "MACs")
    for kind in sys.argv[1:] or TINY:
        with tempfile.TemporaryDirectory() as folder:
            try:
                figures = against_a_run(kind, folder)
            except Exception as error:
                print_row(kind, f"fails: {str(error)[:200]}", "", "")
            else:
                print_row(kind, *("equal" if ours == real else f"{ours:,} for {real:,}" for ours, real in figures))
