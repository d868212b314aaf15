"""The optimiser beside its peers, and whether its models still give the same outputs. Needs the `bench` extra.

python benchmarks/optimizer.py [--only nodes|equality|latency] [NAME...]
"""

import argparse
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

import onnx
import onnxruntime
from common import SHARED, corpus, geometric_mean, print_header, print_row
from optimizer_time import seconds

import shapewise as sw
from shapewise.runtime.comparison import compare

PEERS = ("onnxslim", "onnxsim", "onnxscript")
HEADLINE = ("minilm", "gpt2_script", "llama_script", "t5_script", "swin_script")
WITHOUT_NOISE = {"piper": {"scales": [0, 1, 0]}}
QUANTISED_TOLERANCE = 1e-2  # one rounding that falls the other way is a whole step
LATENCY_SECONDS, LEAST_ROUNDS = 3, 7
PROBES = 32
MIB = 2**20


def count_nodes(graph):
    bodies = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    return sum(node.op_type != "Constant" for node in graph.node) + sum(map(count_nodes, bodies))


def nodes_left(tool, source, target):
    """None where the tool fails."""
    return count_nodes(onnx.load(target).graph) if seconds(tool, source, target)[0] < math.inf else None


def shown(number):
    return "fails" if number is None else f"{number:,}"


def nodes_row(model, source, target, runs):
    left = {tool: nodes_left(tool, source, target) for tool in (*PEERS, "shapewise")}
    original, ours = count_nodes(model.graph), left["shapewise"]
    best = min(left[tool] or original for tool in PEERS)
    sizes = (f"{path.stat().st_size / MIB:.1f}" for path in (source, target))
    return [shown(original), *map(shown, left.values()), *sizes], ours and ours / best


def session(path, level=onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level, options.intra_op_num_threads = level, 4, 1
    return onnxruntime.InferenceSession(str(path), options)


def checker_status(path):
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError:
        return "fails"
    return "passes"


def add_probes(*paths):
    """Make outputs of some tensors that both models have: random weights can wash the input out on its way."""
    models = [onnx.load(path) for path in paths]
    old, new = ([node.output[0] for node in each.graph.node if node.op_type != "Constant"] for each in models)
    kept = set(old) - {value.name for value in models[0].graph.output}
    shared = [name for name in new if name in kept]
    for model, path in zip(models, paths):
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in shared[:: len(shared) // PROBES + 1])
        onnx.save(model, path)


def equality_row(model, source, target, runs):
    """The control gives the optimised model other inputs, on which the same comparison must fail."""
    statuses = [checker_status(path) for path in (source, target)]
    add_probes(source, target)
    before, after = session(source), session(target)
    quantised = any(node.op_type.endswith("QuantizeLinear") for node in model.graph.node)
    tolerance = QUANTISED_TOLERANCE if quantised else 0
    same, controls = [], []
    for run in runs:
        feeds, others = (corpus().feeds(model, run, seed) for seed in (0, 1))
        expected = before.run(None, feeds)
        same.append(compare(expected, after.run(None, feeds), tolerance))
        controls.append(compare(expected, after.run(None, others), tolerance))
    agreed, noticed = sum(not each.difference for each in same), sum(bool(each.difference) for each in controls)
    cells = [*statuses, f"{agreed}/{len(runs)}", f"{max(each.error for each in same):.0e}", f"{noticed}/{len(runs)}"]
    return cells, agreed == len(runs) and statuses != ["passes", "fails"]


def latency_row(model, source, target, runs):
    """At the largest recorded size. The two take turns, so that a drift of the machine meets both."""
    feeds = max((corpus().feeds(model, run) for run in runs), key=lambda made: sum(x.size for x in made.values()))
    cells, levels = [], onnxruntime.GraphOptimizationLevel
    for level in (levels.ORT_DISABLE_ALL, levels.ORT_ENABLE_ALL):
        times = {session(path, level): [] for path in (source, target)}
        end, rounds = time.perf_counter() + LATENCY_SECONDS, 0
        while (rounds := rounds + 1) <= LEAST_ROUNDS or time.perf_counter() < end:
            for runner, taken in times.items():
                start = time.perf_counter()
                runner.run(None, feeds)
                taken.append(time.perf_counter() - start)
        old, new = (1000 * statistics.median(taken[1:]) for taken in times.values())
        cells += [f"{old:.2f}", f"{new:.2f}", f"{new / old:.2f}"]
    return cells, new / old


TABLES = {
    "nodes": (nodes_row, ["Original", *PEERS, "shapewise", "MiB before", "MiB after"]),
    "equality": (equality_row, ["Checker before", "After", "Same results", "Greatest error", "Control differs"]),
    "latency": (latency_row, ["Unoptimised session, ms", "After", "Ratio", "Default session, ms", "After", "Ratio"]),
}


def print_table(table, folders, scratch):
    row, titles = TABLES[table]
    source, target, outcomes = scratch / "original.onnx", scratch / "optimised.onnx", {}
    print_header("Model", *titles)
    for name, folder in folders.items():
        onnx.save(model := corpus().load(name, folder, weights=True), source)
        if table != "nodes":
            sw.optimize(source).save(target)
        runs = corpus().truth(name, folder)["runs"]
        runs = [{**run, "values": run["values"] | WITHOUT_NOISE.get(name, {})} for run in runs]
        cells, outcomes[name] = row(model, source, target, runs)
        print_row(name, *cells)
    print()
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TABLES, action="append")
    parser.add_argument("names", nargs="*", metavar="NAME")
    options, status = parser.parse_args(), 0
    everything = {name: SHARED / part for part in ("corpus", "cases") for name in corpus().names(SHARED / part)}
    if unknown := set(options.names) - set(everything):
        parser.error(f"no such model: {', '.join(unknown)}")
    for table in options.only or TABLES:
        usual = [name for name, folder in everything.items() if table == "equality" or folder.name == "corpus"]
        with tempfile.TemporaryDirectory() as scratch:
            outcomes = print_table(table, {name: everything[name] for name in options.names or usual}, Path(scratch))
        if table == "nodes" and all(map(outcomes.get, HEADLINE)):
            mean = geometric_mean(outcomes[name] for name in HEADLINE)
            print(f"Against the best peer on {', '.join(HEADLINE)}: {1 - mean:.1%} fewer nodes\n")
        if table == "equality" and not all(outcomes.values()):
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
