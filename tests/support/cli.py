"""The command line, in this process or in one of its own."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import onnx

from shapewise.cli import main

from support.models import model
from support.shared import ROOT

DECODER = ROOT / "examples" / "decoder.onnx"
PROGRAM = [sys.executable, "-m", "shapewise"]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        """Standard output without its padding."""
        return [" ".join(line.split()) for line in self.out.splitlines()]


def run(*words, columns=80):
    with (
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        mock.patch.dict(os.environ, COLUMNS=str(columns)),
    ):
        status = main(list(map(str, words)))
    return Result(status, out.getvalue(), err.getvalue())


def run_json(*words):
    result = run(*words, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def refusal(*words, status=2):
    """The one line that a refused command prints."""
    result = run(*words)
    assert (result.status, result.out) == (status, "")
    assert result.err.startswith("shapewise: error: ") and result.err.count("\n") == 1
    return result.err


def run_process(*words, **environment):
    command = [*PROGRAM, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)
    return Result(done.returncode, done.stdout, done.stderr)


def saved(folder, text, name="model.onnx"):
    """The path of a model written from ONNX text."""
    onnx.save(model(text), folder / name)
    return folder / name
