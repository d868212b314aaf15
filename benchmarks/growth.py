"""Each command on made-up graphs at one and ten times a size, in CPU time and without the start-up.

python benchmarks/growth.py [WORD ...]

With words, only the rows that have them all are run, as in `lint pinned`. A ratio of 10 is linear growth.
"""

import contextlib
import gc
import importlib
import io
import multiprocessing
import pkgutil
import sys
import tempfile
import time

import growth_graphs as graphs
import onnx
from common import print_header, print_row

import shapewise as sw
from shapewise.cli import main

ROUNDS = 2  # at the smaller size, whose time is the noisier
SIZES = {"batch": 1, "past": 9, "total": 16}  # any other symbol gets 7
UNUSED = (
    "torch",
    "export",
    "plots",
    "compat",
    "__main__",
)  # these need extras, or run when imported

TITLES = {
    graphs.chain: "residual layers",
    graphs.fan: "branches from one tensor",
    graphs.interface: "inputs, outputs and initializers",
    graphs.concats: "chained `Concat(t, x)`",
    graphs.branches: "Ifs",
    graphs.loops: "Loops, nested 4 deep",
    graphs.encoder: "encoder layers",
    graphs.frozen: "encoder layers at fixed sizes",
    graphs.baked: "encoder layers with a baked length",
    graphs.decoder: "decoder layers",
    graphs.convolutions: "convolutions",
    graphs.free: "free symbols",
    graphs.pinned: "symbols pinned by a Reshape",
    graphs.widths: "symbols pinned by a weight",
    graphs.batches: "symbols pinned to a batch of 1",
    graphs.pins_concatenated: "pinned tensors, concatenated along the pinned axis",
    graphs.pins_abreast: "pinned tensors, concatenated along another axis",
    graphs.pins_summed: "pinned tensors in one Sum",
    graphs.pins_added: "pinned tensors in chained Adds",
    graphs.batches_concatenated: "pinned batches of 1, concatenated",
    graphs.batches_summed: "pinned batches of 1 in one Sum",
    graphs.batches_added: "pinned batches of 1 in chained Adds",
    graphs.doubtful: "pinned tensors, each with a doubt",
    graphs.doubtful_sum: "pinned tensors in one Sum, each with a doubt",
    graphs.doubtful_lengths: "pinned tensors of different lengths, each with a doubt",
    graphs.batches_abreast: "pinned batches of 1, concatenated along another axis",
    graphs.pinned_cache: "pinned tensors of a KV cache",
    graphs.multiples: "symbols that are multiples of 3",
    graphs.tied: "symbols that must be equal",
    graphs.summed: "symbols in one sum",
    graphs.broadcast: "chained Adds of inputs with unnamed dimensions",
    graphs.data_dependent: "sizes that depend on the data",
    graphs.filtered: "sizes bounded each by the one before",
}

# The words after the model's path. {sizes} gives every symbol a size, and {others} all but the {first}.
ARGUMENTS = {
    "summary --at a..b": "--at {first}=1..64,{others}",
    "memory --plan": "--plan --at {sizes}",
    "fit": "--memory 1GiB --at {sizes}",
    "fit --solve": "--memory 1GiB --solve {first} --at {others}",
    "fit --at a..b": "--memory 1GiB --at {first}=1..64,{others}",
    "show": "--shapes --tags --reuse --release",
    "annotate": "--tags --reuse --cost -o {folder}/out.onnx",
    "lint --fix": "--fix -o {folder}/out.onnx",
    "lint --fix --keep all": "--fix --keep all -o {folder}/out.onnx",
    "lint --fix, refused": "--fix -o {folder}/out.onnx",
    "why": "y",
    "reshape": "--input input_ids=batch,seq --input attention_mask=batch,seq -o {folder}/out.onnx",
    "reshape --rename": "--rename {first}=renamed -o {folder}/out.onnx",
    "diff": "{folder}/model.onnx",
    "compare": "{folder}/model.onnx",
    "report": "-o {folder}/out.html",
    "optimize": "-o {folder}/out.onnx",
    "optimize --memory": "--memory 10MiB --runtime arena --no-weights --at batch=1,seq=2048 -o {folder}/out.onnx",
    "optimize --memory, refused": "--memory 100KiB --runtime arena --no-weights "
    "--at batch=1,seq=1024,past=0,total=1024 -o {folder}/out.onnx",
    "optimize --target": "--target onnxruntime -o {folder}/out.onnx",
    "optimize --last-token": "--last-token -o {folder}/out.onnx",
    "optimize --skip-padding": "--skip-padding -o {folder}/out.onnx",
    "optimize --quantize": "--quantize int8 -o {folder}/out.onnx",
    "optimize --shared-cache": "--target onnxruntime --shared-cache -o {folder}/out.onnx",
    "optimize --verify": "--verify -o {folder}/out.onnx",
}

MEETING = (
    graphs.pins_concatenated,
    graphs.pins_abreast,
    graphs.pins_summed,
    graphs.pins_added,
    graphs.batches_concatenated,
    graphs.batches_summed,
    graphs.batches_added,
    graphs.batches_abreast,
    graphs.doubtful,
    graphs.doubtful_sum,
    graphs.doubtful_lengths,
    graphs.pinned_cache,
)

# For each command, the smaller size of each graph that it runs on.
ROWS = {
    "summary": {
        graphs.decoder: 50,
        graphs.fan: 300,
        graphs.interface: 200,
        graphs.branches: 50,
        graphs.loops: 14,
        graphs.free: 100,
        graphs.multiples: 10,
        graphs.tied: 40,
        graphs.summed: 100,
        graphs.broadcast: 100,
        graphs.data_dependent: 50,
        graphs.filtered: 20,
    },
    "summary --at a..b": {graphs.decoder: 30, graphs.free: 50, graphs.filtered: 10},
    "cost": {graphs.decoder: 50, graphs.free: 100},
    "memory --plan": {graphs.decoder: 50, graphs.fan: 200, graphs.free: 100},
    "fit": {graphs.decoder: 10, graphs.interface: 100},
    "fit --solve": {graphs.decoder: 3, graphs.free: 15},
    "fit --at a..b": {graphs.decoder: 3, graphs.free: 15},
    "show": {graphs.decoder: 30, graphs.free: 200},
    "annotate": {graphs.decoder: 30, graphs.tied: 50},
    "lint": {
        graphs.baked: 4,
        graphs.pinned: 4,
        graphs.widths: 10,
        graphs.batches: 4,
        graphs.multiples: 10,
        **dict.fromkeys(MEETING, 4),
    },
    "lint --fix": {graphs.baked: 3, graphs.pinned: 10, graphs.batches: 4, graphs.pins_concatenated: 4},
    "lint --fix --keep all": {graphs.doubtful: 4, graphs.doubtful_lengths: 4},
    "lint --fix, refused": dict.fromkeys(
        [
            graphs.pins_summed,
            graphs.pins_added,
            graphs.batches_summed,
            graphs.doubtful,
            graphs.pinned_cache,
            graphs.batches_abreast,
        ],
        4,
    ),
    "why": {graphs.chain: 200, graphs.tied: 50},
    "reshape": {graphs.frozen: 4},
    "reshape --rename": {graphs.free: 100},
    "diff": {graphs.decoder: 30, graphs.free: 50, graphs.broadcast: 10},
    "report": {graphs.decoder: 3, graphs.free: 6, graphs.broadcast: 20},
    "check": {graphs.decoder: 10, graphs.free: 50, graphs.tied: 20, graphs.broadcast: 10},
    "compare": {graphs.decoder: 8, graphs.free: 50, graphs.tied: 20},
    "optimize": {graphs.concats: 300, graphs.decoder: 5},
    "optimize --memory": {graphs.encoder: 3, graphs.convolutions: 8},
    "optimize --memory, refused": {graphs.decoder: 3},
    "optimize --target": {graphs.encoder: 3},
    "optimize --last-token": {graphs.decoder: 3},
    "optimize --skip-padding": {graphs.encoder: 3},
    "optimize --quantize": {graphs.encoder: 3},
    "optimize --shared-cache": {graphs.decoder: 3},
    "optimize --verify": {graphs.encoder: 3},
}


def words_for(command, make, count, folder):
    onnx.save(model := make(count), path := f"{folder}/model.onnx")
    arguments = ARGUMENTS.get(command, "")
    symbols = sw.analyze(model).symbols if "{first}" in arguments or "{sizes}" in arguments else ()
    sizes = [f"{name}={SIZES.get(name, 7)}" for name in symbols]
    names = {"first": "".join(symbols[:1]), "sizes": ",".join(sizes), "others": ",".join(sizes[1:]), "folder": folder}
    return [command.split()[0], path, *(word.format(**names).rstrip(",") for word in arguments.split())]


def seconds_of(words, is_refused):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors := io.StringIO()):
        start = time.process_time()
        status = main(words)
        seconds = time.process_time() - start
    has_failed = status > (words[0] == "lint") or "error:" in errors.getvalue()  # lint's 1 says that it found a defect
    if has_failed != is_refused:
        raise RuntimeError(f"{' '.join(words):.200}: {errors.getvalue()}")
    return seconds


def seconds_when_warm(tiny, words, is_refused):
    seconds_of(tiny, is_refused)  # for what a command sets up on first use
    return seconds_of(words, is_refused)


def in_child(function, *arguments):
    """A forked process has the imports, and leaves no answers behind in this one's caches."""
    with multiprocessing.get_context("fork").Pool(1) as child:
        return child.apply(function, arguments)


def least_seconds(command, make, count, rounds):
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        tiny, words = in_child(words_for, command, make, 2, first), in_child(words_for, command, make, count, second)
        return min(in_child(seconds_when_warm, tiny, words, command.endswith("refused")) for _ in range(rounds))


def import_everything():
    """What any command imports on first use, without running one: onnxruntime's threads would not survive a fork."""
    for module in pkgutil.walk_packages(sw.__path__, "shapewise."):
        if not any(word in module.name for word in UNUSED):
            importlib.import_module(module.name)
    importlib.import_module("onnxruntime.quantization")
    gc.freeze()  # or each child would copy all these objects, in its first collection


def print_growth(wanted):
    import_everything()
    print_header("Command", "Graph", "Size", "Seconds", "At ten times the size", "Ratio")
    for command, sizes in ROWS.items():
        for make, size in sizes.items():
            if all(word in f"{command} {TITLES[make]}" for word in wanted):
                small, large = least_seconds(command, make, size, ROUNDS), least_seconds(command, make, 10 * size, 1)
                print_row(command, TITLES[make], f"{size:,}", f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}")


if __name__ == "__main__":
    print_growth(sys.argv[1:])
