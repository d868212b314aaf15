"""`shapewise export`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.assignments import assignments, without_digit_groups
from shapewise.cli.files import check_output
from shapewise.cli.optimizing import add_optimizer_options, optimized, print_and_save
from shapewise.cli.options import ASSIGNING_OPTIONS
from shapewise.cli.output import note
from shapewise.cli.plot import check_plot
from shapewise.cli.roles import with_roles
from shapewise.cli.verifying import verify_argument
from shapewise.errors import UsageError


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint: a folder with config.json, or hf://owner/repo")
    parser.add_argument(
        "-o", "--output", metavar="OUT", required=True, help="an .onnx file, or a folder in which to write model.onnx"
    )
    parser.add_argument(
        "--part",
        choices=("encoder", "decoder"),
        help="export one half of an encoder-decoder model, for generation with a KV cache",
    )
    add_optimizer_options(parser)
    parser.add_argument(
        "--no-verify", dest="verify", action="store_false", help="do not compare the export's outputs with torch's"
    )
    parser.set_defaults(verify=True)


def run(options: argparse.Namespace) -> int:
    from shapewise.api.exporting import Exported, unoptimized
    from shapewise.exporting.companions import model_file_for, require_room_for
    from shapewise.render.export import draw_export

    check_output(options.output, options.plugin)
    require_room_for(file := model_file_for(options.output, options.part))
    check_plot(options, str(file))
    sizes = {key: _typed_sizes(options, key) for key in ("at", "fix")}
    early = {key: getattr(options, key) for key in ("opset", "target", "verify", "tolerance", "shared_cache")}
    early |= sizes | {"rules": options.rules or "default"}
    made = unoptimized(options.model, None, options.part, early, lambda model: verify_argument(model, options, {}))
    for key, given in sizes.items():
        setattr(options, key, [f"{name}={size}" for name, size in made.report.not_fixed(given).items()])
    result = Exported(optimized(with_roles(shapewise.Analysis(made.model), options), options), made)
    print_and_save(result, options, draw_export)
    if result.not_copied:
        note(f"warning: {file.parent} has another {', '.join(result.not_copied)}, so the checkpoint's was not copied")
    if not options.json:
        note(f"wrote {file}" + (f", with {', '.join(result.copied)}" if result.copied else ""))
    return 0


def _typed_sizes(options: argparse.Namespace, key: str) -> dict[str, str]:
    """Read before the model is, and so without knowing its symbols."""
    sizes: dict[str, str] = {}
    for text in getattr(options, key):
        for name, size in assignments(text, (), f"--{key} {ASSIGNING_OPTIONS[f'--{key}'][0]}"):
            if sizes.setdefault(name, size := without_digit_groups(size)) != size:
                raise UsageError(f"{name} is given twice, as {sizes[name]} and as {size}")
    return sizes
