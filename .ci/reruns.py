"""A pytest plugin for `.ci/run`: it notes which tests another environment could change.

`--list-reruns FOLDER` writes three lists of tests, which pytest takes as `@FOLDER/NAME`:

| List | Holds |
|---|---|
| `skipped` | Those that skipped for want of a package or a program |
| `kernels` | Enough of the rewriter's tests to give onnxruntime each form of node that any of them gives it |
| `fused` | All of the rewriter's tests that give it a fused kernel, whose faults depend on the inputs too |
"""

import os
from contextlib import suppress
from pathlib import Path

import onnx
import onnxruntime
import pytest
from google.protobuf.message import DecodeError

# Why a test may skip although everything is installed.
SKIPS_BY_CHOICE = ["give --", "root may write", "did not come from a torch module"]
if not Path(os.environ["SHAPEWISE_SHARED"]).exists():
    SKIPS_BY_CHOICE.append("no corpus")
FUSED_IN_ONNX = ("Attention", "RotaryEmbedding")  # all of com.microsoft counts too
# These hold the analysis to the newest kernels, at sizes where older ones crash or err.
NEWEST_KERNELS_ONLY = ("random_graphs", "unpool_odd_size")


def pytest_addoption(parser):
    parser.addoption("--list-reruns", type=Path, help="write the lists of tests to run elsewhere into this folder")
    parser.addoption("--forbid-skips", action="store_true", help="fail where a test skips for want of something")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Adds a skipped file's name to its reason. xdist passes on only the first of several equal reasons."""
    report = yield
    if report.skipped:
        path, line, reason = report.longrepr
        report.longrepr = path, line, f"{reason} ({collector.nodeid})"
    return report


def forms_in(model):
    """Each node as (domain, operator, opset, the names of its attributes, the type of the model's first input)."""
    opsets = {each.domain: each.version for each in model.opset_import}
    dtype = model.graph.input[0].type.tensor_type.elem_type if model.graph.input else 0
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for node in nodes:
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
        names = " ".join(sorted(attribute.name for attribute in node.attribute))
        yield node.domain, node.op_type, opsets.get(node.domain, 0), names, dtype


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Records the forms in each model that a test of the rewriter opens in onnxruntime."""
    if not item.config.getoption("--list-reruns") or not item.nodeid.startswith("tests/rewrite/"):
        return (yield)
    forms, really_open = set(), onnxruntime.InferenceSession.__init__

    def open_and_record(session, model, *arguments, **named):
        really_open(session, model, *arguments, **named)
        data = model if isinstance(model, bytes) else Path(model).read_bytes()
        with suppress(DecodeError):  # it is in onnxruntime's own format
            forms.update(forms_in(onnx.load_from_string(data)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime.InferenceSession, "__init__", open_and_record)
        try:
            return (yield)
        finally:
            item.user_properties.append(("forms", sorted(forms)))


def covering(forms_by_test):
    """A few tests that have all the forms among them. Each is the one that adds the most."""
    chosen, left = [], set().union(*forms_by_test.values())
    while left:
        chosen.append(max(sorted(forms_by_test), key=lambda test: len(forms_by_test[test] & left)))
        left -= forms_by_test[chosen[-1]]
    return chosen


def is_fused(form):
    domain, operator, *_ = form
    return domain == "com.microsoft" or operator in FUSED_IN_ONNX


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):
        return
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = {report.nodeid: report.longrepr[2] for report in reporter.stats.get("skipped", ())}
    wanting = {test: reason for test, reason in skipped.items() if not any(map(reason.__contains__, SKIPS_BY_CHOICE))}
    if wanting and session.config.getoption("--forbid-skips"):
        reporter.write_line("".join(f"\nmissing: {reason}" for reason in sorted(set(wanting.values()))), red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    if folder := session.config.getoption("--list-reruns"):
        forms = {
            report.nodeid: set(map(tuple, dict(report.user_properties).get("forms", ())))
            for report in reporter.stats.get("passed", ())
            if not any(word in report.nodeid for word in NEWEST_KERNELS_ONLY)
        }
        fused = [test for test in forms if any(map(is_fused, forms[test]))]
        for name, tests in {"skipped": wanting, "kernels": covering(forms), "fused": fused}.items():
            (folder / name).write_text("\n".join(sorted(tests)), encoding="utf-8")
