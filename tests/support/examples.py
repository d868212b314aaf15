"""Running the worked examples of other projects with only their imports changed."""

import ast
import contextlib
import io
import re

from support.shared import SHARED

_IMPORTS = {
    r"import onnx_light\.onnx\.defs as": "import shapewise.compat.defs as",
    r"import onnx_light\.onnx\b": "import onnx",
    r"from (yobx|onnx_light|onnx_diagnostic)[\w.]* import": "from shapewise.compat import",
}


def code_of(name):
    """The statements of an example, which stand between paragraphs of prose and printed output."""
    text = (SHARED / "spec" / f"{name}.txt").read_text(encoding="utf-8")
    code = text if _is_code(text) else "\n".join(_code_blocks(text))
    for theirs, ours in _IMPORTS.items():
        code = re.sub(f"^{theirs}", ours, code, flags=re.MULTILINE)
    return code


def _code_blocks(text):
    blocks = []
    for paragraph in re.split(r"\n\n+(?=\S)", text):
        if _is_code(paragraph):
            blocks.append(paragraph)
    return blocks


def _is_code(text):
    try:
        statements = ast.parse(text).body
    except SyntaxError:
        return False
    defined_elsewhere = re.match(r"(added|S) += |[A-Z]\w+\(", text)  # a sketch of the graph, not a statement
    return not defined_elsewhere and any(
        not isinstance(statement, ast.Expr | ast.AnnAssign) or isinstance(statement.value, ast.Call | ast.Dict)
        for statement in statements
    )


def run_example(name):
    """What the example prints, and its variables."""
    variables, printed = {}, io.StringIO()
    with contextlib.redirect_stdout(printed):
        exec(code_of(name), variables)
    return printed.getvalue(), variables


def not_shown(name, printed):
    """The printed lines that the example's page does not show."""
    page = (SHARED / "spec" / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in printed.splitlines() if line not in page]
