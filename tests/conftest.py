import pytest

from shapewise.infer import walk


@pytest.fixture(autouse=True)
def mistakes_in_operator_rules_raise(request, monkeypatch):
    """For users, a Python error in a rule makes its node a gap. Only a test of a malformed node may rely on that."""
    if request.node.get_closest_marker("malformed") is None:
        monkeypatch.setattr(walk, "_MALFORMED", ())


def pytest_addoption(parser):
    parser.addoption("--graphs", type=int, default=0, help="how many random graphs the optimiser's long run takes")
