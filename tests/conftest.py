import os
import tempfile

import pytest

from shapewise.infer import walk
from shapewise.io import trace_cache
from shapewise.io.trace_cache.store import user_store
from shapewise.rewrite.engine import driver

_CACHE_HOMES = ("XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA")  # as platformdirs reads them


def pytest_configure(config):
    """Tests trace afresh, unless they ask for `trace_folder`. Their child processes get a temporary cache folder."""
    trace_cache.is_on.set(False)
    if not hasattr(config, "workerinput"):  # xdist's workers inherit it
        folder = tempfile.TemporaryDirectory(prefix="shapewise-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ.update(dict.fromkeys(_CACHE_HOMES, folder.name))


@pytest.fixture
def trace_folder(tmp_path, monkeypatch):
    """Turns the trace cache on, in an empty folder."""
    for name in _CACHE_HOMES:
        monkeypatch.setenv(name, str(tmp_path / "home"))
    token = trace_cache.is_on.set(True)
    yield user_store().folder
    trace_cache.is_on.reset(token)


@pytest.fixture(autouse=True)
def mistakes_in_operator_rules_raise(request, monkeypatch):
    """For users, a Python error in a rule makes its node a gap. Only a test of a malformed node may rely on that."""
    if request.node.get_closest_marker("malformed") is None:
        monkeypatch.setattr(walk, "_MALFORMED", ())


@pytest.fixture(autouse=True)
def faults_of_built_in_rewrite_rules_raise(monkeypatch):
    """For users, a built-in rule that is wrong, raises or never settles is only skipped."""
    monkeypatch.setattr(driver, "_FORGIVES_BUILT_IN", False)


def pytest_addoption(parser):
    parser.addoption("--graphs", type=int, default=0, help="how many random graphs the optimiser's long run takes")


@pytest.fixture(params=[0, 1])
def long_run_seeds(request):
    """Every other seed of a long run, so that two workers share it."""
    if not (count := request.config.getoption("--graphs")):
        pytest.skip("give --graphs for a long run")
    return range(1000 + request.param, 1000 + count, 2)


@pytest.fixture
def in_process(monkeypatch):
    """For models that crash no release. An older onnxruntime would get a new process for every session."""
    monkeypatch.setattr("shapewise.runtime.session._is_sturdy_release", lambda: True)
