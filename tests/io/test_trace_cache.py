"""The trace cache, with a stand-in for torch that counts what it is asked."""

import json
import logging
import os
import stat
import struct
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from onnx import GraphProto, helper

import shapewise as sw
from shapewise.analysis.loading import checkpoint_at
from shapewise.dims import ge, maximum, symbol
from shapewise.io.checkpoint import Checkpoint, Location, Storage, Stored
from shapewise.io.formulas import DataSize, Formulas, ResultType
from shapewise.io.source import Source
from shapewise.io.trace_cache import customising, recall, software, store, trace_cache_allowed
from shapewise.io.trace_cache.encoding import EncodingError, decode, encode
from shapewise.io.trace_cache.faults import note_error
from shapewise.io.traced import Traced
from shapewise.io.training import TrainingStep

N = symbol("n", 0)
STORAGE = Storage("headers", {"w": Stored(8, 2), "odd": None}, notes=("A note.",))
KEY, OTHER_KEY = "a" * 64, "b" * 64


def graph(label):
    return helper.make_model(helper.make_graph([], "", [], [], doc_string=label))


class Tracer:
    """It makes a path for each even size, and answers an odd one with its latest path."""

    def __init__(self, asked):
        self.asked, self.paths = asked, []

    @property
    def progress(self):
        return len(self.paths)

    def trace(self, sizes, near, outputs, *, as_numbers=False):
        self.asked.append(size := sizes["n"])
        if size == 13:
            raise sw.ShapeError("it cannot run at n=13")
        if size % 2 == 0:
            traced = Traced(self, {"n": size}, ((ge(N, size),),), frozenset("n"))
            self.paths.append(Source(graph(f"at {size}"), is_onnx=False, traced=traced))
        return self.paths[-1]


class Checkpoints:
    """`ask` is one process's question about the checkpoint in `folder`."""

    def __init__(self, folder):
        self.folder, self.asked, self.is_self_contained = folder, [], True
        folder.mkdir()
        (folder / "config.json").write_text('{"layers": 1}')

    def ask(self, training=None):
        location = Location(self.folder / "config.json", self.folder.name, str(self.folder))
        return recall.traced_once(location, training, lambda files: self._traced(files, training))

    def _traced(self, files, training):
        self.asked.append(training or "trace")
        if training and training.lora:
            raise sw.UsageError("it has no linear layer")
        source = Tracer([]).trace({"n": 2}, {}, ())
        source.traced.tracer.asked = self.asked
        again = lambda other: self._traced(files, other)  # noqa: E731
        step = training and TrainingStep(training, again, STORAGE, 4, {}, {"x": "end"}, {}, {"logits"})
        checkpoint = Checkpoint(files.location.address, files.config.decode(), 8, STORAGE, self.is_self_contained)
        return replace(source, checkpoint=checkpoint, step=step)


@pytest.fixture
def model(tmp_path, trace_folder, monkeypatch):
    monkeypatch.setattr(recall, "software_key", lambda: "this")
    monkeypatch.setattr(recall, "is_customised", lambda: False)
    monkeypatch.setattr(customising, "_foreign_code", list)
    return Checkpoints(tmp_path / "model")


def label_at(source, size):
    return source.traced.tracer.trace({"n": size}, {"n": 2}, ["y"]).proto.graph.doc_string


def test_values_come_back_with_their_types():
    bounded = maximum(N // 3, symbol("m") - 1)
    formulas = Formulas(["n"], {"a": bounded}, {"b": (ge(N, 2),)}, {"c": ResultType(1, (N, 2))})
    formulas.add_unknown(DataSize("u", 0, None))
    value = [formulas, STORAGE, sw.Training("sgd", freeze="a,b"), {1: {"x"}}, (True, 1.5, "\n\udc80"), graph("\n")]
    found = decode(encode(value))
    assert (found, repr(found)) == (value, repr(value))
    assert found[0].sizes["a"] is bounded


@pytest.mark.parametrize("content", [b"", b'{"eval":["1"]}', b'{"Stored":[1]}', b'{"ModelProto":[0,1]}\n\xff', b"{}"])
def test_only_listed_types_are_built(content):
    with pytest.raises(EncodingError):
        decode(content)
    with pytest.raises(EncodingError):
        encode([print])


def test_a_copy_elsewhere_shares_the_entry_under_its_own_name(model, tmp_path):
    first, copy = model.ask(), Checkpoints(tmp_path / "copy")
    second = copy.ask()
    assert (model.asked, copy.asked) == (["trace"], [])
    assert (first.name, second.name) == ("model", "copy")
    assert second.checkpoint == Checkpoint(str(copy.folder), '{"layers": 1}', 8, STORAGE)
    assert (second.traced.example, second.traced.branches) == ({"n": 2}, ((ge(N, 2),),))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_folder_whose_name_is_not_utf_8(model, tmp_path):
    odd = Checkpoints(tmp_path / os.fsdecode(b"caf\xe9"))
    model.ask()
    assert recall.traced_once(checkpoint_at(odd.folder), None, pytest.fail).name == "caf\ufffd"


def safetensors(nbytes):
    header = json.dumps({"w": {"dtype": "U8", "shape": [nbytes], "data_offsets": [0, nbytes]}}).encode()
    return struct.pack("<Q", len(header)) + header


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("config.json", b"[1]", b"[2]"),
        ("quantize_config.json", b"[1]", b"[2]"),
        ("quant_config.json", b"[1]", b"[2]"),
        ("hf_quant_config.json", b"[1]", b"[2]"),
        ("model.safetensors", safetensors(1), safetensors(2)),
        ("model.safetensors.index.json", b'{"weight_map": {"w": "a"}}', b'{"weight_map": {"w": "b"}}'),
    ],
)
def test_a_file_counts_by_its_content(model, name, before, after):
    for content in (before, after, before):
        (model.folder / name).write_bytes(content)
        os.utime(model.folder / name, (0, 0))
        model.ask()
    assert len(model.asked) == 2


def test_the_settings_and_the_software_are_in_the_key(model, monkeypatch):
    questions = [None, sw.Training("sgd"), sw.Training("sgd", fused=True)]
    for each in questions * 2:
        model.ask(each)
    monkeypatch.setattr(recall, "software_key", lambda: "another")
    model.ask()
    assert model.asked == ["trace", *questions[1:], "trace"]


def test_a_trace_may_change_the_environment_and_the_user_may_not(model, monkeypatch):
    process = types.SimpleNamespace(modules=model.asked)  # each question imports something
    monkeypatch.setattr(recall, "sys", process)
    monkeypatch.setattr(recall, "software_key", lambda: "after imports" if model.asked else "this")
    source = model.ask()
    label_at(source, 3)
    monkeypatch.setattr(recall, "software_key", lambda: "another")
    label_at(source, 5)
    monkeypatch.setattr(recall, "software_key", lambda: "this")
    model.asked.clear()
    assert [label_at(model.ask(), size) for size in (3, 5)] == ["at 2"] * 2
    assert model.asked == ["trace", 5]


def test_other_code_may_not_continue_a_kept_trace_that_it_would_not_make(model, monkeypatch):
    model.ask()
    source = model.ask()
    monkeypatch.setattr(recall, "is_customised", lambda: True)
    monkeypatch.setattr(helper, "make_graph", lambda *_, **__: GraphProto(doc_string="another"))
    with pytest.raises(sw.ModelError, match="analyse it again"):
        label_at(source, 3)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A folder of packages, and the key that a new process would find."""
    (tmp_path / "tracing_package" / "inner").mkdir(parents=True)
    for name in ("__init__.py", "inner/__init__.py", "inner/code.py"):
        (tmp_path / "tracing_package" / name).write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(software, "_TRACING", ("tracing_package", "absent_package"))

    def key():
        monkeypatch.setattr(software, "_first_sources", [])
        return software.software_key()

    return key


def test_packages_sources_and_settings_change_the_key_of_the_software(installed, tmp_path, monkeypatch):
    keys = [installed()]
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "elsewhere")
    assert installed() == keys[0]
    (tmp_path / "timm-1.0.dist-info").mkdir()
    keys.append(installed())
    (tmp_path / "timm-1.0.dist-info").rename(tmp_path / "timm-1.1.dist-info")
    keys.append(installed())
    monkeypatch.setenv("TRANSFORMERS_SDPA_FORCE_GQA", "1")
    keys.append(installed())
    (tmp_path / "tracing_package" / "inner" / "code.py").write_text("")
    assert software.software_key() is None  # this process may have either version
    keys.append(installed())
    (tmp_path / "sympy-1.0.egg-info").mkdir()
    assert len({*keys, installed()}) == 6


def test_a_package_that_was_upgraded_after_its_import_has_no_key(installed, tmp_path, monkeypatch):
    module = types.ModuleType("tracing_package")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert installed() is None  # its files were written while this process ran
    started_now = types.SimpleNamespace(created=time.time(), relativeCreated=0)
    monkeypatch.setattr(logging, "makeLogRecord", lambda _: started_now)
    assert installed() is not None


def test_code_that_the_user_puts_into_transformers_is_noticed(monkeypatch):
    module = types.ModuleType("transformers.models.made_up")
    exec("class Layer:\n  def forward(self): pass\nTABLE = {'plain': Layer}", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def foreign():
        return [place for place, _ in customising._foreign_code() if place.startswith(module.__name__)]  # noqa: SLF001

    assert foreign() == []
    module.Layer.forward = lambda self: None
    module.TABLE["mine"] = Tracer
    module.helper = graph
    assert [each.rpartition(".")[2] for each in foreign()] == ["Layer", "TABLE", "helper"]


def test_one_of_torch_s_own_classes_in_place_of_a_model_s_is_noticed(tmp_path, monkeypatch):
    module = types.ModuleType("transformers.models.made_up")
    (path := tmp_path / "made_up.py").write_text("from builtins import dict as Alias\nclass Norm: pass")
    exec(path.read_text(), vars(module))
    module.__file__ = str(path)
    monkeypatch.setattr(customising, "sys", types.SimpleNamespace(modules={module.__name__: module}))
    assert list(customising._foreign_code()) == []  # noqa: SLF001
    module.Norm = dict
    assert list(customising._foreign_code()) == [(f"{module.__name__}.Norm", "dict")]  # noqa: SLF001


@pytest.mark.parametrize("reason", ["turned off", "customised", "needs another repository"])
def test_nothing_is_kept(model, trace_folder, monkeypatch, reason):
    monkeypatch.setattr(recall, "is_customised", lambda: reason == "customised")
    model.is_self_contained = reason != "needs another repository"
    with trace_cache_allowed(reason != "turned off"), trace_cache_allowed(True):
        model.ask()
        model.ask()
    assert (len(model.asked), list(trace_folder.iterdir())) == (2, [])


def test_other_sizes_are_answered_as_a_live_tracer_would_after_the_same_questions(model):
    first = model.ask()
    assert [label_at(first, size) for size in (3, 4, 3)] == ["at 2", "at 4", "at 4"]
    model.asked.clear()
    second = model.ask()
    assert [label_at(second, size) for size in (3, 4, 3)] == ["at 2", "at 4", "at 4"]
    assert model.asked == []
    (model.folder / "config.json").unlink()  # the model is built from what was read
    assert label_at(second, 5) == "at 4"
    assert model.asked == ["trace", 4, 5]


def test_one_path_is_one_object(model):
    for source in (model.ask(), model.ask()):
        at = [source.traced.tracer.trace({"n": size}, {}, ()).traced for size in (3, 4, 5)]
        assert source.traced is at[0] is not at[1] is at[2]


def test_other_settings_and_refusals_are_kept(model):
    settings = sw.Training("sgd"), sw.Training("adam"), sw.Training("adam", lora=2)
    for _ in range(2):
        other = model.ask(settings[0]).step.again(settings[1])
        assert (other.step.training, other.step.logits, other.name) == (settings[1], {"logits"}, "model")
        with pytest.raises(sw.UsageError, match="no linear layer"):
            other.step.again(settings[2])
        with pytest.raises(sw.ShapeError, match="n=13"):
            label_at(other, 13)
    assert model.asked == [*settings, 13]


def test_a_failure_of_the_first_trace_is_not_kept(model):
    for _ in range(2):
        with pytest.raises(sw.UsageError):
            model.ask(sw.Training(lora=2))
    assert len(model.asked) == 2


def failing_once(monkeypatch, owner, name, fail):
    original = getattr(owner, name)

    def once(*given, **named):
        monkeypatch.setattr(owner, name, original)
        fail()
        return original(*given, **named)

    monkeypatch.setattr(owner, name, once)


def raising(error, cause=None):
    def fail():
        raise error from cause

    return fail


@pytest.mark.parametrize(
    ("error", "traces"),
    [
        (OSError("disk full"), 2),
        (RecursionError(), 2),
        (ImportError(), 2),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), 2),
        (RuntimeError("shapes cannot be multiplied"), 1),
    ],
)
def test_a_trace_that_got_round_a_fault_of_the_machine_is_not_kept(model, monkeypatch, error, traces):
    failing_once(monkeypatch, Checkpoints, "_traced", lambda: note_error(error))
    for _ in range(3):
        model.ask()
    assert len(model.asked) == traces


def test_a_refusal_of_sizes_that_the_machine_caused_is_not_kept(model, monkeypatch):
    source = model.ask()
    failing_once(monkeypatch, Tracer, "trace", raising(sw.ShapeError("it cannot run"), MemoryError()))
    with pytest.raises(sw.ShapeError):
        label_at(source, 4)
    assert label_at(model.ask(), 4) == "at 4"


def test_a_failure_to_build_the_model_again_is_no_refusal_of_other_settings(model, monkeypatch):
    first, other = sw.Training("sgd"), sw.Training("adam")
    model.ask(first)
    failing_once(monkeypatch, Checkpoints, "_traced", raising(sw.ModelError("cannot build")))
    with pytest.raises(sw.ModelError, match="cannot build"):
        model.ask(first).step.again(other)
    assert model.ask(first).step.again(other).step.training == other


def test_nothing_is_kept_after_an_interrupt(model, monkeypatch):
    source = model.ask()
    failing_once(monkeypatch, Source, "with_trace", raising(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        label_at(source, 4)
    assert label_at(source, 3) == "at 4"  # a path that only this tracer has
    assert label_at(model.ask(), 3) == "at 2"


def test_a_replay_that_goes_otherwise_is_refused_and_not_repeated_for_ever(model, monkeypatch):
    label_at(model.ask(), 4)
    source = model.ask()
    label_at(source, 4)
    label = Tracer.trace

    def refusing(self, sizes, *others, **named):
        assert len(model.asked) < 9
        return label(self, {"n": 13} if sizes["n"] == 4 else sizes, *others, **named)

    monkeypatch.setattr(Tracer, "trace", refusing)
    with pytest.raises(sw.ModelError, match="analyse it again"):
        label_at(source, 5)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def as_directory(path):
    path.unlink()
    path.mkdir()


def as_another_entry(path):
    store.Store(path.parent).put(KEY, encode({}))
    path.with_stem(KEY).replace(path)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        as_directory,
        as_another_entry,
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b""),
        lambda path: store.Store(path.parent).put(path.stem, encode([1])),
    ],
)
def test_a_damaged_entry_is_traced_again_and_replaced(model, trace_folder, damage):
    expected = model.ask().checkpoint
    damage(*trace_folder.iterdir())
    assert [model.ask().checkpoint for _ in range(2)] == [expected] * 2
    assert len(model.asked) == 2


def test_a_folder_that_cannot_be_made_or_written_is_no_error(model, trace_folder):
    trace_folder.rmdir()
    store.Store(trace_folder).put(KEY, b"content")
    trace_folder.write_text("a file")
    assert model.ask().checkpoint == model.ask().checkpoint
    assert (len(model.asked), trace_folder.read_text()) == (2, "a file")


@pytest.mark.skipif(os.name != "posix", reason="permissions are POSIX's")
def test_the_folder_is_private_and_one_that_others_can_write_is_not_used(model, trace_folder):
    model.ask()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (trace_folder, *trace_folder.iterdir())] == [0o700, 0o600]
    trace_folder.chmod(0o777)
    model.ask()
    assert len(model.asked) == 2


def test_a_reader_sees_one_whole_entry_while_others_write(tmp_path):
    folder, contents = store.Store(tmp_path), [os.urandom(20_000) for _ in range(4)]

    def write_and_read(content):
        folder.put(KEY, content)
        return folder.get(KEY)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, contents * 10)) <= set(contents)
    assert os.listdir(tmp_path) == [f"{KEY}.trace"]


@pytest.mark.parametrize(("limit", "most"), [("MOST_BYTES", 2500), ("MOST_ENTRIES", 2)])
def test_the_least_recently_used_goes_and_other_files_stay(tmp_path, monkeypatch, limit, most):
    monkeypatch.setattr(store, limit, most)
    folder, newest = store.Store(tmp_path), "c" * 64
    abandoned, in_progress = (f".shapewise-{digit * 16}.tmp" for digit in "01")
    for key in (KEY, OTHER_KEY):
        folder.put(key, os.urandom(1000))
    for name in ("notes.trace", abandoned):
        (tmp_path / name).write_bytes(bytes(5000))
    for age, name in enumerate([abandoned, "notes.trace", f"{KEY}.trace", f"{OTHER_KEY}.trace"]):
        os.utime(tmp_path / name, (age, age))
    (tmp_path / in_progress).touch()
    folder.get(KEY)
    folder.put(newest, os.urandom(1000))
    assert set(os.listdir(tmp_path)) == {f"{KEY}.trace", f"{newest}.trace", "notes.trace", in_progress}
