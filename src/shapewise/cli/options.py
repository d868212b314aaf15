"""The options that every command takes."""

from __future__ import annotations

import argparse

SIZE_OPTIONS = {
    "--at": ("SYMBOL=SIZE", "sizes, formulas or ranges: batch=1,seq=128 or total=past+seq or seq=1..4096"),
    "--input": ("NAME=SHAPE", "an input's shape: x=1x3x224x224"),
    "--value": ("NAME=VALUE", "an input's value: sr=16000, cached=true or size=[4,6]"),
}
ASSIGNING_OPTIONS = {
    **SIZE_OPTIONS,
    "--fix": ("SYMBOL=SIZE", "freeze these dimensions in the written model"),
    "--role": ("NAME=ROLE", "correct what a symbol, an input or an output is for: n=batch or x=mask"),
    "--rename": ("OLD=NEW", "give a symbol another name"),
}
ANY_MODEL = (
    "an .onnx, .onnxtxt or .pt2 file, hf://owner/repo/path.onnx, "
    "or a transformers checkpoint: a folder with config.json, or hf://owner/repo"
)


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with exact formulas and complete lists")
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE",
        help="first run this Python file, which registers operators or rewrite rules",
    )
    about = "trace a checkpoint again, and keep nothing in the user's cache folder"
    parser.add_argument("--no-trace-cache", action="store_true", help=about)
    form, about = ASSIGNING_OPTIONS["--role"]
    parser.add_argument("--role", action="append", default=[], metavar=form, help=about)
    sizes = parser.add_argument_group("sizes (each may be repeated)")
    for option, (form, about) in SIZE_OPTIONS.items():
        sizes.add_argument(option, action="append", default=[], metavar=form, help=about)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=ANY_MODEL)


def add_onnx_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx or .onnxtxt file, or hf://owner/repo/path.onnx")


def add_device(parser: argparse.ArgumentParser) -> None:
    about = "add a lower bound on latency for a preset (t4, a100, h100 ...), rates (100TFLOPS,2TB/s) or local"
    parser.add_argument("--device", metavar="DEVICE", help=about)


def add_budget_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--headroom", default=0, metavar="SHARE", help="keep this share of --memory free: 10%%")
    parser.add_argument("--no-weights", action="store_true", help="do not count the weights, as when they are in flash")
    add_runtime_option(parser)


def add_runtime_option(parser: argparse.ArgumentParser) -> None:
    about = (
        "where it must fit: onnxruntime (the default for ONNX), eager torch (the default for a torch program),"
        " or arena, which counts only the weights and the live tensors"
    )
    parser.add_argument("--runtime", choices=["onnxruntime", "torch", "arena"], type=str.lower, help=about)


def positive(text: str) -> int:
    """The type of an option that counts."""
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)
