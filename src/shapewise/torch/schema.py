"""A program in the JSON form of torch's serialisation schema, and the ways into that form."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from onnx import TensorProto

Json: TypeAlias = Any

_FIRST_TYPES = "UINT8 INT8 INT16 INT32 INT64 FLOAT16 FLOAT DOUBLE UNDEFINED COMPLEX64 COMPLEX128 BOOL BFLOAT16"
_LATER_TYPES = "UINT16 FLOAT8E4M3FN FLOAT8E5M2 FLOAT8E4M3FNUZ FLOAT8E5M2FNUZ FLOAT8E8M0 UINT32 UINT64"
_TYPE_NAMES = dict([*enumerate(_FIRST_TYPES.split(), 1), *enumerate(_LATER_TYPES.split(), 28)])
_STORED_KINDS = ("parameter", "buffer", "tensor_constant")


@dataclass(frozen=True)
class Described:
    """All that the translation needs, whether it comes from an archive or from a live program."""

    module: Json
    ranges: Mapping[str, Json]  # by expression, each with a min_val and a max_val
    guards: list[str]
    identities: Mapping[str, Hashable]  # by a weight's path, equal for tied ones; absent where that is not known
    names: Mapping[str, str] = field(default_factory=dict)  # the user's, for torch's symbols
    axes: Sequence[Mapping[int, str]] = ()  # the user's names for the axes of each input tensor

    @property
    def parameters(self) -> set[str]:
        specs = map(tagged, self.module["signature"]["input_specs"])
        return {spec["arg"]["name"] for kind, spec in specs if kind == "parameter"}

    def stored(self) -> Iterator[tuple[str, str]]:
        """Each parameter, buffer and constant: its name in the graph, and its path in the module."""
        for kind, spec in map(tagged, self.module["signature"]["input_specs"]):
            if kind in _STORED_KINDS:
                yield spec["arg"]["name"], spec[f"{kind}_name"]

    def user_inputs(self) -> Iterator[tuple[Json, str]]:
        """Each argument that the caller gives, and the path by which guards name it."""
        paths = self._input_paths()
        for kind, spec in map(tagged, self.module["signature"]["input_specs"]):
            if kind in ("user_input", "constant_input"):
                path = next(paths, "")
                if kind == "user_input":
                    yield spec["arg"], path

    def _input_paths(self) -> Iterator[str]:
        for entry in self.module["module_call_graph"][:1]:
            if signature := entry["signature"]:
                positional, named = json.loads(signature["in_spec"])[1]["children_spec"]
                trees = [*positional["children_spec"], *named["children_spec"]]
                for name, tree in zip(signature.get("forward_arg_names") or (), trees):
                    yield from self._leaves(name, tree)

    def _leaves(self, path: str, tree: Json) -> Iterator[str]:
        if tree["type"] is None:
            yield path
            return
        children, context = tree["children_spec"], tree["context"]
        if fields := self.module.get("treespec_namedtuple_fields", {}).get(str(context)):
            keys = fields["field_names"]
        else:
            keys = json.loads(context) if isinstance(context, str) and context.startswith("[") else []
            keys = keys[0] if keys and isinstance(keys[0], list) else keys  # a dataclass lists its absent fields too
        for key, child in zip(keys if len(keys) == len(children) else range(len(children)), children):
            yield from self._leaves(f"{path}_{key}", child)


def tagged(union: Json) -> tuple[str, Json]:
    ((tag, value),) = union.items()
    return tag, value


def element_type(meta: Json) -> int:
    """A tensor's element type as ONNX numbers it: 0 where ONNX has none."""
    return int(getattr(TensorProto, _TYPE_NAMES.get(meta["dtype"], ""), TensorProto.UNDEFINED))


def tensors_in(argument: Json) -> list[str]:
    """The names of the tensors that an argument holds."""
    match tagged(argument):
        case "as_tensor", tensor:
            return [tensor["name"]]
        case "as_tensors", tensors:
            return [tensor["name"] for tensor in tensors]
        case "as_nested_tensors", lists:
            return [tensor["name"] for tensors in lists for tensor in tensors]
        case "as_optional_tensor", optional:
            return tensors_in(optional)
        case "as_optional_tensors", optionals:
            return [name for optional in optionals for name in tensors_in(optional)]
        case "as_string_to_argument", named:
            return [name for inner in named.values() for name in tensors_in(inner)]
    return []


def scalars_in(argument: Json, graph: Json) -> list[Json]:
    """The numbers that a symbolic argument holds: a constant, or the text of an expression."""
    tag, value = tagged(argument)
    if not tag.startswith("as_sym_"):
        return []
    table = graph.get(f"{tag.removeprefix('as_').removesuffix('s')}_values", {})
    items = value if isinstance(value, list) else [value]
    return [written(table[item["as_name"]] if "as_name" in item else item) for item in items]


def written(scalar: Json) -> Json:
    """A constant, or the text of an expression."""
    tag, value = tagged(scalar)
    return value["expr_str"] if tag == "as_expr" else value


def operator_of(node: Json) -> str:
    """`linear` for torch.ops.aten.linear.default. Any other library's operator keeps its namespace."""
    target: str = node["target"]
    if not target.startswith("torch.ops."):
        return target
    namespace, name, *_ = target.removeprefix("torch.ops.").split(".")
    return name if namespace in ("aten", "higher_order") else f"{namespace}.{name}"


def module_class(node: Json) -> str:
    """That of the innermost module that was running, as in `torch.nn.modules.linear.Linear`."""
    return str(node["metadata"].get("nn_module_stack", "").rpartition(",")[2])


def module_path(node: Json) -> str:
    """The innermost module that was running, as in `layers.0.attention`."""
    innermost = node["metadata"].get("nn_module_stack", "").rpartition(";")[2]
    return str(innermost.partition(",")[2].rpartition(",")[0])
