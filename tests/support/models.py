"""Small models, written in ONNX text."""

import onnx
import onnx.parser


def model(text, opset=21, **other_opsets):
    """`text` is a graph without its name, `(float[N] x) => (y) { y = Relu(x) }`, and any functions after it.

    `com.microsoft`, `ai.onnx.ml` and `local` are imported where the text uses them.
    """
    known = {"com.microsoft": 1, "ai.onnx.ml": 3, "local": 1, **other_opsets}
    opsets = {"": opset, **{domain: version for domain, version in known.items() if f"{domain}." in text}}
    imports = ", ".join(f'"{domain}": {version}' for domain, version in opsets.items())
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> graph {text}")
