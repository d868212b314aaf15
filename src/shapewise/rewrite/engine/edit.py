"""Edit: what a rule asks about the graph, and the nodes and constants that it proposes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray
from onnx import numpy_helper

from shapewise.dims import Relation, Size, eq
from shapewise.errors import ShapeError
from shapewise.graph.dtypes import BOOL, INTEGERS
from shapewise.infer.one_node import Applied
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.requirements import Enforced
from shapewise.rewrite.engine.workspace import NO_FACT, SMALL_BYTES, Scope, Workspace, content_of

MISSING_WEIGHTS = "the weights' file is missing"


class Refusal(Exception):
    """A rule matched, but must not apply. The reason is reported."""


class Unproved(Refusal):
    """A check could be neither proved nor refuted."""

    def __init__(self, claim: str) -> None:
        super().__init__(f"it is unproved that {claim}")


class Mismatch(Exception):
    """A rule does not fit this place. The reason is kept for `explain`."""


def qualified_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


class Proposal:
    """What the rule in hand has added so far: the inner side of an Edit, for the engine."""

    def __init__(self, workspace: Workspace, scope: Scope) -> None:
        self.workspace, self.scope = workspace, scope
        self.memory: dict[Hashable, Any] = {}  # lasts for one pass over the graph
        self.begin("", 0)

    def take_as_nonempty(self, shape: Sequence[Size]) -> None:
        """For a kernel that refuses an empty tensor. Once that is in the graph, later rewrites count on it too."""
        self.scope.nonempty = self.scope.nonempty.including(shape)

    def take_as_all_ones(self, masks: Sequence[ir.Value]) -> None:
        """For a rule that adds a node to enforce it."""
        self.workspace.all_ones = self.workspace.all_ones.union(masks)

    def begin(self, hint: str, matched: int, *, keeps_every_bit: bool = False) -> None:
        """`hint` is the stem of new values' names, and `matched` counts the nodes of the rule's pattern."""
        self.hint, self.matched, self.keeps_every_bit = hint, matched, keeps_every_bit
        self.nodes: dict[ir.Node, Applied | None] = {}
        self.failures: dict[ir.Node, str] = {}  # why a new node cannot run
        self.handed_on: dict[ir.Node, list[Enforced]] = {}  # requirements that new nodes take over
        self.stored: dict[Hashable, ir.Value] = {}
        self.evaluated: set[ir.Value] = set()  # old values whose replacements come from running their own nodes
        self.after: ir.Value | None = None
        self.nonempty_before = self.scope.nonempty  # to go back to, if the proposal is dropped
        self.all_ones_before = self.workspace.all_ones  # likewise
        self.inlined: ir.Graph | None = None  # a body of the node in hand, whose nodes take its place


class Edit:
    """Nothing that a rule adds enters the graph unless the rule returns a replacement, and that is accepted."""

    def __init__(self, workspace: Workspace, scope: Scope) -> None:
        self._workspace, self._scope = workspace, scope
        self.inner = Proposal(workspace, scope)

    # Questions

    @property
    def graph(self) -> ir.Graph:
        return self._scope.graph

    @property
    def opset(self) -> int:
        return self._workspace.program.opsets.get("", 1)

    def fact(self, value: ir.Value | None) -> Tensor:
        """Its type, shape and values on every input that the model runs on, empty ones included.

        Asking for the `shape` of one whose rank is unknown ends the rule, which then does not apply.
        """
        fact = NO_FACT if value is None else self._workspace.fact_of(value)
        return fact if isinstance(fact, Tensor) else NO_FACT

    def holds(self, relation: Relation) -> bool:
        """Whether it is proved."""
        return self._scope.decide(relation) is True

    def same(self, left: Sequence[Size], right: Sequence[Size]) -> bool:
        """Whether two shapes are proved equal."""
        return len(left) == len(right) and all(a == b or self.holds(eq(a, b)) for a, b in zip(left, right))

    def is_constant(self, value: ir.Value | None) -> bool:
        return value is not None and self._workspace.tensor_of(value) is not None

    def constant(self, value: ir.Value | None) -> NDArray[Any] | None:
        """Its data, which must not be changed, or None if it is no constant. Ask last: this loads a weight."""
        array = None if value is None else self._workspace.array_of(value)
        if array is None and self.is_constant(value):
            raise Refusal(MISSING_WEIGHTS)
        return array

    def may_round(self, value: ir.Value) -> bool:
        """Whether its last bits may change: no Floor, comparison or the like depends on them."""
        is_float = self.fact(value).dtype not in (*INTEGERS, BOOL)
        return not is_float or not (self.inner.keeps_every_bit or self._workspace.last_bit.culprit(value))

    def may_flip_zero(self, value: ir.Value) -> bool:
        """Whether a 0 in it may become -0, or the reverse: nothing divides by it."""
        is_float = self.fact(value).dtype not in (*INTEGERS, BOOL)
        return not is_float or not (self.inner.keeps_every_bit or self._workspace.zero_sign.culprit(value))

    def is_live(self, node: ir.Node | None) -> bool:
        """Whether it is still a node of this graph."""
        return node is not None and node.graph is self._scope.graph and node not in self._workspace.removed

    def has_one_use(self, value: ir.Value) -> bool:
        """Whether one node alone reads it, and it is no graph output: it then goes when that node does."""
        return not value.is_graph_output() and len(value.consumers()) == 1

    def producer(self, value: ir.Value | None, *op_types: str, shared: bool = False) -> ir.Node | None:
        """The node that makes it, if that is of one of these operators and in this graph.

        Unless `shared`, the value must have one use, or a rewrite would leave that node's work to be done twice.
        """
        node = None if value is None else value.producer()
        if value is None or node is None or qualified_name(node) not in op_types or node.graph is not self.graph:
            return None
        return node if shared or self.has_one_use(value) else None

    maker, is_private = producer, has_one_use  # their released names

    def ints(
        self, node: ir.Node, name: str, input_index: int, default: Sequence[int] | None = None
    ) -> tuple[int, ...] | None:
        """A list that is an attribute in older opsets and an input in newer ones. None where it is not fixed."""
        if name in node.attributes:
            return tuple(node.attributes[name].as_ints())
        if input_index < len(node.inputs) and node.inputs[input_index] is not None:
            return self.fact(node.inputs[input_index]).ints
        return None if default is None else tuple(default)

    def remembered(self, key: Hashable, value: Any) -> Any:
        """The first value given for this key in the current pass over the graph, which goes in running order."""
        return self.inner.memory.setdefault(key, value)

    # Proposals

    def add(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """A new node of one output. An attribute of None is left out."""
        return self.add_node(op_type, inputs, attributes).outputs[0]

    def add_node(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any], outputs: int = 1
    ) -> ir.Node:
        workspace = self._workspace
        domain, _, op_type = op_type.rpartition(".")
        given = {name: value for name, value in attributes.items() if value is not None}
        values = [ir.Value(name=workspace.names.fresh(self.inner.hint)) for _ in range(outputs)]
        node = ir.node(op_type, inputs, given, domain=domain, outputs=values, name=values[0].name)
        self.inner.nodes[node] = None
        try:
            applied = self.inner.nodes[node] = workspace.apply(self._scope, node)
        except ShapeError as error:
            self.inner.failures[node] = str(error)
        else:
            workspace.facts.update(zip(values, applied.step.outputs if applied else ()))
        return node

    def store(self, data: ArrayLike, dtype: Any = None) -> ir.Value:
        """A constant. Python integers become int64. A small one that the graph already has is used again."""
        array = np.asarray(data, np.int64 if dtype is None and isinstance(data, list | tuple) and not data else dtype)
        key = content_of(array) if array.nbytes <= SMALL_BYTES else object()
        known = self.inner.stored.get(key) or self._scope.literals.get(key)
        if known is not None and (key in self.inner.stored or known.is_initializer()):
            return known
        if array.dtype.kind == "O":
            return self.store_tensor(ir.serde.TensorProtoTensor(numpy_helper.from_array(array)), key)
        return self.store_tensor(ir.tensor(np.array(array, order="C")), key)

    def store_tensor(self, tensor: ir.TensorProtocol, key: Hashable = None) -> ir.Value:
        """A constant whose data need not be loaded."""
        if isinstance(
            tensor, ir.serde.TensorProtoTensor | ir.ExternalTensor
        ):  # renaming must not reach the caller's proto
            tensor = ir.serde.deserialize_tensor(ir.serde.serialize_tensor(tensor))
        tensor.name = self._workspace.names.fresh("weight" if key is None else "constant")
        value = self.inner.stored[key or object()] = ir.Value(name=tensor.name, const_value=tensor)
        return value

    def cast(self, x: ir.Value, dtype: int) -> ir.Value:
        """The value in this type, with a Cast only if it has another."""
        return x if self.fact(x).dtype == dtype else self.add("Cast", x, to=dtype)

    def add_with_axes(self, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """A Squeeze or an Unsqueeze, in the form that the opset has."""
        return (
            self.add(op_type, x, self.store(list(axes))) if self.opset >= 13 else self.add(op_type, x, axes=list(axes))
        )

    def place_after(self, value: ir.Value) -> None:
        """Put the new nodes right after the one that makes this value, not before the node that is being rewritten."""
        self.inner.after = value
