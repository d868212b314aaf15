"""A graph that grows one step at a time, keeping the steps that onnxruntime runs."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from support.runtime import is_refusal, session

SYMBOLS = ("a", "b", "c")
MAX_ELEMENTS = 3000
MAX_RANK = 5


@dataclass(repr=False)
class RandomGraph:
    model: onnx.ModelProto
    sizes: dict[str, int]  # it runs at these, on `feeds(sizes)`

    def feeds(self, sizes):
        rng = np.random.default_rng(0)
        shapes = {
            x.name: [sizes[d.dim_param] if d.dim_param else d.dim_value for d in x.type.tensor_type.shape.dim]
            for x in self.model.graph.input
        }
        return {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}

    def disguised(self):
        """The model, at times with input dimensions named as some exporters do: all `None`, or by an untrue formula."""
        model, rng = copy.deepcopy(self.model), random.Random(len(self.model.graph.node))
        first, *others = self.sizes
        names = rng.choice(
            [{}, {}, dict.fromkeys(self.sizes, "None"), dict(zip(others, (f"{first} + 1", f"2*{first}")))]
        )
        for dim in (dim for x in model.graph.input for dim in x.type.tensor_type.shape.dim if dim.dim_param):
            dim.dim_param = names.get(dim.dim_param, dim.dim_param)
        return model

    def __repr__(self):
        return f"{onnx.printer.to_text(self.model)}\nat {self.sizes}"


class Unsuitable(Exception):
    """Raised by a step that does not suit its input or the opset."""


def suits(condition):
    if not condition:
        raise Unsuitable


class Builder:
    """A step is a function of a Builder and a float tensor's name. It adds nodes, and names a float result."""

    def __init__(self, rng, opset):
        self.rng, self.opset = rng, opset
        self.nodes, self.weights, self.names, self.extra_outputs = [], [], 0, []
        self.types = {}  # of the extra outputs that are not floats, on which no later step builds
        declared = {
            f"x{at}": [rng.choice((*SYMBOLS, *SYMBOLS, 1, 2, 3, 4)) for _ in range(rng.choice((1, 2, 2, 3, 3, 4, 4)))]
            for at in range(rng.randint(1, 2))
        }
        declared["x0"][rng.randrange(len(declared["x0"]))] = SYMBOLS[0]
        self.inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, dims) for name, dims in declared.items()]
        self.sizes = {name: rng.randint(2, 6) for name in SYMBOLS if any(name in dims for dims in declared.values())}
        self.shapes = {name: [self.sizes.get(size, size) for size in dims] for name, dims in declared.items()}

    def attempt(self, step):
        """Add a step, and say whether it stays."""
        counts = len(self.nodes), len(self.weights), len(self.extra_outputs)
        try:
            name = step(self, self.pick())
            self.shapes |= {
                each: self._shape_of(each) for each in (*self.extra_outputs, name) if each not in self.shapes
            }
        except Unsuitable:
            del self.nodes[counts[0] :], self.weights[counts[1] :], self.extra_outputs[counts[2] :]
            return False
        return True

    def _shape_of(self, name):
        graph = self._graph([])
        try:
            (result,) = session(graph.model).run([name], graph.feeds(self.sizes))
        except Exception as error:
            raise Unsuitable if is_refusal(error) or self.opset < 11 else error from None  # steps know no older forms
        suits(np.prod(np.maximum(result.shape, 1)) <= MAX_ELEMENTS and result.ndim <= MAX_RANK)
        suits(result.size or self.chance(0.3))  # or most graphs would end up empty
        return list(result.shape)

    def finished(self):
        read = {name for node in self.nodes for name in node.input}
        made = list(self.shapes)[len(self.inputs) :]
        return self._graph(
            helper.make_tensor_value_info(name, self.types.get(name, TensorProto.FLOAT), [None] * self.rank(name))
            for name in made
            if name not in read or name in (made[-1], *self.extra_outputs) or self.chance(0.1)
        )

    def also_output(self, name, dtype=TensorProto.FLOAT):
        if dtype != TensorProto.FLOAT:
            self.types[name] = dtype
        self.extra_outputs.append(name)
        return name

    def _graph(self, outputs):
        graph = helper.make_graph(self.nodes, "random", self.inputs, list(outputs), self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)
        return RandomGraph(model, self.sizes)

    # Choices

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def one_of(self, *choices):
        return self.rng.choice(choices)

    def pick(self):
        """Often the newest tensor, so that chains are long; else any, so that some have several readers."""
        names = [name for name in self.shapes if name not in self.types]
        return names[-1] if self.chance(0.6) else self.rng.choice(names)

    def rank(self, x):
        return len(self.shapes[x])

    def axes(self, rank, count=None):
        """Distinct axes, counted from either end."""
        suits(rank)
        chosen = self.rng.sample(range(rank), count or self.one_of(1, self.rng.randint(1, rank)))
        return [axis - rank * self.chance(0.3) for axis in chosen]

    def axis(self, x):
        return self.axes(self.rank(x), 1)[0]

    def since(self, opset, **attributes):
        """These attributes, if the graph's opset has them."""
        return attributes if self.opset >= opset else {}

    # Nodes

    def name(self):
        self.names += 1
        return f"t{self.names}"

    def node(self, op_type, *inputs, outputs=1, **attributes):
        """An input is a name, or numbers to store."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, f"n{names[0][1:]}", **attributes))
        return names[0] if outputs == 1 else names

    def listing(self, op_type, x, since, attribute, values, **attributes):
        """A node whose list attribute became its second input in opset `since`."""
        if self.opset >= since:
            return self.node(op_type, x, values, **attributes)
        return self.node(op_type, x, **{attribute: values}, **attributes)

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype({"f": np.float32, "i": np.int64}.get(array.dtype.kind, array.dtype))
        self.weights.append(numpy_helper.from_array(array, name := self.name()))
        return name

    def weight(self, *shape):
        suits(np.prod(shape) <= MAX_ELEMENTS)
        return self.constant(np.random.default_rng(self.names).uniform(-1, 1, shape))

    def floats(self, x):
        return self.node("Cast", x, to=TensorProto.FLOAT)

    def subgraph(self, build, *input_types):
        """`build` takes the inputs' names, and gives the outputs'."""
        outer, self.nodes = self.nodes, []
        try:
            inputs = [helper.make_value_info(self.name(), kind) for kind in input_types]
            results = [self.node("Identity", name) for name in build(*(x.name for x in inputs))]
            return helper.make_graph(self.nodes, self.name(), inputs, [onnx.ValueInfoProto(name=x) for x in results])
        finally:
            self.nodes = outer
