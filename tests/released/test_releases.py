"""Each folder here holds what one release offered and wrote. Later code must honour all of it."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import shapewise as sw

from support import interface

pytestmark = pytest.mark.parametrize(
    "release", [path.parent for path in Path(__file__).parent.glob("*/words.json")], ids=lambda path: path.name
)
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
REMOVED = {"shapewise.Edit.maker", "shapewise.Edit.is_private"}  # on purpose: the changelog has the upgrade step


def accepts_the_same_calls(old, new):
    """Old parameters keep their names, places and defaults, and new ones may be left out."""
    now = {name: (at, kind, default) for at, (name, kind, default) in enumerate(new)}
    for at, (name, kind, default) in enumerate(old):
        if name not in now or now[name][1] != kind or (kind in POSITIONAL and now[name][0] != at):
            return False
        if default not in (None, now.pop(name)[2]):
            return False
    return all(default is not None or kind.startswith("VAR_") for _, kind, default in now.values())


def test_public_names_take_the_same_calls(release):
    released, current = json.loads((release / "callables.json").read_text()), interface.callables()
    assert released.keys() - current.keys() == released.keys() & REMOVED
    kept = {name: old for name, old in released.items() if old and name not in REMOVED}
    assert [name for name, old in kept.items() if not accepts_the_same_calls(old, current[name])] == []
    assert not accepts_the_same_calls(released["shapewise.optimize"], current["shapewise.analyze"])


def test_flags_keys_and_rule_names_remain(release):
    released, current = json.loads((release / "words.json").read_text()), interface.words()
    assert {kind: lost for kind, words in released.items() if (lost := set(words) - set(current[kind]))} == {}


def test_an_annotated_model_opens_whole(release):
    stored, analysis = onnx.load(release / "annotated.onnx"), sw.analyze(release / "annotated.onnx")
    assert analysis.conflicts == ()
    assert interface.listed(stored) == (release / "annotated.txt").read_text()
    assert analysis.annotated(tags=True, reuse=True, cost=True).graph == stored.graph


def test_a_plan_opens_whole(release):
    assert sw.Plan.load(release / "plan.json").to_dict() == json.loads((release / "plan.json").read_text())


def test_a_pickled_dim_opens_whole(release):
    assert pickle.loads((release / "dim.pickle").read_bytes()) is sw.Dim(interface.FORMULA)


def test_a_pickled_unknown_keeps_its_bounds(release):
    count = pickle.loads((release / "unknown.pickle").read_bytes())
    assert 0 <= count <= 3 * sw.Dim("n")
    with pytest.raises(sw.UndecidedError):
        assert count >= 1


def test_a_pickle_opens_before_shapewise_is_imported(release):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).at(a=3, b=1, c=5))"
    pickled = (release / "dim.pickle").read_bytes()
    printed = subprocess.run([sys.executable, "-c", program], input=pickled, capture_output=True, check=True).stdout
    assert int(printed) == 3 * 2 - 3 + 7
