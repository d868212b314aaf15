"""`shapewise MODEL`."""

from __future__ import annotations

import argparse

import shapewise
from shapewise.cli.options import add_device, add_model
from shapewise.cli.output import print_json, printed_page
from shapewise.render.text import safe

_LATENCY_ROWS = 3


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_device(parser)


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import at_given_sizes
    from shapewise.cost.devices import read_device
    from shapewise.graph.hub import HubAddress, is_hub_address
    from shapewise.render.breakdown import Breakdown
    from shapewise.render.documents import summary_document
    from shapewise.render.latency import LatencyView
    from shapewise.render.summary import draw_summary

    if is_hub_address(options.model) and (address := HubAddress.parse(options.model)).is_folder:
        return _list_models(address.models(), options)
    device = None if options.device is None else read_device(options.device)
    general = shapewise.analyze(options.model)
    analysis = at_given_sizes(general, options)
    latency = device and LatencyView(analysis, Breakdown(analysis, "op"), device)
    if options.json:
        print_json(summary_document(analysis) | (latency.document() if latency else {}))
    else:
        with printed_page() as page:
            draw_summary(page, analysis, general)
            if latency:
                latency.draw(page, _LATENCY_ROWS)
    return 0


def _list_models(addresses: list[str], options: argparse.Namespace) -> int:
    if options.json:
        print_json({"models": addresses})
    else:
        print("\n".join(map(safe, addresses)))
    return 0
