"""Exports under the patches give eager torch's values in every configuration of two broadcast sizes."""

import pytest

import shapewise as sw
from shapewise.torch import torch_export_patches

from support.programs import torch

F, Dim = torch.nn.functional, torch.export.Dim
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # torch's own

CONFIGURATIONS = [(1, 1), (1, 4), (5, 1), (4, 4)]
EXAMPLES = [(3, 3), (1, 3), (1, 1)]


def add_in_place(x, y):
    return (x * y).add_(y).gt_(x)


def copy_in_place(x, y):
    return (x * y).copy_(y)


# Both operands have the shape (size, 2, 2). Every result starts with the broadcast size.
ELEMENTWISE = {
    "mul": lambda x, y: x * y,
    "where": lambda x, y: torch.where(x > y, x, y),
    "maximum": torch.maximum,
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 1.0),
    "add_": add_in_place,
    "copy_": copy_in_place,
    "view": lambda x, y: (x + y).view(-1, 4),
    "sum": lambda x, y: torch.cat([x + y, x - y], 1).sum(1),
    "transposed": lambda x, y: (x.mT * y).reshape(-1, 4),
    "size": lambda x, y: torch.ones((x * y).shape[0]),
}
EXPANDING = {
    "expand_as": lambda x, y: x.expand_as(x + y).flatten().view(-1, 4),
    "linear": lambda x, y: F.linear((x + y).transpose(0, 1), torch.ones(3, 2), torch.ones(3)).transpose(0, 1),
    "matmul": lambda x, y: x @ y,
    "einsum": lambda x, y: torch.einsum("...ij,...jk->...ik", x, y),
    "attention": lambda x, y: F.scaled_dot_product_attention(x[:, None], y[:, None], y[:, None], x[:, None]),
    "broadcast_tensors": lambda x, y: torch.stack(torch.broadcast_tensors(x, y), 1),
    "cosine_similarity": F.cosine_similarity,
}
OPERATORS = ELEMENTWISE | EXPANDING


class Table(torch.nn.Module):
    """Many operators in one export, which is far quicker than one each. A stray guard in any fails them all."""

    def __init__(self, operators):
        super().__init__()
        self.operators = operators

    def forward(self, x, y):
        return {name: operator(x, y) for name, operator in self.operators.items()}


def inputs(*sizes):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(size, 2, 2, generator=generator) for size in sizes)


def export(model, example, p=Dim.DYNAMIC, q=Dim.DYNAMIC, **options):
    return torch.export.export(model, inputs(*example), dynamic_shapes=({0: p}, {0: q}), **options)


def assert_as_eager(run, model, configurations=CONFIGURATIONS):
    for sizes in configurations:
        torch.testing.assert_close(run(*inputs(*sizes)), model(*inputs(*sizes)))


def leading_sizes(program):
    return [str(node.meta["val"].shape[0]) for node in program.graph.output_node().args[0]]


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_programs_run_all_four_configurations(example):
    model = Table(OPERATORS)
    with torch_export_patches():
        program = export(model, example)
        decomposed = program.run_decompositions()
    for result in program, decomposed:
        assert all(size.startswith("Max(") for size in leading_sizes(result))
        assert_as_eager(result.module(), model)
        with pytest.raises(RuntimeError, match="must match"):
            result.module()(*inputs(2, 3))


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_onnx_files_run_all_four_configurations(example):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    model = Table(OPERATORS).eval()
    with torch_export_patches():
        shapes = ({0: Dim("p")}, {0: Dim("q")})
        proto = torch.onnx.export(model, inputs(*example), dynamic_shapes=shapes, verbose=False).model_proto
    session = runtime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])

    def run(x, y):
        return dict(zip(OPERATORS, map(torch.tensor, session.run(None, {"x": x.numpy(), "y": y.numpy()}))))

    assert_as_eager(run, model)
    with pytest.raises(Exception, match=r"(?i)broadcast|expand"):
        run(*inputs(2, 3))
    analysis = sw.analyze(proto)
    for output in proto.graph.output:
        assert sw.Dim(output.type.tensor_type.shape.dim[0].dim_param) == sw.Dim("max(p,q)")
        assert analysis.shape(output.name)[0] == sw.Dim("max(p,q)")


@pytest.mark.parametrize(
    ("p", "q", "options"),
    [(Dim.AUTO, Dim.AUTO, {}), (Dim("p", max=8), Dim("q", min=1), {}), (Dim.DYNAMIC, Dim.DYNAMIC, {"strict": True})],
    ids=["auto", "named", "strict"],
)
def test_each_way_to_ask_for_a_dynamic_size(p, q, options):
    model = Table({name: OPERATORS[name] for name in ("mul", "matmul")})
    with torch_export_patches():
        program = export(model, (3, 3), p, q, **options)
    assert_as_eager(program.module(), model)


def test_zero_against_one_is_zero():
    model = Table({name: OPERATORS[name] for name in ("mul", "where", "sum", "size")})
    with torch_export_patches():
        program = export(model, (3, 3))
        decomposed = program.run_decompositions()
    for result in program, decomposed:
        assert_as_eager(result.module(), model, [(0, 1), (1, 0), (0, 0)])


@pytest.mark.parametrize("size", [Dim("n"), 2 * Dim("n")], ids=["same", "derived"])
def test_one_dim_on_both_inputs_stays_one_size(size):
    with torch_export_patches():
        program = export(Table({"mul": torch.mul}), (4, 4), size, size)
    assert "Max" not in leading_sizes(program)[0]
    with pytest.raises(AssertionError, match="Guard failed"):
        program.module()(*inputs(2, 4))


@pytest.mark.parametrize(
    ("operator", "p", "q", "message"),
    [
        (lambda x, y: x + torch.ones(3, 2, 2), Dim("p"), Dim("q"), "Constraints violated"),
        (lambda x, y: x + torch.ones(3, 2, 2), Dim.DYNAMIC, Dim.DYNAMIC, "static shape|specialized"),
        (lambda x, y: torch.cat([x, y], 1), Dim("p"), Dim("q"), "must always be equal"),
        (torch.mul, Dim("p", min=2), Dim("q", min=2), "must always be equal"),
        (lambda x, y: x[1:] + x, Dim.DYNAMIC, Dim.DYNAMIC, "must match"),
        (lambda x, y: x if x.shape[0] < 5 else y, Dim("p"), Dim("q"), "Constraints violated"),
    ],
    ids=["constant", "constant-dynamic", "cat", "never-one", "off-by-one", "branch"],
)
def test_real_constraints_still_raise(operator, p, q, message):
    with torch_export_patches(), pytest.raises((RuntimeError, ValueError), match=message):
        export(Table({"result": operator}), (3, 3), p, q)


class Decoder(torch.nn.Module):
    """Attention as Llama has it: grouped heads, a causal mask, and a test of the length in Python."""

    def __init__(self):
        super().__init__()
        self.embed, self.project = torch.nn.Embedding(10, 8), torch.nn.Linear(8, 16)

    def forward(self, tokens, mask):
        batch, length = tokens.shape
        query, key, value = (
            self.project(self.embed(tokens)).view(batch, length, 8, 2).transpose(1, 2).split([4, 2, 2], 1)
        )
        key, value = (part[:, :, None].expand(-1, -1, 2, -1, -1).reshape(batch, 4, length, 2) for part in (key, value))
        allowed = mask[:, None, None, :].bool()
        if length > 1:
            allowed = allowed & torch.ones(length, length, dtype=torch.bool).tril()
        mixed = F.scaled_dot_product_attention(query, key, value, allowed)
        return mixed.transpose(1, 2).contiguous().view(batch, length, 8)


@pytest.mark.parametrize("axes", [{0: Dim("batch"), 1: Dim("seq")}, {0: Dim.AUTO, 1: Dim.AUTO}], ids=["named", "auto"])
def test_a_decoder_still_takes_one_token(axes):
    def feeds(*shape):
        return torch.randint(10, shape), torch.ones(shape, dtype=torch.int64)

    model = Decoder()
    with torch_export_patches():
        program = torch.export.export(model, feeds(2, 3), dynamic_shapes=(axes, axes))
    for shape in (1, 1), (1, 4), (3, 1), (3, 5):
        given = feeds(*shape)
        torch.testing.assert_close(program.module()(*given), model(*given))
