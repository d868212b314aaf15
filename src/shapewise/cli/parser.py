"""The table of commands, and the way from a line of words to one of them."""

from __future__ import annotations

import argparse
import importlib
import os
from collections.abc import Sequence
from typing import NoReturn, Protocol, cast

from shapewise import __version__
from shapewise.cli.options import add_shared_options
from shapewise.cli.words import join_assignments
from shapewise.errors import UsageError, suggestion

# Each is the module of that name in shapewise.cli.commands.
COMMANDS = {
    "summary": "show the inputs, outputs, cost and size requirements on one screen",
    "show": "list the graph, with shapes, tags and buffer reuse on request",
    "cost": "split FLOPs, memory traffic and weights by operator, module or node",
    "memory": "show the peak memory and the tensors that cause it, or plan their offsets",
    "fit": "find the largest input size that fits in a given amount of memory",
    "llm": "size a language model: its weights and KV cache, what fits, and bounds on its speed",
    "annotate": "write a copy of the model with every tensor's shape",
    "export": "write a checkpoint as an optimised ONNX model, verified against torch",
    "optimize": "write a simpler model that gives the same outputs, and say what it saves",
    "lint": "find sizes that an export baked in, and repair them with --fix",
    "why": "list the nodes that determine a dimension's size",
    "reshape": "make dimensions dynamic, or change, fix or rename them",
    "check": "run the model in onnxruntime, and compare every tensor with its formula",
    "bench": "measure the time and memory of one model, or of two in turn, in onnxruntime",
    "compare": "run two models on the same inputs, and find the first tensor that differs",
    "diff": "show what changed between two models, with a limit on growth for CI",
    "report": "write a web page of cost and memory, with a slider for each size",
}
_DEFAULT = "summary"
_PURPOSE = (
    "The shapes, cost and memory of an ONNX model, a PyTorch program or a transformers\n"
    "checkpoint, as formulas in its input sizes."
)
_STATUS = "exit status: 0 fine, 1 the answer is no (it cannot run, does not fit or fails a check), 2 bad input"


class Command(Protocol):
    def add_options(self, parser: argparse.ArgumentParser) -> None: ...

    def run(self, options: argparse.Namespace) -> int: ...


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, usage: str, description: str) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, usage, description, _STATUS, formatter_class=formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def parse_command(argv: Sequence[str]) -> tuple[Command, argparse.Namespace]:
    words = join_assignments(argv)
    name = next((word for word in words if not word.startswith("-")), None)
    if name in COMMANDS:
        words.remove(name)
        about = COMMANDS[name]
        parser = _Parser(f"shapewise {name}", "%(prog)s MODEL [options]", f"{about[0].upper()}{about[1:]}.")
    else:
        if name is not None:
            _refuse_mistyped_command(name)
        name = _DEFAULT
        listing = "".join(f"\n  {each:10}{about}" for each, about in COMMANDS.items())
        about = f"{_PURPOSE}\n\ncommands ({_DEFAULT} is the default; each has its own --help):{listing}"
        parser = _Parser("shapewise", "%(prog)s [COMMAND] MODEL [options]", about)
    command = cast(Command, importlib.import_module(f"shapewise.cli.commands.{name}"))
    command.add_options(parser)
    add_shared_options(parser)
    parser.add_argument(
        "--version", action="version", version=f"shapewise {__version__}", help="show the version and exit"
    )
    if parser.get_default("needing_train") is None and any(word.partition("=")[0] == "--train" for word in words):
        raise UsageError(f"{name} is for inference, and takes no --train: for a step of training, try fit or memory")
    return command, parser.parse_args(words)


def _refuse_mistyped_command(word: str) -> None:
    if word.replace("-", "_").isidentifier() and not os.path.lexists(word):
        advice = suggestion("command", word, COMMANDS)
        raise UsageError(f"{word!r} is not a command, and no file of that name exists: {advice}")
