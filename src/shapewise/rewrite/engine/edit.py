"""Edit: what a rule asks about the graph, and the nodes and constants that it proposes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray
from onnx import numpy_helper

from shapewise.analysis import Roles
from shapewise.dims import Relation, Size, eq, ge, symbols_of
from shapewise.errors import ShapeError
from shapewise.graph.dtypes import BOOL, FLOAT, FLOATS, INTEGERS
from shapewise.infer.one_node import Applied
from shapewise.opkit.node_map import NodeMap
from shapewise.opkit.registry import Operator, find_operator
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.requirements import Enforced
from shapewise.rewrite.engine.workspace import NO_FACT, SMALL_BYTES, Scope, Workspace, content_of
from shapewise.rewrite.options import Options

Operand: TypeAlias = ir.Value | ArrayLike | None  # data becomes a constant, and None leaves an input out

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


class Rewiring(NamedTuple):
    """A change to a node that stays."""

    inputs: Mapping[int, ir.Value]
    attributes: Mapping[str, Any]  # None removes one


class Proposal:
    """What an Edit has gathered and not yet committed. Rules see only the Edit, and the engine reads this."""

    def __init__(self, workspace: Workspace, scope: Scope) -> None:
        self.workspace, self.scope = workspace, scope
        self.edit = Edit(self)
        self.passed: set[ir.Node] = set()  # the nodes that this sweep has left behind
        self.begin("", 0)
        self.clear()

    def begin(self, hint: str, matched: int, keeps_every_bit: bool = False, is_named: bool = False) -> None:
        """`hint` is the stem of new values' names, and `matched` counts the nodes of the rule's pattern."""
        self.hint, self.matched = hint, matched
        self.keeps_every_bit, self.is_named = keeps_every_bit, is_named
        self.is_provisional = False  # the rule must see this node again in the next sweep, even if nothing changes
        self.nonempty_before = self.scope.nonempty  # to go back to, if the proposal is dropped
        self.all_ones_before = self.workspace.all_ones  # likewise

    def clear(self) -> None:
        """Hold nothing, once the proposal has been committed or dropped."""
        self.nodes: dict[ir.Node, Applied | None] = {}
        self.rewired: dict[ir.Node, Rewiring] = {}
        self.failures: dict[ir.Node, str] = {}  # why a new node cannot run
        self.handed_on: dict[ir.Node, list[Enforced]] = {}  # requirements that new nodes take over
        self.stored: dict[Hashable, ir.Value] = {}
        self.evaluated: set[ir.Value] = set()  # old values whose replacements come from running their own nodes
        self.after: ir.Value | None = None
        self.inlined: ir.Graph | None = None  # a body of the current node, whose nodes replace it


class Edit:
    """Nothing that a rule adds enters the graph unless the rule returns a replacement, and that is accepted."""

    def __init__(self, proposal: Proposal) -> None:
        self._proposal, self._workspace, self._scope = proposal, proposal.workspace, proposal.scope
        self.memory: dict[Hashable, Any] = {}  # the rules' own notes, which last for one sweep over the graph

    # Questions

    @property
    def graph(self) -> ir.Graph:
        return self._scope.graph

    @property
    def main_graph(self) -> ir.Graph:
        return self._workspace.model.graph

    @property
    def initializers(self) -> list[ir.Value]:
        """Those of this graph, without the ones that are only waiting to be deleted."""
        orphans = self._workspace.orphans
        return [each for each in self.graph.initializers.values() if each not in orphans or each.uses()]

    @property
    def options(self) -> Options:
        return self._workspace.options

    @property
    def roles(self) -> Roles:
        """The roles in the model before any rule ran. A role may choose what to try, but proves nothing."""
        return self._workspace.roles

    @property
    def is_named(self) -> bool:
        """Whether the user asked for this rule by its name, and so wants it whatever it costs."""
        return self._proposal.is_named

    @property
    def nodes_added(self) -> int:
        return len(self._proposal.nodes)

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

    def decide(self, relation: Relation) -> bool | None:
        """None where it is neither proved nor refuted."""
        return self._scope.decide(relation)

    def at_least_one(self, *sizes: Size) -> bool:
        """Whether that is proved of each."""
        return all(self.holds(ge(size, 1)) for size in sizes)

    def simplest_shape(self, value: ir.Value | None) -> list[Size]:
        """Its shape, without the cases for sizes of 0 where those have been ruled out."""
        return list(map(self._scope.nonempty.simplest, self.fact(value).shape))

    def is_nonempty(self, size: Size) -> bool:
        """Whether it is at least 1. Ruling out empty inputs says nothing of a size that depends on the data."""
        is_from_inputs = symbols_of(size) <= self._workspace.symbols
        return (self.decide if is_from_inputs else self._scope.decide_anywhere)(ge(size, 1)) is True

    def operator(self, node: ir.Node) -> Operator | None:
        """The analysis's rule for a node. None where it has none, or calls a function of the model's."""
        program = self._workspace.program
        if node.op_identifier() in program.functions:
            return None
        return find_operator(node.domain, node.op_type, program.opsets.get(node.domain, 1))

    def index_map(self, node: ir.Node) -> NodeMap:
        """Which elements of its inputs a node reads. Where that is not known, the answers say that it is opaque."""
        try:
            applied = self._workspace.apply(self._scope, node)
        except ShapeError:
            applied = None
        inputs, outputs = ([self.fact(each).dims for each in values] for values in (node.inputs, node.outputs))
        return NodeMap(applied.step.index_map if applied else None, inputs, outputs, lambda a, b: self.same([a], [b]))

    def same(self, left: Sequence[Size], right: Sequence[Size]) -> bool:
        """Whether two shapes are proved equal."""
        return len(left) == len(right) and all(a == b or self.holds(eq(a, b)) for a, b in zip(left, right))

    def same_shape(self, left: ir.Value | None, right: ir.Value | None) -> bool:
        return self.same(self.fact(left).shape, self.fact(right).shape)

    def is_constant(self, value: ir.Value | None) -> bool:
        return value is not None and self._workspace.tensor_of(value) is not None

    def constant(self, value: ir.Value | None) -> NDArray[Any] | None:
        """Its data, which must not be changed, or None if it is no constant. Ask last: this loads a weight."""
        array = None if value is None else self._workspace.array_of(value)
        if array is None and self.is_constant(value):
            raise Refusal(MISSING_WEIGHTS)
        return array

    def leading_bytes(self, value: ir.Value) -> bytes:
        """The start of a constant's data, which tells most weights apart without loading them."""
        if (found := self._workspace.leading_bytes(value)) is None:
            raise Refusal(MISSING_WEIGHTS)
        return found

    def may_round(self, value: ir.Value) -> bool:
        """Whether its last bits may change: no Floor, comparison or the like depends on them."""
        is_float = self.fact(value).dtype not in (*INTEGERS, BOOL)
        return not is_float or not (self._proposal.keeps_every_bit or self._workspace.last_bit.culprit(value))

    def may_flip_zero(self, value: ir.Value) -> bool:
        """Whether a 0 in it may become -0, or the reverse: nothing divides by it."""
        is_float = self.fact(value).dtype not in (*INTEGERS, BOOL)
        return not is_float or not (self._proposal.keeps_every_bit or self._workspace.zero_sign.culprit(value))

    def is_live(self, node: ir.Node | None) -> bool:
        """Whether it is still a node of this graph."""
        return node is not None and node.graph is self._scope.graph and node not in self._workspace.removed

    def comes_earlier(self, node: ir.Node) -> bool:
        """Whether it is sure to run before the node that is being rewritten. The next sweep may know more."""
        is_passed = node in self._proposal.passed
        self._proposal.is_provisional |= not is_passed
        return is_passed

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
        self._proposal.is_provisional = True
        return self.memory.setdefault(key, value)

    # Proposals

    def add(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """A new node of one output. An attribute of None is left out."""
        return self.add_node(op_type, inputs, attributes).outputs[0]

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attributes: Mapping[str, Any],
        outputs: int = 1,
        name: str | None = None,
    ) -> ir.Node:
        """Without a `name`, it is named as its first output."""
        names, (domain, _, op_type) = self._workspace.names, op_type.rpartition(".")
        given = {key: value for key, value in attributes.items() if value is not None}
        operands = self._operands(inputs)
        values = [ir.Value(name=names.fresh(self._proposal.hint)) for _ in range(outputs)]
        name = values[0].name if name is None else names.fresh(name)
        return self._propose(ir.node(op_type, operands, given, domain=domain, outputs=values, name=name))

    def _operands(self, inputs: Sequence[Operand]) -> list[ir.Value | None]:
        """A Python float takes the type of the first input that holds floats, and else is a float32."""
        values = [None if each is None or type(each) is float else self.value(each) for each in inputs]
        if float not in map(type, inputs):
            return values
        dtype = ir.DataType(next((x.dtype for x in map(self.fact, values) if x.dtype in FLOATS), FLOAT)).numpy()
        return [self.store(each, dtype) if type(each) is float else value for each, value in zip(inputs, values)]

    def _propose(self, node: ir.Node) -> ir.Node:
        self._proposal.nodes[node] = None
        try:
            self._proposal.nodes[node] = self._workspace.derive(self._scope, node)
        except ShapeError as error:
            self._proposal.failures[node] = str(error)
        return node

    def add_body(
        self, build: Callable[..., Sequence[ir.Value]], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> ir.Graph:
        """A subgraph of the nodes that `build` adds, given its inputs. Only types and ranks are declared."""
        hint, first = self._proposal.hint, self.nodes_added
        given = [ir.Value(name=self._workspace.names.fresh(hint)) for _ in inputs]
        self._workspace.facts.update(zip(given, inputs))
        results = build(*given)
        for value, fact in zip((*given, *results), (*inputs, *outputs)):
            value.type, value.shape = ir.TensorType(ir.DataType(fact.dtype)), ir.Shape([None] * fact.rank)
        nodes = [node for node in list(self._proposal.nodes)[first:] if node.graph is None]  # not in an inner body
        return ir.Graph(given, results, nodes=nodes, name=results[0].name)

    def value(self, operand: ir.Value | ArrayLike) -> ir.Value:
        return operand if isinstance(operand, ir.Value) else self.store(operand)

    def rewire(self, node: ir.Node, inputs: Mapping[int, Operand], **attributes: Any) -> None:
        """Give a node other inputs, by their places, or other attributes. An attribute of None is removed."""
        values = {at: self.value(each) for at, each in inputs.items() if each is not None}
        self._proposal.rewired[node] = Rewiring(values, attributes)

    def store(self, data: ArrayLike, dtype: Any = None) -> ir.Value:
        """A constant. Python integers become int64. A small one that the graph already has is used again."""
        array = np.asarray(data, np.int64 if dtype is None and isinstance(data, list | tuple) and not data else dtype)
        key = content_of(array) if array.nbytes <= SMALL_BYTES else object()
        known = self._proposal.stored.get(key) or self._scope.literals.get(key)
        if known is not None and (key in self._proposal.stored or known.is_initializer()):
            return known
        if array.dtype.kind == "O":
            return self.store_tensor(ir.serde.TensorProtoTensor(numpy_helper.from_array(array)), key)
        return self.store_tensor(ir.Tensor(np.array(array, order="C")), key)

    def store_tensor(self, tensor: ir.TensorProtocol, key: Hashable = None, stem: str = "weight") -> ir.Value:
        """A constant whose data need not be loaded."""
        if isinstance(tensor, ir.serde.TensorProtoTensor | ir.ExternalTensor):
            # Renaming must not reach the caller's proto.
            tensor = ir.serde.deserialize_tensor(ir.serde.serialize_tensor(tensor))
        tensor.name = self._workspace.names.fresh(stem if key is None else "constant")
        value = self._proposal.stored[key or object()] = ir.Value(name=tensor.name, const_value=tensor)
        return value

    def store_constant(self, value: ir.Value) -> ir.Value | None:
        """The output of a Constant node, as an initializer. A large one is not loaded."""
        if (tensor := self._workspace.tensor_of(value)) is None:
            return None
        array = self._workspace.array_of(value) if tensor.size <= SMALL_BYTES else None
        return self.store(array) if array is not None and array.nbytes <= SMALL_BYTES else self.store_tensor(tensor)

    def store_result(self, value: ir.Value, data: ArrayLike) -> ir.Value:
        """Store the result of running the value's own nodes. Its shape then needs no proof."""
        self._proposal.evaluated.add(value)
        return self.store(data)

    def cast(self, x: ir.Value, dtype: int) -> ir.Value:
        """The value in this type, with a Cast only if it has another."""
        return x if self.fact(x).dtype == dtype else self.add("Cast", x, to=dtype)

    def add_with_axes(self, op_type: str, x: Operand, axes: Sequence[int]) -> ir.Value:
        """A Squeeze, an Unsqueeze or a reduction, in the form that the opset has."""
        first = 13 if op_type in ("Squeeze", "Unsqueeze", "ReduceSum") else 18  # that takes the axes as an input
        return self.add(op_type, x, list(axes)) if self.opset >= first else self.add(op_type, x, axes=list(axes))

    def place_after(self, value: ir.Value) -> None:
        """Put the new nodes right after the one that makes this value, not before the node that is being rewritten."""
        self._proposal.after = value

    def inline(self, body: ir.Graph) -> list[ir.Value]:
        """Move a body of the current node out in front of that node. Returns the body's outputs."""
        self._proposal.inlined = body
        return list(body.outputs)

    def take_as_nonempty(self, shape: Sequence[Size]) -> None:
        """Assume that this shape is not empty, for a kernel that refuses empty tensors. Later rewrites do too."""
        self._scope.nonempty = self._scope.nonempty.including(shape)

    def take_as_all_ones(self, masks: Sequence[ir.Value]) -> None:
        """Assume that these masks are all ones. The rule must add a node that enforces it."""
        self._workspace.all_ones = self._workspace.all_ones.union(masks)
