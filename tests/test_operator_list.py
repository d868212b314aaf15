"""docs/operators.md is made from the registry. To rewrite it: python tests/test_operator_list.py"""

import textwrap
from pathlib import Path

import shapewise.ops  # noqa: F401
from shapewise.opkit.registry import registered

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
INTRODUCTION = """# Supported operators

Each of these has a rule for its shape, type, requirements and cost. Standard operators are covered from opset 7 to
the newest. The default domain also holds a few that onnxruntime puts there. For any other operator, shapewise
[falls back](analysis.md#operators-without-a-rule), or you can [add a rule](python.md#custom-operators).
[PyTorch programs](torch.md) have their own.

An operator with an [index map](python.md#index-maps) can be tiled, and given a batch, along the axes on which it is
independent. The others are opaque. Each map is tested against onnxruntime, or against ONNX's reference evaluator where
onnxruntime has no kernel for the CPU.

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
