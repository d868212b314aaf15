"""Follows each guide in an empty folder, and lists the lines that it shows but that are no longer printed.

python benchmarks/guides.py [NAME...]

It needs the network and the `export` extra, and takes several minutes. Measured times and errors differ from run to
run, so read the list: only a command that fails makes the exit status 1.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.manual import commands_in
from support.shared import ROOT

_SAYS_NO = re.compile(r"^(Failed|Defect|It does not fit|No \w+ fits)", re.M)


def steps(text):
    """Each script and command in order, with a title and the output that is shown."""
    for block in re.finditer(r"^```(py|console)\n(.*?)^```", text, re.S | re.M):
        if block[1] == "py":
            yield "a script", [sys.executable, "-c", block[2]], ""
        for line, shown in commands_in(block[0]):
            yield line, shlex.split(line), shown


def follow(guide, folder):
    shutil.copy(ROOT / "examples" / "generate.py", folder)
    for title, words, shown in steps(guide.read_text(encoding="utf-8")):
        print(f"{guide.stem}: {title}", flush=True)
        done = subprocess.run(words, cwd=folder, env=os.environ | {"COLUMNS": "100"}, capture_output=True, text=True)
        if done.returncode != (1 if _SAYS_NO.search(shown) else 0):
            sys.exit(f"{done.stdout}{done.stderr}The exit status was {done.returncode}.")
        if stale := [line for line in shown.splitlines() if line.removesuffix("...") not in done.stdout]:
            print("The guide shows:", *stale, "The command prints:", done.stdout, sep="\n")


if __name__ == "__main__":
    guides = ROOT / "docs" / "guides"
    for guide in [guides / f"{name}.md" for name in sys.argv[1:]] or sorted(guides.glob("*.md")):
        with tempfile.TemporaryDirectory() as folder:
            follow(guide, folder)
