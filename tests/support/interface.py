"""What a program can depend on: names, parameters, flags, JSON keys and rule names.

To record a release, run this file with that release installed: python tests/support/interface.py FOLDER
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import pickle
import re
import sys
import tempfile
from pathlib import Path

import onnx.parser

import shapewise as sw
from shapewise.cli import main

DECODER = str(Path(__file__).parents[2] / "examples" / "decoder.onnx")
AT = "--at=batch=1,seq=4,past=2"
FORMULA = "max(a,2*b)*((c+3)//4)-min(a,c)+7"
# The NonZero gives a symbol that may be 0, and that has a ceiling.
COUNTING = '<ir_version: 10, opset_import: ["": 18]> g (float[n,3] x) => (int64[2,?] y) { y = NonZero(x) }'
MADE_BY_US = {"Analysis", "Edit", "Op", "Optimized"}  # their constructors take private types
COMMANDS = {
    "summary": [DECODER, AT, "--device=t4"],
    "summary, free": [DECODER],
    "show": [DECODER, "--shapes", "--tags", "--reuse", "--release", "--attributes"],
    "cost": [DECODER, AT, "--by=node", "--device=t4"],
    "memory": [DECODER, AT, "--plan"],
    "fit": [DECODER, "--at=seq=4,past=2", "--memory=1GB"],
    "annotate": [DECODER, "-o", "out.onnx"],
    "optimize": [DECODER, AT, "--verify"],
    "optimize, list": ["--list"],
    "check": [DECODER],
    "diff": [DECODER, DECODER, AT, "--fail-above=5%"],
    "report": [DECODER, "-o", "out.html"],
    "lint": [DECODER],
    "why": [DECODER, "logits"],
    "reshape": [DECODER, "--at=batch=1", "--verify"],
    "llm": [DECODER, "--device=l4"],
}
NAMED_BY_THE_MODEL = {"applied", "skipped", "offsets", "nbytes", "attributes"}


def parameters(function):
    """Each as [name, kind, default]."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def callables():
    """By dotted name, the parameters of each public function, class and member. None for one that is not called."""
    found = {}
    for module in map(importlib.import_module, ("shapewise", "shapewise.compat", "shapewise.torch")):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            has_own = inspect.isfunction(value.__init__) if inspect.isclass(value) else callable(value)
            found[path] = parameters(value) if has_own and name not in MADE_BY_US | {"InferenceMode"} else None
            if inspect.isclass(value):
                fields = [each.name for each in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
                for member in (each for each in (*vars(value), *fields) if not each.startswith("_")):
                    method = getattr(value, member, None)
                    found[f"{path}.{member}"] = parameters(method) if inspect.isfunction(method) else None
    return found


def printed(*words):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        assert main(list(words)) == 0
    return out.getvalue()


def key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    inner = (key_paths(item, f"{prefix}{key}.") for key, item in value.items() if key not in NAMED_BY_THE_MODEL)
    return {prefix + key for key in value}.union(*inner)


def words():
    """By kind, the flags, keys and rule names."""
    found = {}
    for title, arguments in COMMANDS.items():
        command = title.partition(",")[0]
        document = json.loads(printed(command, *arguments, "--json"))
        found[f"keys of {title}"] = sorted(key_paths(document))
        options = re.findall(r"^  (-.*?)(?:  |$)", printed(command, "--help"), re.MULTILINE)
        found[f"flags of {command}"] = sorted(re.findall(r"(?<!\S)--?[a-z][\w-]*", " ".join(options)))
        if "rules" in document:
            found["rules"] = [rule["name"] for rule in document["rules"]]
    return found


def record(folder):
    for name, table in (("callables", callables()), ("words", words())):
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        (folder / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
    analysis = sw.analyze(DECODER)
    analysis.save(folder / "annotated.onnx", tags=True, reuse=True, cost=True)
    (folder / "annotated.txt").write_text(listed(folder / "annotated.onnx"))
    analysis.at(batch=1, seq=4, past=2).plan().save(folder / "plan.json")
    (folder / "dim.pickle").write_bytes(pickle.dumps(sw.Dim(FORMULA)))
    (folder / "unknown.pickle").write_bytes(pickle.dumps(unknown_size()))


def unknown_size():
    return sw.analyze(onnx.parser.parse_model(COUNTING)).shape("y")[1]


def listed(model):
    return sw.pretty_onnx(model, include_node_tags=True, include_inplace=True, include_release=True)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
