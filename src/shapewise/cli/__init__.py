"""The command line. Its modules import the analysis only when they run, so that --help is instant."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from shapewise.cli.output import note, tolerate_any_encoding
from shapewise.cli.parser import parse_command
from shapewise.cli.plugins import load_plugins
from shapewise.cli.progress import showing_progress
from shapewise.errors import DoubtError, ShapeError, ShapewiseError, VerificationError
from shapewise.io.trace_cache import trace_cache_allowed

__all__ = ["main"]

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The status is 0 for fine, 1 where the answer is "no", and 2 for bad input or usage."""
    tolerate_any_encoding()
    try:
        with _unwinding_on_termination(), showing_progress():
            status = _run(argv)
        sys.stdout.flush()
    except DoubtError as error:  # the one error that is a list
        note(*f"error: {error}".split("\n"))
        return 1
    except ShapewiseError as error:
        note(f"error: {error}")
        return 1 if isinstance(error, ShapeError | VerificationError) else 2
    except MemoryError:
        note("error: there is not enough memory for this")
        return 2
    except _Terminated as stop:
        return 128 + int(stop.args[0])
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _drop_unwritten_output()
        return _PIPE_CLOSED
    except OSError as error:  # such as a full disk behind standard output
        _drop_unwritten_output()
        note(f"error: {error}")
        return 2
    return status


class _Terminated(BaseException):
    """Holds the signal's number."""


@contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """Python's own response to these signals is to stop at once, which would leave temporary files behind."""

    def unwind(number: int, _: object) -> None:
        raise _Terminated(number)

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")):
                if signal.getsignal(number) == signal.SIG_DFL:
                    handlers.callback(signal.signal, number, signal.signal(number, unwind))
        yield


def _run(argv: Sequence[str] | None) -> int:
    try:
        command, options = parse_command(sys.argv[1:] if argv is None else argv)
    except SystemExit:  # how argparse ends --help and --version
        return 0
    if argv is None and not options.plugin:  # the process is ours, and no plugin's open file waits to be collected
        atexit.register(gc.freeze)  # or Python would search every object for cycles as it exits
    load_plugins(options.plugin)
    with trace_cache_allowed(not options.no_trace_cache):
        return command.run(options)


def _drop_unwritten_output() -> None:
    """Python would try to flush it again on exit, and complain."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
