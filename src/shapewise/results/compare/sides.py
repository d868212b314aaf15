"""The two models, each behind the same few calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import ModelProto, helper

from shapewise.analysis import SizedModel
from shapewise.errors import ModelError, ShapeError, ShapewiseError, UsageError, blamed_on
from shapewise.graph.dtypes import UNDEFINED
from shapewise.graph.recording import Recording, Store
from shapewise.infer.program import Program
from shapewise.io.source import Source
from shapewise.opkit.containers import OptionalValue, from_type
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.runtime.comparison import ACROSS_RUNTIMES, TOLERANCES, compare
from shapewise.runtime.judge import COARSE, WIDE_FACTOR, least_tolerance
from shapewise.runtime.reference import Case, Reference, nudged
from shapewise.runtime.session import RunRefused, Session, open_session
from shapewise.runtime.stages import Stages
from shapewise.runtime.unrounded import round_alike, rounds_activations, unrounded

Values: TypeAlias = dict[str, Any]

_MOST_BY_OPTIMISING = 0.1  # onnxruntime may round activations that the model does not


class Noise(NamedTuple):
    others: Mapping[str, list[Any]]  # for each output, other values that rounding alone can give it
    random: set[str]  # the outputs that differ from run to run


class OnnxSide:
    """`model` is None where the analysis finds that it cannot run at any size. `proto` is what is run."""

    def __init__(
        self, letter: str, name: str, source: Source, model: SizedModel | None, *, is_unrounded: bool = False
    ) -> None:
        self.letter, self.name, self.source, self.model = letter, name, source, model
        self.proto: ModelProto = source.proto
        program = model.program if model else Program(source)
        self.names = program.graph.inputs  # those with a default too
        self.inputs: dict[str, Fact] = {x: program.inputs[x] for x in self.names if x not in program.graph.initializers}
        self._is_unrounded, self.rounds = is_unrounded, not is_unrounded and rounds_activations(source.proto)
        self.tolerance = COARSE if self.rounds else least_tolerance(model) if model else 0
        self._closing = ExitStack()
        self._session: Session | None = None

    def blamed(self) -> AbstractContextManager[None]:
        return blamed_on(f"{self.name} ({self.letter})", ModelError, ShapeError, UsageError)

    def metadata(self, key: str) -> list[str]:
        """The names that an entry lists."""
        return [name for entry in self.proto.metadata_props if entry.key == key for name in str(entry.value).split(",")]

    def close(self) -> None:
        self._session = None
        self._closing.close()

    def run(self, feeds: Values) -> Values:
        """As users run it, with onnxruntime's optimisations on. They would bring back the rounding that we took out."""
        with self.blamed():
            try:
                if self._session is None:
                    opened = open_session(self.proto, self.source, optimised=not self._is_unrounded)
                    self._session = self._closing.enter_context(opened)
                return self._session.run(self._typed(feeds))
            except ModelError as error:
                if "ShapeInferenceError" in str(error):  # with fixed sizes, it finds on loading what a run would
                    raise RunRefused(str(error)) from None
                raise

    def noise(self, feeds: Values, outputs: Values, other: Side) -> Noise:
        """`outputs` are those that it gave. A gross change by onnxruntime's optimisations is no noise, but a fault.

        The whole of a quantised model's rounding is noise only if the other model has that rounding too.
        """
        if self.model is None:
            return Noise({}, set())
        case, reference = Case({}, self._typed(feeds)), Reference(self.model, is_unrounded=self._is_unrounded)
        try:
            reference.run([case])
        except (ModelError, RunRefused):
            return Noise({}, set())
        jitter, others = reference.noise([case])[case], dict[str, list[Any]]()
        found = [jitter.farthest]
        if self.rounds and isinstance(other, OnnxSide) and round_alike(self.proto, other.proto):
            with suppress(ModelError, RunRefused):
                (exact := Reference(self.model, is_unrounded=True)).run([case])
                found.append(exact.outputs[case])
        for name, written in reference.outputs[case].items():
            values = [each[name] for each in found if name in each]
            optimised = compare(written, outputs[name], _MOST_BY_OPTIMISING, noise=values, factor=WIDE_FACTOR)
            if optimised.is_unsteady or not optimised.difference:
                others[name] = [written, *values]
        return Noise(others, jitter.random)

    def without_rounding(self) -> OnnxSide | None:
        """The same with its activations kept in float, if they are quantised and that can be undone."""
        if not self.rounds or (proto := unrounded(self.proto)) is None:
            return None
        side = OnnxSide(self.letter, self.name, self.source, self.model, is_unrounded=True)
        side.proto = proto
        return side

    def stages(self, feeds: Values, store: Store) -> Stages:
        return Stages(self.proto, self.source, self._typed(feeds), dict(self._sizes(feeds)), store)

    def record(self, feeds: Values, store: Store) -> Recording:
        return self.stages(feeds, store).record()

    def _typed(self, feeds: Values) -> Values:
        """Each array in the type that this model takes, which need not be the other's."""
        typed = dict(feeds)
        for name, fact in ((each.name, from_type(each.type)) for each in self.source.proto.graph.input):
            dtype = (fact.content if isinstance(fact, OptionalValue) else fact).dtype
            if isinstance(feeds.get(name), np.ndarray) and dtype != UNDEFINED:
                with np.errstate(over="ignore"):
                    typed[name] = np.asarray(feeds[name], helper.tensor_dtype_to_np_dtype(dtype), order="C")
        return typed

    def at_shapes_of(self, feeds: Values) -> SizedModel | None:
        shapes = {name: x.shape for name, x in feeds.items() if isinstance(self.inputs.get(name), Tensor)}
        with suppress(ShapewiseError):
            return self.model.with_inputs(shapes) if self.model else None
        return None

    def _sizes(self, feeds: Values) -> Iterator[tuple[str, int]]:
        if sized := self.at_shapes_of(feeds):
            traces = [sized.trace]
            for trace in traces:
                traces += {body.trace: None for step in trace.steps for body in step.bodies if body.is_choice}
                for name, fact in trace.facts.items():
                    with suppress(ShapeError):  # in a branch that does not run at these sizes
                        if fact.nbytes is not None and isinstance(size := sized.sized(fact.nbytes), int):
                            yield name, size


class ModuleSide:
    """`settings` are the arguments of its `forward` that are no tensors."""

    def __init__(self, letter: str, name: str, module: Any, settings: Mapping[str, object]) -> None:
        from shapewise.torch.running import ModuleRunner

        self.letter, self.name, self.runner = letter, name, ModuleRunner(module, settings)
        self.tolerance = max(TOLERANCES[max(self.runner.float_bytes, 2)], ACROSS_RUNTIMES)

    def run(self, feeds: Values) -> Values:
        try:
            return self.runner.run(feeds)
        except Exception as error:  # `forward` may raise anything
            raise RunRefused(f"{type(error).__name__}: {error}") from error

    def noise(self, feeds: Values, outputs: Values, other: Side) -> Noise:
        with suppress(RunRefused):
            again, *moved = (self.run(nudged(feeds, feeds, sign)) for sign in (0, 1, -1))
            random = {name for name in outputs if compare(outputs[name], again.get(name)).difference}
            return Noise({name: [each[name] for each in moved if name in each] for name in outputs}, random)
        return Noise({}, set())

    def record(self, feeds: Values, store: Store) -> Recording:
        return self.runner.record(feeds, store)

    def close(self) -> None:
        """It holds nothing open."""


Side: TypeAlias = OnnxSide | ModuleSide
