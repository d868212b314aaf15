"""What a runtime takes, and the plan that it is given."""

import json
import shutil
import subprocess
import sys

import onnx
import pytest

import shapewise as sw

from support.attention import Spec
from support.cli import refusal, run, run_json, saved
from support.models import model

MIB = 2**20
CHAIN = "(float[n,256] x) => (y) { a = Exp(x) b = Relu(a) c = Softmax(b) y = ReduceSum(c) }"


def test_without_overwriting_each_output_has_its_own_place():
    sized = sw.analyze(model(CHAIN)).at(n=1)
    assert (sized.peak_memory, sized.without_overwriting().peak_memory) == (2048 + 4, 3072)
    assert sized.plan().tensors["b"].shares == "a" and sized.without_overwriting().plan().tensors["b"].shares is None


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_measured_rise_lies_in_the_range(tmp_path):
    found = run_json("check", saved(tmp_path, CHAIN), "--at", "n=32768", "--memory")
    assert 64 * MIB <= found["measured"]["rise"] <= found["estimated"]["rise_high"]
    assert "still free: n" in refusal("check", tmp_path / "model.onnx", "--memory")


def test_fit_goes_by_the_runtime_the_headroom_and_the_weights(tmp_path):
    text = "(float[n,256] x) => (y) <float[256] w = {" + ",".join("1" * 256) + "}> { y = Mul(x, w) }"
    a = sw.analyze(model(text))  # a row takes 2 KiB, and the weights 1 KiB
    assert [
        a.fit("100KiB", runtime="arena", **each).largest
        for each in ({}, {"weights": False}, {"headroom": "10%"}, {"headroom": 0.5})
    ] == [49, 50, 44, 24]
    assert a.at(n=16384).fit("40MiB", runtime="arena").fits and not a.at(n=16384).fit("40MiB").fits
    assert "is not a share" in refusal("fit", saved(tmp_path, text), "--memory", "1MiB", "--headroom", "10")
    shown = run("fit", tmp_path / "model.onnx", "--memory", "1GiB", "--runtime", "onnxruntime").out
    assert "outputs are released before the next" in " ".join(shown.split())  # the output is all that a run makes


def test_what_is_live_is_grouped_by_kind():
    use = sw.analyze(Spec(kind="cache").model()).at(batch=1, seq=64, past=64).memory()
    by_kind = {row.kind: (row.count, row.nbytes) for row in use.groups if row.kind}
    assert by_kind == {"scores": (1, 4 * 4 * 64 * 128), "cache": (4, 4 * 2 * 4 * 8 * (64 + 128))}


def test_a_plan_keeps_apart_the_tensors_whose_lifetimes_meet(tmp_path):
    plan = (
        sw.optimize(Spec().model(), at={"batch": 1, "seq": 64}, memory="64KiB", runtime="arena")
        .after.at(batch=1, seq=64)
        .plan()
    )
    assert any("/body" in name for name in plan.order)

    def home(name):
        return name if (shared := plan.tensors[name].shares) is None else home(shared)

    for one, a in plan.tensors.items():
        assert 0 <= a.first <= a.last < len(plan.order)
        for other, b in plan.tensors.items():
            if home(one) != home(other) and a.first <= b.first <= a.last:
                low, high = sorted((one, other), key=plan.offsets.get)
                assert plan.offsets[low] + plan.nbytes[low] <= plan.offsets[high]
    plan.save(tmp_path / "plan.json")
    assert sw.Plan.load(tmp_path / "plan.json") == plan


PROGRAM = r"""
#include <stdio.h>
#include "2 my-plan.h"
int main(void) {
    printf("%u %d %s\n", PLAN_2_MY_PLAN_ARENA_SIZE, PLAN_2_MY_PLAN_STEP_COUNT, plan_2_my_plan_steps[0]);
    for (const plan_2_my_plan_tensor *t = plan_2_my_plan_tensors; t->name; t++)
        printf("%s|%zu|%d|%d|%d|%d|%d\n", t->name, t->nbytes, t->dtype, (int)t->shape[1], t->first, t->last, t->shares);
    return 0;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_header_compiles_and_keeps_names_as_text(tmp_path):
    proto, odd = model("(float[n,16] x) => (y) { a = Exp(x) y = Neg(a) }"), 'é"); */ ??/ \\0'
    proto.graph.node[0].output[0] = proto.graph.node[1].input[0] = odd
    onnx.save(proto, tmp_path / "m.onnx")
    assert run("memory", tmp_path / "m.onnx", "--at", "n=1", "--header", tmp_path / "2 my-plan.h").status == 0
    (tmp_path / "main.c").write_text(PROGRAM, encoding="utf-8")
    subprocess.run(["cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "main.c"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "a.out"], capture_output=True, check=True).stdout.decode().splitlines()
    assert printed == [f"128 2 {odd}", "x|64|1|16|0|1|-1", f"{odd}|64|1|16|0|1|-1", "y|64|1|16|1|1|1"]
    assert "m.onnx" in refusal("memory", tmp_path / "m.onnx", "--at", "n=1", "--header", tmp_path / "m.onnx")


def test_a_plan_without_types_has_no_header(tmp_path):
    old = {"format_version": 1, "size": 4, "lower_bound": 4, "alignment": 1, "offsets": {"x": 0}, "nbytes": {"x": 4}}
    (tmp_path / "old.json").write_text(json.dumps(old), encoding="utf-8")
    with pytest.raises(sw.UsageError, match="without the types"):
        sw.Plan.load(tmp_path / "old.json").save_header(tmp_path / "plan.h")
