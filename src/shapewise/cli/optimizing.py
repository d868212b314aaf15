"""The options of the optimiser, which `optimize` and `export` share, and what both do with a result."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from contextlib import nullcontext

import shapewise
from shapewise.cli.options import ASSIGNING_OPTIONS, add_budget_options, positive
from shapewise.cli.output import print_json, printed_page
from shapewise.cli.plot import add_plot_option, pending_plot
from shapewise.cli.verifying import add_verify_options, verify_argument


def add_optimizer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rules",
        action="append",
        metavar="NAMES",
        help="the rules to apply: a set (default, exact), a list (A,B), or a changed set (default-Cast, default+Mine)",
    )
    parser.add_argument(
        "--explain",
        action="append",
        default=[],
        metavar="RULE",
        help="show where this rule nearly applied, and why it did not",
    )
    parser.add_argument("--opset", type=positive, metavar="N", help="raise the opset first, which allows more fusions")
    parser.add_argument(
        "--target",
        type=str.lower,
        default="onnx",
        help="onnx (the default); onnxruntime, to use its fused operators (1.23 or later); or onnxruntime:1.32",
    )
    parser.add_argument(
        "--no-padding",
        action="store_true",
        help="promise that attention masks are all ones; the written model checks this",
    )
    parser.add_argument(
        "--skip-padding", action="store_true", help="compute only real tokens; outputs are 0 at padded positions"
    )
    parser.add_argument(
        "--shared-cache",
        action="store_true",
        help="update the KV cache in place: each past and its present share a buffer",
    )
    parser.add_argument(
        "--quantize",
        type=str.lower,
        choices=("int8", "int4"),
        help="quantise the weights to this type, and report the error",
    )
    parser.add_argument(
        "--memory", metavar="AMOUNT", help="tile the largest tensors until the model fits in this at the --at sizes"
    )
    add_budget_options(parser)
    parser.add_argument("--last-token", action="store_true", help="keep only the last position's logits")
    parser.add_argument(
        "--last-token-of",
        metavar="OUTPUT[=AXIS]",
        help="like --last-token, for this output and token axis",
    )
    form, about = ASSIGNING_OPTIONS["--fix"]
    parser.add_argument("--fix", action="append", default=[], metavar=form, help=f"{about} (--at freezes nothing)")
    add_verify_options(parser)
    parser.add_argument("--all", action="store_true", help="add the exact formulas before and after")
    add_plot_option(parser, "FLOPs by operator and the totals, before and after")


def print_and_save(result: shapewise.Optimized, options: argparse.Namespace, draw: Callable[..., None]) -> None:
    plot = pending_plot(options, shapewise.plot(result), result.before.inner) if options.plot else nullcontext()
    with printed_page() as page, plot:  # fail before any file is written
        document = result.to_dict() if options.json else None
        if document is None:
            draw(page, result.inner, in_full=options.all)
        if options.output:
            result.save(options.output)
    if document:
        print_json(document | result.written())


def optimized(general: shapewise.Analysis, options: argparse.Namespace) -> shapewise.Optimized:
    from shapewise.cli.sizes import at_given_sizes, given_inputs, given_sizes

    sized, fix = at_given_sizes(general, options).inner, given_sizes(general, options, "--fix")
    # Plain shapes are already in the sizes. Verification gets only the inputs that add more, such as values.
    inputs = {
        name: value
        for name, value in given_inputs(general, options).items()
        if name in sized.given.inputs or not isinstance(value, tuple)
    }
    return shapewise.optimize(
        general,
        options.rules or "default",
        at=general.at({**fix, **sized.asked}).inner.asked if sized.sizes else {},
        fix=fix,
        opset=options.opset,
        verify=verify_argument(general, options, inputs),
        tolerance=options.tolerance,
        target=options.target,
        no_padding=options.no_padding,
        skip_padding=options.skip_padding,
        shared_cache=options.shared_cache,
        quantize=options.quantize,
        memory=options.memory,
        headroom=options.headroom,
        weights=not options.no_weights,
        runtime=options.runtime,
        last_token=_last_token(options),
        explain=options.explain,
    )


def _last_token(options: argparse.Namespace) -> bool | str | tuple[str, int]:
    if options.last_token_of is None:
        return bool(options.last_token)
    name, _, axis = options.last_token_of.rpartition("=")
    return (name, int(axis)) if name and axis.removeprefix("-").isdecimal() else options.last_token_of
