"""The original's side of a comparison: its outputs, and how far it differs from itself."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from shapewise.analysis import SizedModel
from shapewise.dims import Size
from shapewise.errors import ModelError
from shapewise.graph.build import standard
from shapewise.io.source import Source
from shapewise.opkit.registry import find_operator
from shapewise.progress import working_on
from shapewise.runtime.comparison import compare
from shapewise.runtime.draws import Draws
from shapewise.runtime.jitter import jittered, jitters
from shapewise.runtime.session import RunRefused, Session, open_session, operators_in
from shapewise.runtime.trials import Expectation
from shapewise.runtime.unrounded import unrounded
from shapewise.runtime.varied import Arrays, Outputs, Run

_REPEATS = 24  # a fair coin repeats one side this often once in 16 million tries


@dataclass(frozen=True, eq=False)
class Case:
    sizes: Mapping[str, Size]
    feeds: Arrays
    expectation: Expectation = Expectation.RUNS
    # For inputs that the original does not take: how to get the outputs from other runs of it.
    derive: Callable[[Run], Outputs] | None = None

    def expected(self, run: Run) -> Outputs:
        return self.derive(run) if self.derive else run(self.feeds)


class Noise(NamedTuple):
    farthest: Outputs  # for each output, the value that lies farthest from the usual one
    random: set[str]  # the outputs that differ between plain runs


class Reference:
    """The original in one form. It is loaded only when something new is asked, and is not kept."""

    def __init__(
        self, model: SizedModel, *, is_unrounded: bool = False, cut: Callable[[ModelProto], ModelProto] | None = None
    ) -> None:
        """`cut` gives a model more inputs and outputs, as those of `Pins` do."""
        self._model, self.is_unrounded, self.cut = model, is_unrounded, cut
        self.draws = Draws(model.source.proto)
        self.outputs: dict[Case, Outputs] = {}
        self._optimised: dict[Case, Outputs | None] = {}
        self._noise: dict[Case, Noise] = {}

    def in_this_form(self, proto: ModelProto, *, with_jitter: bool = False) -> ModelProto:
        """Any model, with the original's draws. Raises ModelError where it has no such form."""
        proto = self.cut(proto) if self.cut else proto
        proto = self.draws.fixed(jittered(proto, self._model.trace) if with_jitter else proto)
        if (form := unrounded(proto) if self.is_unrounded else proto) is None:
            raise ModelError("its activations cannot be kept in float")
        return form

    def open(self, source: Source | None = None, *, optimised: bool = False) -> AbstractContextManager[Session]:
        """The original, or another model in the same form."""
        source = source or self._model.source
        return open_session(self.in_this_form(source.proto), source, optimised=optimised)

    @working_on("Running the original model")
    def run(self, cases: Collection[Case]) -> None:
        if missing := [case for case in cases if case not in self.outputs]:
            with self.open() as session:
                self.outputs |= {case: case.expected(session.run) for case in missing}

    @working_on("Running the original model as its users do")
    def optimised(self, cases: Collection[Case]) -> Mapping[Case, Outputs | None]:
        """Its outputs with onnxruntime's optimisations on. None where it then fails."""
        if missing := [case for case in cases if case not in self._optimised]:
            self._optimised |= dict.fromkeys(missing)
            with suppress(ModelError), self.open(optimised=True) as session:
                for case in missing:
                    with suppress(RunRefused):
                        self._optimised[case] = case.expected(session.run)
        return self._optimised

    @working_on("Measuring the original's noise")
    def noise(self, cases: Collection[Case]) -> Mapping[Case, Noise]:
        if missing := [case for case in cases if case not in self._noise]:
            self._noise |= {case: Noise({}, set()) for case in missing}
            source = self._model.source
            with (
                suppress(ModelError),
                open_session(self.in_this_form(source.proto, with_jitter=True), source) as session,
            ):
                self._noise |= {case: self._noise_of(case, session) for case in missing}
        return self._noise

    def _noise_of(self, case: Case, session: Session) -> Noise:
        def run(jitter: Arrays, nudge: float) -> Outputs:
            return case.expected(lambda feeds: session.run(nudged(feeds, self._model.inputs, nudge) | jitter))

        farthest: dict[str, tuple[float, Any]] = {}
        for at, jitter in enumerate(jitters()):
            with suppress(RunRefused):
                for name, value in run(jitter, (1, -1, 0, 0)[at % 4]).items():
                    found = compare(self.outputs[case][name], value, tolerance=0)
                    if found.distance > farthest.get(name, (0, None))[0]:
                        farthest[name] = found.distance, value
        random = set(_varying(lambda: run(jitter, 0), self.outputs[case])) if self.may_be_random else set()
        return Noise({name: value for name, (_, value) in farthest.items()}, random)

    @cached_property
    def may_be_random(self) -> bool:
        opsets = self._model.program.opsets
        used = {(standard(domain), name) for domain, name in operators_in(self.draws.fixed(self._model.source.proto))}
        operators = (find_operator(domain, name, opsets.get(domain, 1)) for domain, name in used)
        return any(operator is None or operator.random for operator in operators)


def nudged(feeds: Arrays, names: Collection[str], sign: float) -> Arrays:
    """With these floats moved to a neighbour. Whole numbers stay, since they may be counts, flags or a mask."""
    arrays = {name: x for name, x in feeds.items() if name in names and isinstance(x, np.ndarray)}
    floats = {name: x for name, x in arrays.items() if x.dtype.kind == "f" and sign}
    moved = {name: np.nextafter(x, np.full_like(x, sign * np.finfo(x.dtype).max)) for name, x in floats.items()}
    return feeds | {name: np.where(x == np.round(x), x, moved[name]) for name, x in floats.items()}


def _varying(run: Callable[[], Outputs], names: Collection[str]) -> Iterator[str]:
    try:
        first = run()
        for _ in range(_REPEATS):
            yield from (name for name, value in run().items() if compare(first[name], value).difference)
    except RunRefused:  # it ran on these inputs before
        yield from names
