"""`shapewise optimize`."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import shapewise
from shapewise.cli.files import check_output
from shapewise.cli.options import ASSIGNING_OPTIONS, positive
from shapewise.cli.output import note, print_json, printed_page
from shapewise.cli.plot import add_plot_option, check_plot, pending_plot
from shapewise.errors import UsageError


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="an .onnx file, or ONNX text (.onnxtxt)")
    parser.add_argument("-o", "--output", metavar="FILE", help="the file to write; without it, only the report")
    parser.add_argument(
        "--rules", action="append", metavar="NAMES", help="default, exact, default-Cast, A,B or default+Mine"
    )
    parser.add_argument("--list", action="store_true", help="list the rules, and exit")
    parser.add_argument("--opset", type=positive, metavar="N", help="raise the opset first, which allows more fusions")
    form, about = ASSIGNING_OPTIONS["--fix"]
    parser.add_argument("--fix", action="append", default=[], metavar=form, help=f"{about} (--at freezes nothing)")
    parser.add_argument("--verify", action="store_true", help="compare outputs in onnxruntime before writing")
    add_plot_option(parser, "FLOPs by operator and the totals, before and after")


def run(options: argparse.Namespace) -> int:
    from shapewise.graph.formats import require_writable
    from shapewise.render.optimization import draw_optimization, optimization_document

    if options.list:
        return _list_rules(options)
    if options.model is None:
        raise UsageError("name a MODEL, or give --list (see shapewise optimize --help)")
    check_output(options.output, options.plugin)
    require_writable(options.output or "")
    check_plot(options, options.model, options.output)
    at, fix, inputs = _given(options)
    verify = (inputs or True) if options.verify else False
    rules = options.rules or "default"
    result = shapewise.optimize(options.model, rules, at=at, fix=fix, opset=options.opset, verify=verify)
    sizes = result.before.at({name: size for name, size in at.items() if name not in fix})._given.sizes
    missing = result.after._program.source.missing_files()
    with printed_page() as page, _plot(options, result, sizes):  # what may fail comes before the writing
        document = optimization_document(result, sizes) if options.json else None
        if document is None:
            draw_optimization(page, result, sizes)
        if options.output:
            result.save(options.output)
    if document:
        print_json({**document, "output": options.output, "missing_files": missing})
    if missing:
        note(f"warning: the weights' file is missing ({', '.join(missing)}): the copy needs it beside it to run")
    if not options.json:
        unwritten = f"wrote {'no model' if options.plot else 'nothing'}: name a file with -o"
        note(f"wrote {options.output}" if options.output else unwritten)
    return 0


def _plot(
    options: argparse.Namespace, result: shapewise.Optimized, sizes: Mapping[str, object]
) -> AbstractContextManager[None]:
    if not options.plot:
        return nullcontext()
    from shapewise.render.plots.comparison import optimization_plot

    return pending_plot(options, optimization_plot(result, sizes), result.before)


def _given(options: argparse.Namespace) -> tuple[Mapping[str, object], Mapping[str, object], dict[str, object]]:
    """The sizes to judge at, those to freeze, and the inputs that say more than sizes do."""
    from shapewise.cli.sizes import at_given_sizes, given_inputs, given_sizes

    if not (options.at or options.fix or options.input or options.value):
        return {}, {}, {}
    general = shapewise.analyze(options.model)
    sized, fix = at_given_sizes(general, options), given_sizes(general, options, "--fix")
    inputs = given_inputs(general, options)
    at = general.at({**fix, **sized._given.sizes})._given.sizes if sized._given.sizes else {}
    return at, fix, {name: x for name, x in inputs.items() if name in sized._given.inputs or not isinstance(x, tuple)}


def _list_rules(options: argparse.Namespace) -> int:
    from shapewise.render.optimization import draw_rules, rules_document
    from shapewise.rewrite.registry import all_rules, select

    rules = select(options.rules).rules if options.rules else all_rules()
    if options.json:
        print_json(rules_document(rules))
    else:
        with printed_page() as page:
            draw_rules(page, rules)
    return 0
