"""The child process of `in_fresh_process`: it reads one pickled call, and writes what that returns or raises."""

from __future__ import annotations

import os
import pickle
import sys

from shapewise.errors import ShapewiseError
from shapewise.runtime.resident import volunteer_to_be_killed
from shapewise.runtime.runner import RunRefused


def answer() -> None:
    volunteer_to_be_killed()
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a kernel prints must not pass for an answer
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            result = function(*arguments)
        except (RunRefused, ShapewiseError) as error:
            result = error
        pickle.dump(result, answers)


if __name__ == "__main__":
    answer()
