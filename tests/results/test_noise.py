"""The statistic of `bench`, on made-up times."""

from math import exp, inf, sqrt

import numpy as np
import pytest

from shapewise.results.bench.noise import Speedup, Timing
from shapewise.runtime import runner

TRIALS = 1000


def made_up(rng, ratio=1.0, sessions=6, runs=8, *, jitter=0.05, luck=0.0, drift=0.0, stalls=0.0, first=0.0):
    """`luck` stays with a session, `drift` meets both models, and `first` slows the one that was loaded first."""
    logs = rng.normal(0, jitter, (2, sessions, runs)) + rng.normal(0, luck, (2, sessions, 1))
    logs += rng.normal(0, drift, sessions * runs).cumsum().reshape(sessions, runs)
    logs += (rng.random(logs.shape) < stalls) * rng.exponential(1, logs.shape)
    logs[0, 0::2] += first
    logs[1, 1::2] += first
    return (ratio * np.exp(logs[0])).tolist(), np.exp(logs[1]).tolist()


@pytest.mark.parametrize(
    "noise",
    [
        {},
        {"luck": 0.05, "jitter": 0.005, "runs": 40},
        {"drift": 0.1},
        {"stalls": 0.2},
        {"first": 0.1, "sessions": 5, "jitter": 0.001},
        {"sessions": 5, "runs": 2, "jitter": 0.3},
        {"sessions": 25, "luck": 0.1, "drift": 0.05, "stalls": 0.1},
    ],
    ids=str,
)
def test_a_model_against_itself_almost_never_shows_a_ratio(noise):
    rng = np.random.default_rng(0)
    assert sum(Speedup.of(*made_up(rng, **noise)).is_beyond_noise for _ in range(TRIALS)) <= 4  # 1 is expected at most


@pytest.mark.parametrize("ratio", [0.5, 0.85, 1.15, 2])
def test_a_real_difference_shows_through_drift_and_stalls(ratio):
    rng = np.random.default_rng(0)
    found = [Speedup.of(*made_up(rng, ratio, 12, 20, luck=0.02, drift=0.1, stalls=0.1)) for _ in range(200)]
    assert sum(each.is_beyond_noise for each in found) >= 198
    assert sum(each.low < ratio < each.high for each in found) >= 198


def test_the_interval_by_hand():
    # The logarithms have the mean 0.3 and the variance 0.025, and t is 8.61 for four degrees of freedom.
    found = Speedup.of([[exp(x)] for x in (0.1, 0.2, 0.3, 0.4, 0.5)], [[1.0]] * 5)
    reach = 8.61 * sqrt(0.025 / 5)
    assert (found.low, found.estimate, found.high) == pytest.approx(np.exp([0.3 - reach, 0.3, 0.3 + reach]), 1e-3)
    assert not found.is_beyond_noise


def test_what_is_too_little_to_go_by():
    assert not Speedup.of([[1.005]] * 50, [[1.0]] * 50).is_beyond_noise
    assert not Speedup.of([[0.0]] * 5, [[0.0]] * 5).is_beyond_noise
    one_session = Speedup.of([[9.0] * 100], [[1.0] * 100])
    assert (one_session.high, one_session.is_beyond_noise) == (inf, False)


def test_the_spread_is_the_middle_half():
    assert Timing.of([[5, 1], [100, 2, 3]]) == Timing(median=3, low=2, high=5, fastest=1, runs=5)


def test_the_models_alternate_and_each_goes_first_in_turn(monkeypatch):
    events = []

    class Counting:
        def __init__(self, job, takes_turns):
            self.name = job
            events.append(job.upper())

        def run(self):
            events.append(self.name)
            return {"a": 1, "b": 2}[self.name]

    monkeypatch.setattr(runner, "Runner", Counting)
    assert runner.time_sessions(["a", "b"], 0) == [[[1, 1]] * 5, [[2, 2]] * 5]
    assert "".join(events) == ("ABabababab" + "BAbabababa") * 2 + "ABabababab"
