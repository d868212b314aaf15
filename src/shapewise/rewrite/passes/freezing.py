"""Writing sizes into a model's inputs, which then accept no others."""

from __future__ import annotations

from collections.abc import Mapping

from shapewise.analysis import SizedModel
from shapewise.dims import Size
from shapewise.errors import UsageError
from shapewise.infer.derive import certain_trace
from shapewise.infer.program import Program
from shapewise.opkit.containers import OptionalValue
from shapewise.opkit.tensor import Fact
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.interface import dim_protos
from shapewise.rewrite.request import Done, Request


def fix_sizes(model: SizedModel, request: Request) -> Done | None:
    return Done(frozen(model, request.fix), is_new_baseline=True) if request.fix else None


def frozen(general: SizedModel, sizes: Mapping[str, object]) -> SizedModel:
    """The model with these sizes in its inputs. A dimension that they do not settle keeps its name."""
    sized, editor, graph = general.at(sizes), Editor(general), general.source.proto.graph
    for name, declared in general.program.inputs.items():
        for axis, (old, new) in enumerate(zip(_dims(declared), _dims(sized.fact(name)))):
            if new != old:
                editor.resize(name, axis, new)
    program = Program(editor.draft())
    if left := [name for name in sized.sizes if name in program.symbols or name not in general.symbols]:
        raise UsageError(f"cannot fix {left[0]}, which is not a dimension of an input tensor")
    facts = certain_trace(program).facts
    for value in (*graph.output, *graph.value_info):
        name, dims = value.name, dim_protos(value)
        if name in facts and len(dims) == len(_dims(facts[name])):
            for axis, (dim, old, new) in enumerate(zip(dims, _dims(general.walked(name)), _dims(facts[name]))):
                if isinstance(new, int) and (new != old or dim.dim_param in sizes):
                    editor.resize(name, axis, new)
    return editor.finish()


def _dims(fact: Fact) -> tuple[Size, ...]:
    return tuple((fact.content if isinstance(fact, OptionalValue) else fact).dims or ())
