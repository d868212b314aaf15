"""The list of passes: what a new one gets for free, and whom verification blames."""

from dataclasses import dataclass

import onnx
import pytest

import shapewise as sw
from shapewise.analysis import lazy
from shapewise.results.pass_report import Report, Section, Tally
from shapewise.rewrite import pipeline
from shapewise.rewrite.request import Done

from support.cli import run
from support.models import model
from support.shared import ROOT

DECODER = ROOT / "examples" / "decoder.onnx"
LOGITS = "(float[b,n,4] x) => (float[b,n,4] y) { a = Identity(x) y = Tanh(a) }"


@pytest.fixture
def passes(monkeypatch):
    monkeypatch.setattr(pipeline, "PASSES", list(pipeline.PASSES))
    return pipeline.PASSES


@dataclass(frozen=True)
class Census(Report):
    nodes: int

    def entries(self, after):
        return {"census": self}

    def sections(self, after):
        yield Section(
            "Census", "so far", [("What", "name"), ("Count", "number")], [("nodes", str(self.nodes))], ["OK."]
        )


def test_a_new_pass_supplies_its_own_json_and_text(passes, tmp_path):
    passes.insert(0, lambda given, request: Done(given, Census(len(given.source.proto.graph.node))))
    passes.append(lambda given, request: Done(given, Tally({"Identity": 2}, {"Mine": "it is shy"})))
    onnx.save(model(LOGITS), path := tmp_path / "m.onnx")
    document = sw.optimize(path).to_dict()
    assert document["census"] == {"nodes": 2}
    assert (document["applied"], document["skipped"]) == ({"Identity": 3}, {"Mine": "it is shy"})
    assert "Census  so far\n  What   Count\n  nodes      2\n  OK.\n" in run("optimize", path).out


def swapping(old, new):
    def swap(given, request):
        proto = onnx.ModelProto()
        proto.CopyFrom(given.source.proto)
        for node in proto.graph.node:
            node.op_type = new if node.op_type == old else node.op_type
        return Done(lazy.with_proto(given, proto))

    swap.__name__ = f"to_{new}"
    return swap


@pytest.mark.parametrize("place", range(1, len(pipeline.PASSES) + 1))
def test_verification_blames_the_wrong_pass_wherever_it_stands(passes, place):
    passes.insert(place, swapping("Tanh", "Sigmoid"))
    with pytest.raises(sw.VerificationError, match=r"The first pass at fault is to_Sigmoid$"):
        sw.optimize(model(LOGITS), fix={"b": 2}, opset=22, last_token=("y", 1), verify=True)


def test_a_fault_that_a_later_pass_undoes_is_not_blamed(passes):
    passes += [swapping("Tanh", "Sin"), swapping("Sin", "Tanh"), swapping("Tanh", "Cos"), swapping("Cos", "Exp")]
    with pytest.raises(sw.VerificationError, match="at fault is to_Cos"):
        sw.optimize(model(LOGITS), verify=True)


def test_a_model_between_passes_is_walked_only_when_asked_and_once(monkeypatch):
    walked, model_of = [], lazy.model_of
    monkeypatch.setattr(lazy, "model_of", lambda source: walked.append(source) or model_of(source))
    result = sw.optimize(model(LOGITS), "Identity", opset=22)
    assert not walked
    result.to_dict()
    assert len(walked) == 1
    sw.optimize(model(LOGITS), opset=22).to_dict()  # reordering walks the result, and leaves it as it is
    assert len(walked) == 2


def test_a_rule_that_hinders_tiling_stays_out_only_where_the_budget_needs_that():
    at = {"batch": 1, "seq": 512, "past": 0}
    roomy, tight = (sw.optimize(DECODER, opset=23, at=at, memory=each, runtime="arena") for each in ("8MiB", "1300KiB"))
    assert (roomy.attention.fused, roomy.skipped) == (2, {})
    assert (tight.attention.fused, list(tight.skipped)) == (0, ["Attention"])
    assert tight.splitting.needed <= 1300 * 1024
