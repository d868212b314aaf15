"""One symbolic analysis of a random graph, held against onnxruntime at several sizes."""

import re

import numpy as np
import onnx

import shapewise as sw
from shapewise.dims import symbols_of

from support.runtime import evaluate, is_refusal, session

# onnxruntime's refusals that come from its own limits, and not from shapes that do not fit.
_KERNEL_LIMITS = re.compile(
    "only supports|not supported"
    "|Unexpected mode of 3"  # Pad cannot wrap an empty tensor
    "|padding values must be non-negative"  # a pool with SAME padding and a stride longer than its kernel
    "|The output OrtValue provided"  # in a subgraph, where ONNX's inference and the kernel disagree
)
# Our refusals where an empty input takes a kernel past its checks, to a result that the operator does not define.
_UNDEFINED_RESULTS = re.compile(r"\((Concat\w*|Resize)\) cannot run on [^:]*\b0[,\]]")
_CRASH_WHEN_EMPTY = ("ConvTranspose", "Einsum", "InstanceNormalization")


def trial_sizes(graph):
    """Beside the sizes at which it was built: all ones, and changes to one symbol or to all."""
    rng, home = np.random.default_rng(len(graph.model.graph.node)), graph.sizes
    names = list(home)
    trials = [home, dict.fromkeys(names, 1)]
    trials += [{**home, names[rng.integers(len(names))]: size} for size in (0, 1, 2, 3, 7)]
    trials += [{name: int(rng.integers(1, 10)) for name in names} for _ in range(3)]
    return [sizes for at, sizes in enumerate(trials) if sizes not in trials[:at]][1:]


class Trial:
    def __init__(self, graph):
        self.graph, self.analysis, self.runner = graph, sw.analyze(graph.model), session(graph.model)
        self.guards = [
            (_session_before(graph.model, at), node.input)
            for at, node in enumerate(graph.model.graph.node)
            if node.op_type in _CRASH_WHEN_EMPTY
        ]

    def may_crash(self, sizes):
        """Whether a kernel that cannot take an empty input would get one."""
        feeds = self.graph.feeds(sizes)
        for runner, inputs in self.guards:
            try:
                known = feeds | (_tensors(runner, feeds) if runner else {})
            except Exception as error:
                if not is_refusal(error):
                    raise
                return True
            if any(name in known and not known[name].size for name in inputs):
                return True
        return False

    def is_refused_loudly(self, sizes):
        """Whether the sizes break a requirement, other than by making a tensor empty."""
        try:
            self.analysis.at(sizes)
        except sw.ShapeError as error:
            return all(sizes.values()) and not re.search(r"[\[,]0[,\]]", str(error)) and not self.analysis.unknowns
        return False

    def check(self, sizes):
        """Fail on any disagreement, and say whether there were tensors to compare."""
        if self.may_crash(sizes):
            return False
        feeds = self.graph.feeds(sizes)
        try:
            tensors = _tensors(self.runner, feeds)
        except Exception as error:
            if not is_refusal(error):
                raise
            assert _KERNEL_LIMITS.search(str(error)) or not _promises_to_run(self.analysis, sizes), f"{sizes}: {error}"
            return False
        try:
            sized = self.analysis.at(sizes)
        except sw.ShapeError as error:
            if _UNDEFINED_RESULTS.search(str(error)):
                return False
            raise
        if any(map(_UNDEFINED_RESULTS.search, sized.assumptions)):  # the same refusal, inside a branch
            return False
        _compare(sized, {}, tensors)
        if all(sizes.values()):  # formulas are for sizes of at least 1
            _compare(self.analysis, sizes, tensors)
        return True


def _session_before(model, node_index):
    start = onnx.ModelProto()
    start.CopyFrom(model)
    del start.graph.node[node_index:]
    return session(start) if node_index else None


def _tensors(runner, feeds):
    return {out.name: x for out, x in zip(runner.get_outputs(), runner.run(None, feeds)) if isinstance(x, np.ndarray)}


def _promises_to_run(analysis, sizes):
    try:
        sized = analysis.at(sizes)
    except sw.ShapeError:
        return False
    rests_on_data = any("branch" in text or "unknown sizes" in text for text in sized.assumptions)
    facts = [sized.inner.fact(name) for node in sized.nodes for name in node.outputs]
    indexes_by_data = any(x.dtype == onnx.TensorProto.INT64 and x.dims == (1,) and x.item is None for x in facts)
    return not (sized.unknowns or sized.gaps or sized.requirements or rests_on_data or indexes_by_data)


def _compare(analysis, sizes, tensors):
    """Whatever we say must be so. An unknown takes its size from the first axis that shows it."""
    sizes, bounds = dict(sizes), {unknown.name: unknown.bound for unknown in analysis.unknowns}

    def known(size):
        return size is not None and symbols_of(size) <= sizes.keys()

    for name, array in tensors.items():
        shape, where = analysis.shape(name), f"{name} is {analysis.inner.fact(name)}, at {sizes} really {array.shape}"
        assert analysis.dtype(name) in (0, onnx.helper.np_dtype_to_tensor_dtype(array.dtype)), where
        if shape is None:
            assert analysis.gaps or analysis.unknowns, where
            continue
        assert len(shape) == array.ndim, where
        for size, real in zip(shape, array.shape):
            if str(size) in bounds and not known(size):
                assert not known(bound := bounds[str(size)]) or real <= evaluate(bound, sizes), where
                sizes[str(size)] = real
            assert not known(size) or evaluate(size, sizes) == real, where
        fact = analysis.inner.fact(name)
        columns = zip(fact.columns, np.moveaxis(array, -1, 0)) if fact.columns else ()
        for span, part in [(fact.span, array), *columns]:
            if span and part.size and all(map(known, span)):
                assert [evaluate(end, sizes) for end in span] == [part.min(), part.max()], f"{where}, within {span}"
        for ours, real in zip(fact.values or (), array.flat):
            if isinstance(ours, float):
                outcomes = getattr(ours, "outcomes", [ours])  # a value that passed through float16 has several
                assert np.isclose(outcomes, float(real), equal_nan=True).any(), (
                    f"{where}, holding {real} and not {ours}"
                )
            elif isinstance(ours, int | sw.Dim) and known(ours):
                assert evaluate(ours, sizes) == real, f"{where}, holding {real} and not {ours}"
