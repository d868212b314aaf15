"""Each real model frozen by onnxslim, given its dimension back, and compared with the original. Needs `bench`.

python benchmarks/reshaping.py [--only batch|length|image] [--keep FOLDER] [NAME...]
"""

import argparse
import contextlib
import io
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from common import SHARED, corpus, print_header, print_row

import shapewise as sw
from shapewise.analysis.followers import followers
from shapewise.runtime.comparison import compare

KINDS = ("batch", "length", "image")
WITHOUT_NOISE = {"piper": {"scales": [0, 1, 0]}}
TOLERANCE = 1e-3
_REMARK = 240  # characters


def varied_symbols(analysis, kind):
    roles = {"batch": ["batch"], "image": ["height", "width"], "length": ["sequence"]}[kind]
    chosen = {name for name, role in analysis.roles.symbols.items() if role in roles}
    chosen |= {name for name, size in followers(analysis.inner).items() if str(size) in chosen}
    return [name for name in analysis.symbols if name in chosen]


def sizes_in(analysis, run):
    pairs = (
        (dim, size) for name in analysis.inputs for dim, size in zip(analysis.shape(name) or (), run["inputs"][name])
    )
    return {str(dim): size for dim, size in pairs if str(dim) in analysis.symbols}


def outputs(path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    session = onnxruntime.InferenceSession(str(path), options)
    return session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})


def verdict(path, feeds, expected):
    try:
        actual = outputs(path, feeds)
    except Exception:
        return "fails"
    return "wrong" if compare(expected, actual, TOLERANCE).difference else "equal"


def with_inputs(model, shapes):
    """All that most tools do."""
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ())):
            setattr(dim, "dim_value" if isinstance(size, int) else "dim_param", size)
    corpus().undeclare(model.graph)
    return model


def freeze(model, shapes, path):
    import onnxslim

    if not path.exists():
        with contextlib.redirect_stdout(io.StringIO()):
            onnx.save(onnxslim.slim(with_inputs(model, shapes)), path)


def trial(name, folder, kind, scratch, kept):
    """Our verdict and that of editing the inputs, or None where the model has no such dimension to freeze."""
    model = corpus().load(name, folder, weights=True)
    analysis, runs = sw.analyze(model), corpus().truth(name, folder)["runs"]
    symbols, recorded = varied_symbols(analysis, kind), [sizes_in(analysis, run) for run in runs]
    if kind == "batch":
        old, run, new = dict.fromkeys(symbols, 1), runs[-1], recorded[-1] | dict.fromkeys(symbols, 3)
    else:
        ranked = sorted(range(len(runs)), key=lambda at: -min([recorded[at][each] for each in symbols], default=0))
        old, run, new = {each: recorded[ranked[0]][each] for each in symbols}, runs[ranked[1]], recorded[ranked[1]]
    try:
        analysis.at(old), (sized := analysis.at(new))
    except sw.ShapeError:
        return None
    if not symbols or old.items() <= new.items():
        return None
    if kind == "batch":
        run = {"inputs": {each: sized.shape(each) for each in sized.inputs}, "values": for_three_rows(run, sized)}
    feeds = corpus().feeds(model, {**run, "values": run["values"] | WITHOUT_NOISE.get(name, {})})
    onnx.save(model, original := scratch / "original.onnx")
    expected, frozen = outputs(original, feeds), kept / f"{name}.{kind}.onnx"
    if kind == "batch" and any(node.op_type == "DynamicQuantizeLinear" for node in model.graph.node):
        rows = [outputs(original, {key: x[at : at + 1] for key, x in feeds.items()}) for at in range(3)]
        expected = list(map(np.concatenate, zip(*rows)))  # in the original, the rows of a batch share one range
    shapes = {
        each: [dim if isinstance(dim, int) else str(dim) for dim in analysis.shape(each)] for each in analysis.inputs
    }
    shapes = {each: dims for each, dims in shapes.items() if set(dims) & set(symbols)}
    freeze(model, {each: [old.get(dim, dim) for dim in dims] for each, dims in shapes.items()}, frozen)
    shapes = {each: [symbols[0] if dim == "state_1" else dim for dim in dims] for each, dims in shapes.items()}
    onnx.save(with_inputs(onnx.load(frozen), shapes), edited := scratch / "edited.onnx")
    try:
        result = sw.reshape(frozen, shapes)
    except sw.ShapeError as error:
        return "refused", verdict(edited, feeds, expected), " ".join(str(error).split())[:_REMARK]
    result.save(ours := scratch / "ours.onnx")
    return verdict(ours, feeds, expected), verdict(edited, feeds, expected), "; ".join(result.reshaping.notes)


def for_three_rows(run, sized):
    return {name: np.resize(value, sized.shape(name)) for name, value in run["values"].items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=KINDS, action="append")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the frozen models, which take long to make")
    parser.add_argument("names", nargs="*", metavar="NAME")
    options = parser.parse_args()
    models = {name: SHARED / part for part in ("corpus", "hard") for name in corpus().names(SHARED / part)}
    for kind in options.only or KINDS:
        print_header(f"Model, {kind}", "shapewise", "Inputs alone", "Remark")
        counts = Counter(), Counter()
        for name in options.names or models:
            with tempfile.TemporaryDirectory() as scratch:
                found = trial(name, models[name], kind, Path(scratch), options.keep or Path(scratch))
            if found:
                print_row(name, *found)
                for count, outcome in zip(counts, found):
                    count[outcome] += 1
        print_row("Total", *(", ".join(f"{n} {what}" for what, n in count.most_common()) for count in counts), "")
        print()


if __name__ == "__main__":
    main()
