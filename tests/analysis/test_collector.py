"""An analysis leaves Python's cycle collector as it found it."""

import gc

import pytest

import shapewise as sw
from shapewise.collector import collector_paused

from support.models import model


@pytest.mark.parametrize("is_on", [True, False])
def test_after_an_answer_and_after_a_refusal(is_on, request):
    request.addfinalizer(gc.enable)
    gc.enable() if is_on else gc.disable()
    sw.analyze(model("(float[n] x) => (y) { y = Relu(x) }"))
    assert gc.isenabled() == is_on
    with pytest.raises(sw.ShapeError):
        sw.analyze(model("(float[2] x, float[3] z) => (y) { y = Add(x, z) }"))
    assert gc.isenabled() == is_on


def test_a_pause_that_begins_as_another_thread_ends_its_own(monkeypatch, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", lambda: gc.enable())  # it was off when asked, and is on a moment later
        with collector_paused():
            pass
    assert gc.isenabled()
