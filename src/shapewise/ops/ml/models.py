"""The estimators of ai.onnx.ml: linear models, support vector machines and tree ensembles."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from shapewise.dims import Size, ge, gt
from shapewise.graph.dtypes import FLOAT, INT64, STRING
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.ml.features import ML, table_shape

Key = TypeVar("Key", bound=Hashable)

_LEAF = "LEAF"


def _scores(op: Op, samples: Size, width: int, dtype: int = FLOAT) -> Tensor:
    if op.attribute("post_transform") not in (None, "NONE", 0):
        op.flops(3, samples, width)  # as for Softmax and Sigmoid
    return Tensor(dtype, (samples, width))


def _classes(op: Op) -> tuple[int, int]:
    """The type of the labels, and how many there are."""
    if names := op.attribute("classlabels_strings"):
        return STRING, len(names)
    return INT64, len(op.attribute("classlabels_ints") or op.attribute("classlabels_int64s", ()))


@operator("LinearRegressor", domain=ML, index_map="batch")
def linear_regressor(
    op: Op, x: Tensor, *, coefficients: Sequence[float], intercepts: Sequence[float] = (), targets: int = 1
) -> Tensor:
    return _scores(op, _linear(op, x, len(coefficients), targets, bool(intercepts)), targets)


@operator("LinearClassifier", domain=ML, index_map="batch")
def linear_classifier(
    op: Op, x: Tensor, *, coefficients: Sequence[float], intercepts: Sequence[float] = ()
) -> list[Tensor]:
    dtype, classes = _classes(op)
    planes = len(intercepts) or classes
    samples = _linear(op, x, len(coefficients), planes, bool(intercepts))
    return [Tensor(dtype, [samples]), _scores(op, samples, 2 if (planes, classes) == (1, 2) else planes)]


def _linear(op: Op, x: Tensor, coefficients: int, planes: int, biased: bool) -> Size:
    samples, features = table_shape(x)
    op.require(ge(coefficients, features * planes))
    op.macs(samples, features, planes)
    op.flops(samples, planes * biased)
    return samples


def _kernel_products(op: Op, x: Tensor, vectors: int, stored: int) -> Size:
    """Each sample against each of so many vectors, which together have `stored` elements."""
    samples, features = table_shape(x)
    op.macs(samples, vectors, op.require_equal(features, stored // max(1, vectors)))
    op.flops(samples, vectors)
    return samples


@operator("SVMRegressor", domain=ML, index_map="batch")
def svm_regressor(
    op: Op, x: Tensor, *, coefficients: Sequence[float], support_vectors: Sequence[float] = (), n_supports: int = 0
) -> Tensor:
    samples = _kernel_products(op, x, n_supports or 1, len(support_vectors if n_supports else coefficients))
    op.macs(samples, n_supports)
    return _scores(op, samples, 1)


@operator("SVMClassifier", domain=ML, index_map="batch")
def svm_classifier(
    op: Op,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    prob_a: Sequence[float] = (),
) -> list[Tensor]:
    dtype, classes = _classes(op)
    vectors = sum(vectors_per_class)
    samples = _kernel_products(op, x, vectors or classes, len(support_vectors if vectors else coefficients))
    op.macs(samples, vectors, classes - 1)
    # Without probabilities, there is a score for each pair of classes.
    width = max(2, classes * (classes - 1) // 2) if vectors and not prob_a else classes
    return [Tensor(dtype, [samples]), _scores(op, samples, width)]


@operator("TreeEnsembleRegressor", domain=ML, index_map="batch")
def tree_regressor(op: Op, x: Tensor, *, n_targets: int) -> Tensor:
    return _scores(op, _walk_numbered_trees(op, x), n_targets)


@operator("TreeEnsembleClassifier", domain=ML, index_map="batch")
def tree_classifier(op: Op, x: Tensor) -> list[Tensor]:
    dtype, classes = _classes(op)
    samples = _walk_numbered_trees(op, x)
    return [Tensor(dtype, [samples]), _scores(op, samples, classes)]


@operator("TreeEnsemble", domain=ML, index_map="batch")
def tree_ensemble(
    op: Op, x: Tensor, *, n_targets: int, tree_roots: Sequence[int], nodes_featureids: Sequence[int]
) -> Tensor:
    sides = [
        zip(op.attribute(f"nodes_{side}nodeids"), op.attribute(f"nodes_{side}leafs")) for side in ("true", "false")
    ]
    children = {at: [child for child, is_leaf in pair if not is_leaf] for at, pair in enumerate(zip(*sides))}
    return _scores(op, _walk_trees(op, x, tree_roots, children, nodes_featureids), n_targets, x.dtype)


def _walk_numbered_trees(op: Op, x: Tensor) -> Size:
    fields = ("treeids", "nodeids", "modes", "truenodeids", "falsenodeids", "featureids")
    roots: dict[int, tuple[int, int]] = {}
    children, features = {}, []
    for tree, node, mode, yes, no, feature in zip(*(op.attribute(f"nodes_{field}") for field in fields)):
        roots.setdefault(tree, (tree, node))
        if mode != _LEAF:
            children[tree, node] = (tree, yes), (tree, no)
            features.append(feature)
    return _walk_trees(op, x, roots.values(), children, features)


def _walk_trees(
    op: Op, x: Tensor, roots: Iterable[Key], children: Mapping[Key, Sequence[Key]], tested: Sequence[int]
) -> Size:
    """Each tree costs the comparisons on its longest path, and one sum. `children` has the nodes that compare."""
    samples, features = table_shape(x)
    op.require(gt(features, max(tested, default=0)))
    unvisited, work = dict(children), 0
    for root in roots:
        level = [root]
        while branches := [unvisited.pop(node) for node in level if node in unvisited]:
            level = [child for branch in branches for child in branch]
            work += 1
        work += 1
    op.flops(samples, work)
    return samples
