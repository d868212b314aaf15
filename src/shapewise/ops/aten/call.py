"""What all nodes of an exported torch program share: torch has worked out their shapes, and attributes carry them.

| Attribute | Holds |
|---|---|
| `results` | For each output, its element type and then its sizes, as formulas |
| `operands` | For each input, the name of the argument that it is |
| `sized` | Set where one more input follows those, which is not read: it shows that each run does this work |
| `unknowns` | For each size that depends on the data and first appears here, its name and its bounds |
| `buffer` | Whether the output is a view of the first input, or that input after a mutation |
| `rearranged` | The inputs that show their memory in part or in another order |
| `strided` | The inputs whose strides make a kernel copy them, unless it is one that follows any strides |
| `channels_last` | Set on a convolution whose input has that layout |
| `fast_path` | Set on attention that an eager nn.MultiheadAttention may run in its fused kernel |
| `clauses` | Conditions, all of which hold |

The text of a size, a result, an unknown or a clause is a label, under which `op.formulas` holds the object.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from shapewise.dims import Size, product
from shapewise.dims.expr.atoms import Symbol
from shapewise.dims.expr.core import atom_of
from shapewise.graph.dtypes import BOOL
from shapewise.graph.records import Graph
from shapewise.io.formulas import ResultType, Rounded
from shapewise.opkit.op import Op
from shapewise.opkit.registry import ANY_OPERATOR, operator
from shapewise.opkit.tensor import Tensor, Undetermined
from shapewise.opkit.trace import Clause
from shapewise.ops.onnx.control.branches import if_

DOMAIN = "aten"
VIEW, MUTATION = "view", "mutation"


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SELECTING = words("nonzero nonzero_numpy argwhere where unique_consecutive unique_dim _unique _unique2")


class Call:
    """A node's arguments by their names in the operator's schema, and its results."""

    def __init__(self, op: Op, known: Mapping[str, Size] | None = None) -> None:
        """`known` gives sizes for some of the unknowns that the node declares."""
        self.op = op
        self._roles: tuple[str, ...] = op.attribute("operands", ())
        for label in op.attribute("unknowns", ()):
            name, low, high, rounded = op.formulas.unknowns[label]
            if known and name in known:
                op.define(name, known[name])
            else:
                op.define(name, _rounded(op, rounded) if rounded else op.unknown(self._bound(high), low))
        self.results = [Tensor(dtype, map(op.resolved, sizes)) for dtype, sizes in _declared(op)]
        if op.attribute("sized"):
            op.reads(len(op.inputs) - 1, 0)

    def _bound(self, stated: int | None) -> Size | None:
        """An unknown's upper bound: the one that torch states, or the number of elements that are selected from."""
        op, bounds = self.op, list[Size]([] if stated is None else [stated])
        if op.op_type in _SELECTING:
            bounds.append(self.first.size)
        elif op.op_type == "masked_select":
            bounds.append(product(op.broadcast(self.first.shape, self["mask"].shape)))
        elif op.op_type == "index" and [index.dtype for index in self.tensors("indices")] == [BOOL]:
            bounds.append(self["indices"].size)
        return op.minimum(bounds[0], bounds[-1]) if bounds else None

    @property
    def first(self) -> Tensor:
        tensor: Tensor = self.op.inputs[0]
        return tensor

    @property
    def result(self) -> Tensor:
        return self.results[0]

    def tensors(self, *roles: str) -> list[Tensor]:
        return [tensor for role, tensor in zip(self._roles, self.op.inputs) if role in roles]

    def __getitem__(self, role: str) -> Tensor:
        if role not in self._roles:
            raise Undetermined(f"its argument {role!r} is no tensor")
        return self.tensors(role)[0]

    def require_broadcasting(self, but_for: int = 0) -> None:
        """The operands broadcast, but for their last axes. A program that gives max(p,q) need not say so itself."""
        if operands := self.tensors(*self._roles):  # torch.div takes two numbers too
            if self.op.attribute("buffer") == MUTATION and not but_for:  # what is written to does not stretch
                for operand in operands[1:]:
                    self.op.require_broadcastable(operand.shape, self.first.shape)
            else:
                self.op.broadcast(*(x.shape[: max(x.rank - but_for, 0)] for x in operands))

    def sizes(self, name: str) -> list[Size]:
        """An argument that is a whole number or a list of them."""
        value: Any = self.op.attribute(name)
        if value is None:
            raise Undetermined(f"its argument {name!r} has no formula")
        items = value if isinstance(value, tuple) else (value,)
        return [self.op.resolved(self.op.formulas.sizes[item]) if isinstance(item, str) else item for item in items]


Cost: TypeAlias = Callable[[Op, Call], None]


def aten(names: str, *, overwrites: bool | Collection[int] = False, random: bool = False) -> Callable[[Cost], Cost]:
    """Register a function that states the cost of these operators, and of their in-place forms.

    `overwrites` lists the inputs whose buffers the output may take (True: any).
    """

    def register(cost: Cost) -> Cost:
        @operator(*names.split(), *(f"{name}_" for name in names.split()), domain=DOMAIN, random=random)
        def rule(op: Op, *inputs: Tensor, buffer: str = "", rearranged: tuple[int, ...] = ()) -> list[Tensor]:
            call = Call(op)
            allowed = range(len(inputs) if overwrites else 0) if isinstance(overwrites, bool) else overwrites
            safe = [at for at in allowed if at not in rearranged]
            op.buffers(view=bool(buffer), mutates=buffer == MUTATION, inplace=safe)
            if buffer != VIEW:
                try:
                    cost(op, call)
                except Undetermined as reason:
                    op.provisional()  # numbers may have a cost where symbols have no formula
                    op.uncosted(f"its cost is unknown: {reason}")
            return call.results

        return cost

    return register


@aten(ANY_OPERATOR)
def any_other(op: Op, call: Call) -> None:
    op.uncosted(f"there is no cost rule for {op.op_type}")


@aten("reserve")
def reserve(op: Op, call: Call) -> None:
    """Memory that a step of training takes outside autograd. What fills it is counted elsewhere, or not at all."""
    op.writes(0, 0)


@aten("optimizer_step accumulate_gradients")
def optimizer_step(op: Op, call: Call) -> None:
    """Its operand is the memory that it updates, as bytes. `moved` has those of the weights and the gradients too."""
    op.reads(0, *call.sizes("moved"))
    op.flops(*call.sizes("flops"))


@operator("guard", domain=DOMAIN)
def guard(op: Op, *inputs: Tensor, clauses: tuple[str, ...] = (), assumptions: tuple[str, ...] = ()) -> list[Tensor]:
    for label in clauses:
        op.require(*_clause(op, label))
    for assumption in assumptions:
        op.assume(assumption)
    for at in range(len(inputs)):
        op.reads(at, 0)
    return []


@operator("cond", domain=DOMAIN)
def cond(
    op: Op, *inputs: Tensor, then_branch: Graph, else_branch: Graph, clauses: tuple[str, ...] = ()
) -> list[Tensor]:
    fails = [product(relation.negated().indicator() for relation in _clause(op, label)) for label in clauses]
    flag = Tensor(BOOL, (), [product(1 - each for each in fails)] if clauses else None)
    merged = if_(op, flag, then_branch=then_branch, else_branch=else_branch)
    known = {
        atom.name: size
        for declared, fact in zip(_declared(op), merged)
        for atom, size in zip(map(atom_of, declared.shape), fact.dims or ())
        if isinstance(atom, Symbol)
    }
    return Call(op, known).results


def _rounded(op: Op, size: Rounded) -> Size:
    operands = {name: op.resolved(each) for name, each in size.operands.items()}
    numbers = {name: each for name, each in operands.items() if isinstance(each, int)}
    if len(numbers) == len(operands) and (exact := size.compute(numbers)) is not None:
        return exact
    op.provisional()
    return op.approximately(op.resolved(size.about))


def _clause(op: Op, label: str) -> Clause:
    return tuple(relation.map(op.resolved) for relation in op.formulas.clauses[label])


def _declared(op: Op) -> list[ResultType]:
    return [op.formulas.results[label] for label in op.attribute("results", ())]
