"""Fused models beside their originals and the best peer's, in onnxruntime. Linux only, with the `bench` extra.

python benchmarks/attention.py [NAME...]
"""

import logging
import sys
import tempfile
from pathlib import Path

import onnx
import onnx_ir
from common import feeds_for, print_header, print_row, save_model, spelt
from runs import memory_rise, session, times_in_turn

import shapewise as sw

PROMPT = {"batch": 1, "seq": 2048, "past": 0, "total": 2048}
CASES = [
    ("llama_script", PROMPT),
    ("llama_script", {"batch": 1, "seq": 1, "past": 1024, "total": 1025}),
    ("small_decoder", PROMPT),
    ("gpt2_script", {"batch": 1, "seq": 512, "past": 0, "total": 512}),
    ("minilm", {"batch_size": 4, "sequence_length": 512}),
    ("minilm", {"batch_size": 1, "sequence_length": 16}),
    ("t5_script", {"batch": 1, "src": 512, "tgt": 128}),
    ("whisper_dynamo", {"batch": 1, "tgt": 64}),
    ("vit_dynamo", {"batch": 2}),
    ("swin_script", {"batch": 2}),
]


def by_onnxruntime(source, target):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), opt_level=0).save_model_to_file(str(target))


def by_onnxscript(source, target):
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    onnx_ir.save(optimize_for_ort(onnx_ir.load(source))[0], target)


def peers_models(source, feeds):
    """Those that run. A peer that fuses no attention leaves what onnxruntime makes of the original."""
    for name, optimise in (("onnxruntime", by_onnxruntime), ("onnxscript", by_onnxscript)):
        try:
            optimise(source, target := source.with_stem(name))
            if any("Attention" in node.op_type for node in onnx.load(target).graph.node):
                session(target).run(None, feeds)
                yield target
        except Exception as error:
            print(f"{name} fails: {str(error)[:100]}", file=sys.stderr)


def row(name, sizes, folder):
    source, ours, standard = (folder / f"{stem}.onnx" for stem in ("original", "ours", "standard"))
    model = save_model(name, source)
    general = sw.analyze(source)
    feeds = feeds_for(model, general.at(dict.fromkeys(general.symbols, 64) | sizes))
    sw.optimize(source, target="onnxruntime:1.32").save(ours)
    sw.optimize(source, opset=23).save(standard)
    peers = list(peers_models(source, feeds))
    paths = [source, ours, standard, *peers]
    times = dict(zip(paths, times_in_turn(paths, feeds)))
    best = min(peers, key=times.get, default=None)
    cells = [f"{times[each]:,.1f} / {memory_rise(each, feeds):,.0f}" for each in (*paths[:3], best) if each]
    peer = f"{cells[3]} ({best.stem})" if best else "fuses none"
    return name, spelt(sizes), *cells[:3], peer, f"{times[source] / times[ours]:.2f}"


if __name__ == "__main__":
    logging.disable()
    print_header("Model", "Sizes", "Original, ms / MiB", "For onnxruntime", "Opset 23", "Best peer", "Speed-up")
    for name, sizes in CASES:
        if name in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                print_row(*row(name, sizes, Path(folder)))
