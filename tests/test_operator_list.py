"""docs/operators.md is made from the registry. To rewrite it: python tests/test_operator_list.py"""

import textwrap
from pathlib import Path

import shapewise.ops  # noqa: F401
from shapewise.opkit.registry import registered

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
INTRODUCTION = """# Supported operators

shapewise derives the output shapes, types, requirements and cost of each operator on this page. Standard operators are
covered from opset 7 to the newest. The list for ai.onnx includes a few operators that onnxruntime adds to that domain.
For any other operator, shapewise [falls back on other sources](analysis.md#operators-without-a-rule), or you can
[add a rule](python.md#custom-operators). [PyTorch programs](torch.md) have their own operators.

An [index map](python.md#index-maps) says which input elements an operator reads for each output element. With a map,
the optimiser can tile the operator to save memory, and `reshape` can pass a larger batch through it. An *opaque*
operator has no map. It is analysed like any other, but is never tiled. Each map is tested against onnxruntime, or
against ONNX's reference evaluator if onnxruntime has no CPU kernel for the operator.

This page is generated: `python tests/test_operator_list.py` rewrites it.
"""


def section(domain, operators):
    mapped = [name for name, operator in operators.items() if operator.index_map]
    lists = {"With an index map": mapped, "Opaque": [name for name in operators if name not in mapped]}
    paragraphs = (f"**{title} ({len(names)}):** {', '.join(names)}" for title, names in lists.items() if names)
    return f"\n## {domain} ({len(operators)})\n" + "".join(f"\n{textwrap.fill(text, 120)}\n" for text in paragraphs)


def page():
    by_domain = {}
    for (domain, op_type), (operator, *_) in sorted(registered().items()):
        if operator.rule.__module__.startswith("shapewise.ops.") and domain != "aten":
            by_domain.setdefault(domain or "ai.onnx", {})[op_type] = operator
    return INTRODUCTION + "".join(section(*each) for each in by_domain.items())


def test_the_list_is_current():
    assert PAGE.read_text(encoding="utf-8") == page()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
