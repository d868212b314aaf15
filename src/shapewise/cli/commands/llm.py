"""`shapewise llm`."""

from __future__ import annotations

import argparse

from shapewise.cli.options import positive
from shapewise.cli.output import print_json, printed_page
from shapewise.cli.roles import analysed
from shapewise.collector import collector_paused, importing


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a checkpoint (a folder with config.json, or hf://owner/repo), or an ONNX decoder",
    )
    parser.add_argument("--batch", type=positive, default=1, metavar="N", help="sequences served at once (default: 1)")
    parser.add_argument(
        "--context",
        type=positive,
        metavar="N",
        help="tokens in each sequence (default: 4096, or the model's limit if less)",
    )
    parser.add_argument(
        "--memory", metavar="AMOUNT", help="the memory of each device, such as 24GB (default: that of --device)"
    )
    parser.add_argument("--device", metavar="DEVICE", help="a preset (l4, h100 ...), or 121TFLOPS,300GB/s,memory=24GiB")
    parser.add_argument(
        "--devices", type=positive, default=1, metavar="N", help="split the model over N devices by tensor parallelism"
    )
    parser.add_argument(
        "--headroom",
        metavar="SHARE",
        help="memory reserved for the engine (default: 10%% with --device, 0 with --memory)",
    )
    parser.add_argument(
        "--weights", metavar="TYPE", help="count the weight matrices in this type: int4, int8, float8 ..."
    )
    parser.add_argument("--cache", metavar="TYPE", help="count the KV cache in this type")
    parser.add_argument("--dtype", metavar="TYPE", help="count activations and all other floats in this type")
    parser.add_argument(
        "--chunk", type=positive, default=2048, metavar="N", help="prompt tokens in each prefill step (default: 2048)"
    )
    parser.add_argument(
        "--as-written", action="store_true", help="count the graph as written, not as a serving engine would run it"
    )


@collector_paused()
def run(options: argparse.Namespace) -> int:
    with importing():
        from shapewise.cli.sizes import at_given_sizes
        from shapewise.render.llm import draw_llm

    analysis = at_given_sizes(analysed(options.model, options), options)
    names = "batch context memory device devices headroom weights cache dtype chunk as_written"
    llm = analysis.llm(**{name: getattr(options, name) for name in names.split()})
    if options.json:
        print_json(llm.to_dict())
    else:
        with printed_page() as page:
            draw_llm(page, llm)
    return 1 if llm.fits is False else 0
