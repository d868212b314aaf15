"""Plants a fault at random nodes of real models, and counts how often `compare` finds it.

    python benchmarks/planted_faults.py [--faults 2] [--seed 0] [--forms kept,renamed,optimised] [MODEL ...]

A model is a name in the corpus, or a path. B is the faulty model with its names kept, with every name replaced, or
after `optimize` for onnxruntime. A fault that leaves the outputs as they were is drawn again.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from common import print_header, print_row, save_model
from onnx import helper, numpy_helper

import shapewise as sw
from shapewise.graph.dtypes import FLOAT, FLOAT16
from shapewise.runtime.stand_ins import copy_of, graphs_in

MODELS = (
    *("clip_optimum", "detr_optimum", "gemma3_optimum", "qwen3moe_optimum", "magika", "unet_script", "gemma3_fp16"),
    *("minilm_fused", "minilm", "sd_unet", "resnet50_script"),
)
FORMS = ("kept", "renamed", "optimised")
OTHER_OPERATOR = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Add",
    "Div": "Mul",
    "Relu": "Abs",
    "Sigmoid": "Tanh",
    "Erf": "Tanh",
}
TRIES = 4  # for each fault that is wanted


def planted(model, at, dtype, rng):
    """A copy in which node `at` gives a wrong first output, under the same name, and what was done."""
    faulty = copy_of(model)
    graph, node = faulty.graph, faulty.graph.node[at]
    weights = [each for each in graph.initializer if each.name in node.input and each.data_type == dtype and each.dims]
    kinds = ["scaled", "shifted", "negated", *["weight"] * 2 * bool(weights)]
    kind = rng.choice(kinds + ["operator"] * 2 * (node.op_type in OTHER_OPERATOR))
    number = helper.tensor_dtype_to_np_dtype(dtype).type
    if kind == "operator":
        node.op_type = OTHER_OPERATOR[node.op_type]
    elif kind == "weight":
        values = numpy_helper.to_array(weights[0])
        noise = np.random.default_rng(0).normal(1, 0.2, values.shape)
        graph.initializer.append(numpy_helper.from_array(np.abs(noise).astype(number) * values, "wrong"))
        node.input[list(node.input).index(weights[0].name)] = "wrong"
    else:
        op_type, value = {"scaled": ("Mul", 1.1), "shifted": ("Add", 0.1), "negated": ("Mul", -1)}[kind]
        constant = helper.make_node("Constant", [], ["wrong"], value=numpy_helper.from_array(np.array(value, number)))
        graph.node.insert(at + 1, helper.make_node(op_type, ["right", "wrong"], [node.output[0]]))
        graph.node.insert(at + 1, constant)
        node.output[0] = "right"
    return faulty, kind


def renamed(model):
    """With no name left, not even an input's."""
    names = {"": ""}
    for graph in graphs_in(model.graph):
        for each in (*graph.input, *graph.initializer, *graph.value_info, *graph.output):
            each.name = names.setdefault(each.name, f"t{len(names)}")
        for node in graph.node:
            node.name = ""
            for listed in node.input, node.output:
                listed[:] = [names.setdefault(name, f"t{len(names)}") for name in listed]
    return model


def outcome(model, at, found, in_both):
    """`in_both` are the names that B has too. Without names, that is known only of the tensors that B may keep."""
    if found in model.graph.node[at].output:
        return "node"
    frontier, passed = set(), set(model.graph.node[at].output)
    for node in model.graph.node[at + 1 :]:
        if not passed.isdisjoint(node.input):
            for name in node.output:
                frontier.add(name)
                if name not in in_both:
                    passed.add(name)
    return "next" if found in frontier else "missed"


def trials(path, form, count, rng):
    model, analysis = onnx.load(path), sw.analyze(path)
    nodes = [at for at, node in enumerate(model.graph.node) if analysis.inner.dtype(node.output[0]) in (FLOAT, FLOAT16)]
    for at in rng.sample(nodes, min(len(nodes), TRIES * count)):
        node = model.graph.node[at]
        faulty, kind = planted(model, at, analysis.inner.dtype(node.output[0]), rng)
        if form == "optimised":
            try:
                faulty = sw.optimize(faulty, target="onnxruntime").model
            except sw.ShapeError:  # the fault has spoilt a size
                continue
        in_both = {name for each in faulty.graph.node for name in each.output}
        start = time.perf_counter()
        result = sw.compare(analysis, renamed(faulty) if form == "renamed" else faulty)
        if result.passed:
            yield "harmless", 0
            continue
        found = result.first_difference.tensor
        if (verdict := outcome(model, at, found, in_both)) == "missed":
            print(f"  {form}: node {at}, {node.op_type} {node.output[0]}, {kind}, but found {found}", flush=True)
        yield verdict, time.perf_counter() - start
        if not (count := count - 1):
            return


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--faults", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--forms", default=",".join(FORMS))
    options = parser.parse_args()
    forms, totals = options.forms.split(","), Counter()
    print_header("Model", "Equal forms pass", *(f"{form}: node, next, missed" for form in forms), "Median seconds")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            if not (path := Path(name)).exists():
                save_model(name, path := Path(folder, "model.onnx"))
            equals = renamed(onnx.load(path)), sw.optimize(path, target="onnxruntime")
            passes, cells, times = all(sw.compare(path, each).passed for each in equals), [], []
            for form in forms:
                found = list(
                    trials(path, form, options.faults, random.Random(f"{options.seed}{Path(name).stem}{form}"))
                )
                counts = Counter(verdict for verdict, _ in found)
                totals.update((form, verdict) for verdict, _ in found)
                cells.append(f"{counts['node']}, {counts['next']}, {counts['missed']}")
                times += [seconds for _, seconds in found if seconds]
        print_row(Path(name).stem, "yes" if passes else "NO", *cells, f"{np.median(times or [0]):.1f}")
    sums = (", ".join(str(totals[form, verdict]) for verdict in ("node", "next", "missed")) for form in forms)
    print_row("All", "", *sums, "")
    print(f"\n{sum(totals[form, 'harmless'] for form in forms)} more faults left the outputs within the tolerance.")


if __name__ == "__main__":
    main()
