"""Long work shows on a terminal, and nowhere else."""

import os
import subprocess
from contextlib import suppress

import pytest

from support.cli import DECODER, PROGRAM, run

pty = pytest.importorskip("pty")


def test_a_terminal_sees_the_tasks_and_a_pipe_does_not():
    words = ["optimize", str(DECODER), "--verify", "--json"]
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([*PROGRAM, *words], stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
        printed = process.stdout.read().decode()
    os.close(ours)
    assert b"Optimising" in shown and b"Verifying in onnxruntime" in shown
    assert run(*words)[1:] == (printed, "")
