"""`shapewise optimize`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.files import check_output
from shapewise.cli.optimizing import add_optimizer_options, optimized, print_and_save
from shapewise.cli.output import note, print_json, printed_page
from shapewise.cli.plot import check_plot
from shapewise.cli.roles import analysed
from shapewise.errors import UsageError


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="an .onnx file, or ONNX text (.onnxtxt)")
    parser.add_argument("-o", "--output", metavar="FILE", help="the file to write; if omitted, only print the report")
    parser.add_argument("--list", action="store_true", help="list the rules, and exit")
    add_optimizer_options(parser)


def run(options: argparse.Namespace) -> int:
    from shapewise.io.formats import require_writable
    from shapewise.render.optimization import draw_optimization

    if options.list:
        return _list_rules(options)
    if options.model is None:
        raise UsageError("name a MODEL, or give --list (see shapewise optimize --help)")
    check_output(options.output, options.plugin)
    require_writable(options.output or "")
    check_plot(options, options.model, options.output)
    options.verify |= bool(options.quantize and options.inputs)  # the inputs are there to judge the result
    result = optimized(analysed(options.model, options), options)
    missing = result.inner.source.missing_files()
    print_and_save(result, options, draw_optimization)
    if missing:
        note(f"warning: the weights' file is missing ({', '.join(missing)}): the copy needs it beside it to run")
    if not options.json:
        unwritten = f"wrote {'no model' if options.plot else 'nothing'}: name a file with -o"
        note(f"wrote {options.output}" if options.output else unwritten)
    return 0


def _list_rules(options: argparse.Namespace) -> int:
    from shapewise.render.optimization import draw_rules

    rules = shapewise.list_rules(options.rules, target=options.target)
    if options.json:
        print_json(rules.to_dict())
    else:
        with printed_page() as page:
            draw_rules(page, rules)
    return 0
