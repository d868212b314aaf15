"""The first `llm` on a checkpoint, which traces it, and a second with other options, which reads the trace. Linux only.

python benchmarks/trace_cache.py [CHECKPOINT ...]

A CHECKPOINT is a folder or hf://owner/repo. The default is examples/llama-8b, and the same model with 80 layers.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from commands import ROUNDS, used_by
from common import print_header, print_row

EXAMPLE = Path(__file__).parents[1] / "examples" / "llama-8b"
# They fit any model, since a "no" has an exit status of 1.
FIRST, SECOND = ["--context", "128"], ["--context", "256", "--batch", "8", "--device", "h100", "--memory", "10TB"]


def with_80_layers(folder):
    folder.mkdir()
    entries = json.loads((EXAMPLE / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(entries | {"num_hidden_layers": 80}))
    return folder


def main(checkpoints):
    print_header("Checkpoint", "First, CPU s", "Second, CPU s", "`import numpy`, CPU s", "Second, against that")
    for checkpoint in checkpoints:
        llm = ["-m", "shapewise", "llm", checkpoint]
        first, _ = used_by(sys.executable, [*llm, *FIRST])
        commands = [*llm, *SECOND], ["-c", "import numpy"]
        rounds = [[used_by(sys.executable, words)[0] for words in commands] for _ in range(ROUNDS)]
        second, numpy = map(min, zip(*rounds))
        print_row(Path(checkpoint).name, f"{first:.1f}", f"{second:.2f}", f"{numpy:.2f}", f"{second / numpy:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_CACHE_HOME"] = name  # an empty cache, and not the user's
        main(sys.argv[1:] or [EXAMPLE, with_80_layers(Path(name, "llama-80-layers"))])
