"""shapewise beside its peers: correctness, time and memory. Linux only; needs the `bench` extra.

python benchmarks/speed.py [NAME...]
"""

import contextlib
import io
import json
import logging
import subprocess
import sys
import time
import warnings

import onnx
from common import corpus, geometric_mean, print_header, print_row, reset_high_water, resident

SHAPE_TOOLS = ("shapewise", "onnx", "onnx, schemas loaded", "symbolic_shape_infer", "onnx-shape-inference")
COST_TOOLS = ("shapewise summary", "onnx-tool", "onnxsim")
REPEATS = 3
SLOW_SECONDS = 1  # a call that takes longer is not repeated


def first_call(tool, name, weights):
    """Runs in a new process. The imports and the loading come first, and are not timed."""
    truth = corpus().truth(name)
    run = next(run for run in truth["runs"] if all(map(all, run["inputs"].values())))
    model = corpus().load(name, weights=weights == "weights")
    corpus().undeclare(model.graph)
    call, judge = shape_tool(tool, truth) if tool in SHAPE_TOOLS else cost_tool(tool, model, run)
    before = reset_high_water()
    start = time.perf_counter()
    result = call(model)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "bytes": resident("VmHWM") - before, **judge(result)}


def shape_tool(tool, truth):
    if tool == "shapewise":
        import shapewise.api.analysis  # noqa: F401
    if tool == "onnx, schemas loaded":
        onnx.defs.get_schema("Add")
    known_as = {"symbolic_shape_infer": "ort", "onnx-shape-inference": "osi"}

    def judge(annotated):
        score = corpus().score(annotated, truth)
        solved = not score.wrong and not score.open and score.unknowns <= truth["unknowns"]
        return {"right": solved, "wrong": len(score.wrong)}

    return corpus().tool(known_as.get(tool, tool.partition(",")[0])), judge


def cost_tool(tool, model, run):
    """Each is right where its macs equal torch's count. onnx-tool needs sizes, and adds biases and the like."""
    sizes = corpus().input_sizes(model, run)

    def verdict(macs):
        return {"right": macs == run["macs"]} if "macs" in run else {}

    if tool == "onnxsim":
        from onnxsim.model_info import ModelInfo

        return lambda model: ModelInfo(model).macs, lambda macs: verdict(corpus().evaluate(str(macs), sizes))
    if tool == "onnx-tool":
        import onnx_tool

        feeds = corpus().feeds(model, run)

        def profile(model):
            graph = onnx_tool.Model(model).graph
            graph.graph_reorder_nodes()
            graph.shape_infer(feeds)
            graph.profile()
            return graph.macs[0]

        return profile, verdict
    from shapewise import analyze

    def totals(a):
        return a.macs, a.flops, a.traffic, a.parameters, a.weight_bytes, a.peak_memory

    def summary(model):
        analysis = analyze(model)
        totals(analysis), analysis.requirements
        return analysis

    def judge(analysis):
        given = {k: v for k, v in corpus().input_sizes(analysis.annotated(), run).items() if k in analysis.symbols}
        start = time.perf_counter()
        macs, *_ = totals(analysis.at(given))
        return {"at_seconds": time.perf_counter() - start, **verdict(macs)}

    return summary, judge


def measured(tool, name, weights="bare"):
    """The quickest of a few first calls, or None where the tool fails. It gets weights only if it fails without."""
    results = []
    while len(results) < REPEATS and all(result["seconds"] < SLOW_SECONDS for result in results):
        done = subprocess.run(
            [sys.executable, __file__, "--child", tool, name, weights], capture_output=True, check=False
        )
        if done.returncode:
            return measured(tool, name, "weights") if weights == "bare" else None
        results.append(json.loads(done.stdout.splitlines()[-1]))
    return min(results, key=lambda result: result["seconds"])


def print_summary(results, tools, reference):
    print_header("Tool", "Finishes", "Right", "Wrong tensors", "Time, ms", "Against shapewise", "Memory, MiB")
    for tool in tools:
        done = {name: result for name, result in results[tool].items() if result}
        judged = [result["right"] for result in done.values() if "right" in result]
        print_row(
            tool,
            f"{len(done)} of {len(results[tool])}",
            f"{sum(judged)} of {len(judged)}",
            sum(result["wrong"] for result in done.values()) if tool in SHAPE_TOOLS else "",
            f"{1000 * geometric_mean(result['seconds'] for result in done.values()):,.0f}",
            f"{geometric_mean(result['seconds'] / reference[name]['seconds'] for name, result in done.items()):.2f}",
            f"{geometric_mean(max(result['bytes'], 2**20) for result in done.values()) / 2**20:,.0f}",
        )
    print()


def main(names):
    tools = (*SHAPE_TOOLS, *COST_TOOLS)
    results = {tool: {} for tool in tools}
    print_header("First call, ms", *tools)
    for name in names:
        row = [results[tool].setdefault(name, measured(tool, name)) for tool in tools]
        print_row(name, *(f"{1000 * result['seconds']:,.0f}" if result else "fails" for result in row))
    print()
    ours, summaries = results["shapewise"], results["shapewise summary"]
    print_summary(results, SHAPE_TOOLS, ours)
    print_summary(results, COST_TOOLS, summaries)
    for title, key in (("The summary", "seconds"), ("at() and its totals", "at_seconds")):
        ratio = geometric_mean(summaries[name][key] / ours[name]["seconds"] for name in names)
        print(f"{title}: {ratio:.2f} times the analysis")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        logging.disable()
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            figures = first_call(*sys.argv[2:])
        print(json.dumps(figures, default=bool))
    else:
        main(sys.argv[1:] or corpus().names())
