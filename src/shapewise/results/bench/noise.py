"""What a set of times shows, and what it does not."""

from __future__ import annotations

from dataclasses import dataclass
from math import exp, inf, log, sqrt
from statistics import fmean, median, stdev

import numpy as np

from shapewise.runtime.runner import Times

CONFIDENCE = 0.999
_LEAST_RATIO = 1.01  # a smaller difference does not carry over to another process, however steady it is in this one
_TICK = 1e-9  # a coarse clock may give a time of 0
# Student's t for that confidence, on both sides, by degrees of freedom. One that is not listed takes the one before.
_T = {1: 636.62, 2: 31.6, 3: 12.93, 4: 8.611, 5: 6.869, 6: 5.959, 7: 5.408, 8: 5.042, 9: 4.781, 10: 4.587}
_T |= {12: 4.318, 15: 4.073, 20: 3.85, 30: 3.646, 60: 3.461}


@dataclass(frozen=True)
class Timing:
    """In seconds. Half of the runs lie between `low` and `high`."""

    median: float
    low: float
    high: float
    fastest: float
    runs: int

    @staticmethod
    def of(times: Times) -> Timing:
        runs = [seconds for session in times for seconds in session]
        low, middle, high = map(float, np.percentile(runs, [25, 50, 75]))
        return Timing(middle, low, high, min(runs), len(runs))


@dataclass(frozen=True)
class Speedup:
    """How many times as fast the second model is as the first, with a confidence interval."""

    estimate: float
    low: float
    high: float

    @staticmethod
    def of(first: Times, second: Times) -> Speedup:
        """A paired t-interval on the logarithms, with one sample for each pair of sessions.

        The runs of one session are not independent, so they count once: as the median ratio of runs that were
        neighbours in time. That cancels a drift of the machine, and ignores a run that was interrupted.
        """
        samples = [
            median(log(max(a, _TICK) / max(b, _TICK)) for a, b in zip(*sessions, strict=True))
            for sessions in zip(first, second, strict=True)
        ]
        mean, freedom = fmean(samples), len(samples) - 1
        if not freedom:
            return Speedup(exp(mean), 0, inf)
        reach = _T[max(each for each in _T if each <= freedom)] * stdev(samples) / sqrt(len(samples))
        return Speedup(exp(mean), exp(mean - reach), exp(mean + reach))

    @property
    def is_beyond_noise(self) -> bool:
        return self.low > _LEAST_RATIO or self.high < 1 / _LEAST_RATIO
