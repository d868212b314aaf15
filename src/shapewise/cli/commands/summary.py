"""`shapewise MODEL`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from shapewise.cli.options import add_device, add_model
from shapewise.cli.output import print_json, printed_page
from shapewise.cli.roles import analysed
from shapewise.cli.training import add_training_options, device_to_time, note_lack_of_time
from shapewise.cli.what_if import add_what_if_options, with_what_ifs
from shapewise.errors import MissingExtraError
from shapewise.render.text import safe

if TYPE_CHECKING:
    from shapewise.io.hub import HubAddress

_LATENCY_ROWS = 3


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--all", action="store_true", help="show exact formulas, and every input, output and finding")
    add_device(parser)
    add_what_if_options(parser)
    add_training_options(parser, also_for_inference=("--device", "--dtype"))


def run(options: argparse.Namespace) -> int:
    from shapewise.cli.sizes import at_given_sizes
    from shapewise.io.hub import is_hub_address
    from shapewise.render.summary import draw_summary

    listed: dict[str, object] = {}
    if is_hub_address(options.model) and (address := _address(options.model)).is_folder:
        if address.holds_models() or address.configuration() is None:
            return _list_models(address.models(), options)
        listed = {"models": []}
    general = with_what_ifs(analysed(options.model, options), options)
    analysis = at_given_sizes(general, options)
    device = device_to_time(options, not analysis.symbols)
    latency = None if device is None else analysis.latency(device)
    if options.json:
        print_json(analysis.to_dict() | listed | ({"latency_lower_bound": latency.to_dict()} if latency else {}))
    else:
        defects = [] if general.training else general.lint().defects
        with printed_page() as page:
            draw_summary(page, analysis.inner, general.inner, defects, in_full=options.all)
            if latency:
                from shapewise.render.latency import draw_latency

                draw_latency(page, latency, _LATENCY_ROWS)
            else:
                note_lack_of_time(page, options)
    return 0


def _address(text: str) -> HubAddress:
    from shapewise.io.hub import HubAddress, names_onnx_file

    try:
        return HubAddress.parse(text, checkpoint_extra="hub")
    except MissingExtraError as error:
        if names_onnx_file(text):
            raise
        # Only the client could tell which of the two a repository holds.
        raise MissingExtraError(f"{error}. That lists ONNX files; a checkpoint needs the transformers extra") from error


def _list_models(addresses: list[str], options: argparse.Namespace) -> int:
    if options.json:
        print_json({"models": addresses})
    else:
        print("\n".join(map(safe, addresses)))
    return 0
