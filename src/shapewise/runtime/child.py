"""The child process of an IsolatedSession: it answers pickled requests until its input closes."""

from __future__ import annotations

import os
import pickle
import sys
from pathlib import Path

from shapewise.errors import ShapewiseError
from shapewise.runtime.session import RunRefused, Session


def serve(path: Path) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a kernel prints must not pass for an answer
    session: Session | None = None
    while sys.stdin.buffer.peek(1):  # type: ignore[attr-defined, union-attr, unused-ignore]
        optimised, method, *arguments = pickle.load(sys.stdin.buffer)
        try:
            session = session or Session(path, optimised)
            session.load(optimised)
            answer = getattr(session, method)(*arguments)
        except (RunRefused, ShapewiseError) as error:
            answer = error
        pickle.dump(answer, answers)
        answers.flush()
        del answer  # an error may hold the session, which the next request may replace


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
