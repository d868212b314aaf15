"""An onnxruntime session on a model as it is written, or with the optimisations that users have on."""

from __future__ import annotations

import os
import pickle
import re
import subprocess
import sys
import tempfile
import traceback
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from math import prod, sqrt
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper

from shapewise.errors import ModelError, import_extra
from shapewise.graph.dtypes import FLOATS, INT8, UINT8
from shapewise.io.save import PROTOBUF_BYTES, save
from shapewise.io.source import Source
from shapewise.io.tensors import all_tensors, extent_of, is_external, location_of
from shapewise.runtime.resident import release_freed_memory
from shapewise.runtime.runner import FATAL_ONLY, reason_of
from shapewise.runtime.runner import RunRefused as RunRefused
from shapewise.runtime.stand_ins import all_nodes, copy_of

# Their kernels can kill the process: on an empty input, a divisor of 0 or a length that is out of range.
_FRAGILE = frozenset(["Einsum", "InstanceNormalization", "ConvTranspose", "Mod", "GroupQueryAttention"])
REASON_LENGTH = 200  # onnxruntime ends its message with what matters
_MAPPED_FROM = 1 << 26  # bytes. onnxruntime maps a data file, but holds inline weights twice while it loads them
_STURDY_FROM = (1, 32)  # earlier releases have many more such kernels
_UNREADABLE = re.compile(r"bfloat|float[48]|int[24]\b|complex|optional|sparse", re.IGNORECASE)


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no base class
        traceback.clear_frames(error.__traceback__)  # or whoever keeps the refusal keeps the session's weights
        raise RunRefused(reason_of(error)) from None


class Session:
    def __init__(self, path: Path, optimised: bool = False) -> None:
        self._runtime, self._path = import_extra("onnxruntime", "check"), path
        self._is_large = path.with_name(f"{path.name}.data").exists()
        self._session: Any = None
        self._optimised: bool | None = None
        self.load(optimised)

    def load(self, optimised: bool) -> None:
        """Switch onnxruntime's optimisations on or off. The weights are never in memory twice."""
        if optimised == self._optimised:
            return
        self.close()
        options = self._runtime.SessionOptions()
        if not optimised:
            options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = FATAL_ONLY
        options.enable_cpu_mem_arena = False  # one output that is kept would keep the whole arena
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it would slow a busy machine down
        try:
            self._session = self._runtime.InferenceSession(str(self._path), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise ModelError(f"onnxruntime cannot load the model: {reason_of(error)}") from None
        self._optimised = optimised
        self.outputs: list[str] = [output.name for output in self._session.get_outputs()]

    def close(self) -> None:
        was_loaded, self._session, self._optimised = self._session is not None, None, None
        if was_loaded and self._is_large:
            release_freed_memory()  # or the next model, in a child process or a mapped file, would come on top

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        """Each output as an array, or as a list for a sequence."""
        with _as_refusal():
            return dict(zip(self.outputs, self._session.run(None, dict(feeds))))

    def run_readable(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """As `run`, without the outputs of types that numpy lacks."""
        names = [each.name for each in self._session.get_outputs() if not _UNREADABLE.search(each.type)]
        with _as_refusal():
            return dict(zip(names, self._session.run(names, dict(feeds)))) if names else {}

    def run_in_place(self, feeds: Mapping[str, NDArray[Any]], pairs: Mapping[str, str]) -> dict[str, Any]:
        """As `run`, with each input in `pairs` bound to the same buffer as its output."""
        binding, wrap = self._session.io_binding(), self._runtime.OrtValue.ortvalue_from_numpy
        arrays = {name: np.array(x, order="C") for name, x in feeds.items()}
        others = [name for name in self.outputs if name not in pairs.values()]
        with _as_refusal():
            for name in others:
                binding.bind_output(name)
            for name, array in arrays.items():
                binding.bind_ortvalue_input(name, value := wrap(array))
                if name in pairs:
                    binding.bind_ortvalue_output(pairs[name], value)
            self._session.run_with_iobinding(binding)
            results = dict(zip(others, binding.copy_outputs_to_cpu()))
        return results | {output: arrays[name] for name, output in pairs.items()}

    def types_and_shapes(self, feeds: Mapping[str, NDArray[Any]]) -> dict[str, tuple[int, tuple[int, ...]]]:
        """Of each output that is a tensor, those of types that numpy lacks included."""
        if any(array.dtype.kind == "O" for array in feeds.values()):  # strings can be fed only as arrays
            arrays = {name: x for name, x in self.run(feeds).items() if isinstance(x, np.ndarray)}
            return {name: (helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for name, x in arrays.items()}
        wrap = self._runtime.OrtValue.ortvalue_from_numpy_with_onnx_type
        with _as_refusal():
            values = {name: wrap(x, helper.np_dtype_to_tensor_dtype(x.dtype)) for name, x in feeds.items()}
            results = zip(self.outputs, self._session.run_with_ort_values(self.outputs, values))
        return {name: (x.element_type(), tuple(x.shape())) for name, x in results if x.has_value() and x.is_tensor()}


class IsolatedSession(Session):
    """A session in a child process, so that a crash is a refusal. The next run starts a new child."""

    def __init__(self, path: Path, optimised: bool = False) -> None:
        self._path, self._optimised = path, optimised
        self.child: subprocess.Popen[bytes] | None = None

    def load(self, optimised: bool) -> None:
        self._optimised = optimised

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        return self._ask("run", feeds)

    def run_readable(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self._ask("run_readable", feeds)

    def run_in_place(self, feeds: Mapping[str, NDArray[Any]], pairs: Mapping[str, str]) -> dict[str, Any]:
        return self._ask("run_in_place", feeds, pairs)

    def types_and_shapes(self, feeds: Mapping[str, NDArray[Any]]) -> dict[str, tuple[int, tuple[int, ...]]]:
        return self._ask("types_and_shapes", feeds)

    def _ask(self, method: str, *arguments: Mapping[str, Any]) -> dict[str, Any]:
        self.child = child = self.child or subprocess.Popen(
            [sys.executable, "-P", "-m", "shapewise.runtime.child", self._path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=child_environment(),
        )
        assert child.stdin and child.stdout
        try:
            pickle.dump((self._optimised, method, *map(dict, arguments)), child.stdin)
            child.stdin.flush()
            answer: dict[str, Any] | Exception = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            raise RunRefused(f"onnxruntime crashed, with status {child.returncode}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        if child := self.child:
            self.child = None
            with suppress(OSError), child:
                child.kill()


def operators_in(proto: ModelProto) -> set[tuple[str, str]]:
    """The domain and name of each operator that it uses, in subgraphs and functions too."""
    holders = [proto.graph.node, *(function.node for function in proto.functions)]
    return {(node.domain, node.op_type) for nodes in holders for node in all_nodes(nodes)}


def child_environment() -> dict[str, str]:
    """An environment in which a child Python finds the same packages as this one."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def installed_release() -> tuple[int, int]:
    major, minor = import_extra("onnxruntime", "check").__version__.split(".")[:2]
    return int(major), int(minor)


def _is_sturdy_release() -> bool:
    return installed_release() >= _STURDY_FROM


@contextmanager
def open_session(
    proto: ModelProto, source: Source, outputs: Iterable[str] | None = None, *, optimised: bool = False
) -> Iterator[Session]:
    """`optimised` leaves onnxruntime's own optimisations on, as they are by default."""
    with runnable_file(proto, source, outputs, spill_above=_MAPPED_FROM) as path:
        is_safe = _is_sturdy_release() and _FRAGILE.isdisjoint(op_type for _, op_type in operators_in(proto))
        with closing((Session if is_safe else IsolatedSession)(path, optimised)) as session:
            yield session


@contextmanager
def runnable_file(
    proto: ModelProto, source: Source, outputs: Iterable[str] | None = None, *, spill_above: int = PROTOBUF_BYTES
) -> Iterator[Path]:
    """Weights whose file is missing are made up. `outputs` names tensors to give in place of the model's own."""
    import_extra("onnxruntime", "check")
    source.fetch_data_files()
    copy = copy_of(proto)
    if outputs is not None:
        _forget_shapes(copy.graph)
        copy.graph.ClearField("output")
        copy.graph.output.extend(ValueInfoProto(name=name) for name in outputs)
    _make_up_missing_weights(copy, source)
    with tempfile.TemporaryDirectory(prefix="shapewise-", ignore_cleanup_errors=True) as folder:
        save(copy, source, path := Path(folder, "model.onnx"), spill_above=spill_above)
        yield path


def _forget_shapes(graph: GraphProto) -> None:
    """A stale declaration can make onnxruntime refuse a model that runs."""
    graph.ClearField("value_info")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_shapes(attribute.g)


def _make_up_missing_weights(proto: ModelProto, source: Source) -> None:
    """The same reference gets the same values, whatever its name, so that two models can be compared."""
    for tensor in all_tensors(proto):
        if is_external(tensor) and source.span(tensor) is None:
            shape = tuple(tensor.dims)
            rng = np.random.default_rng([zlib.crc32(os.fsencode(location_of(tensor))), *extent_of(tensor)])
            # Small and positive, so that nothing overflows and a variance is valid.
            values: Any = rng.random(shape, np.float32) / (sqrt(max(prod(shape), 1)) if len(shape) > 1 else 1)
            if tensor.data_type not in FLOATS:  # bytes are quantised weights, and wider integers may be indices
                values = rng.integers(0, 100 if tensor.data_type in (INT8, UINT8) else 1, shape, np.uint8)
            array = np.asarray(values)
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            tensor.CopyFrom(numpy_helper.from_array(array.astype(dtype), tensor.name))
