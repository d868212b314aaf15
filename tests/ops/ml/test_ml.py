import numpy as np
import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees, session


def floats(count):
    return [0.5] * count


def ml(inputs, outputs, call):
    return f"({inputs}) => (y) {{ {outputs} = ai.onnx.ml.{call} }}"


# One tree: the root tests feature 2, and its false side tests feature 0.
TREE = """nodes_treeids=[0,0,0,0,0], nodes_nodeids=[0,1,2,3,4], nodes_featureids=[2,0,0,0,0],
    nodes_modes=["BRANCH_LEQ","LEAF","BRANCH_LEQ","LEAF","LEAF"], nodes_values=[0.5,0.0,0.5,0.0,0.0],
    nodes_truenodeids=[1,0,3,0,0], nodes_falsenodeids=[2,0,4,0,0]"""
LEAVES = "{0}_treeids=[0,0,0], {0}_nodeids=[1,3,4], {0}_ids=[0,1,0], {0}_weights=[1.0,1.0,1.0]"
SVC = f"""kernel_type="RBF", kernel_params=[1.0,0.0,3.0], classlabels_ints=[0,1,2,3], vectors_per_class=[1,1,1,1],
    support_vectors={floats(12)}, coefficients={floats(12)}, rho={floats(6)}"""
KERNEL = 'kernel_type="LINEAR", kernel_params=[1.0,0.0,3.0], rho=[0.0]'


@pytest.mark.parametrize(
    ("inputs", "call"),
    [
        ("float[A,B] x, int64[C,2] i", "ArrayFeatureExtractor(x, i)"),
        ("float[A] x, int64[C] i", "ArrayFeatureExtractor(x, i)"),
        ("float[A,B] x", "Binarizer(x)"),
        ("float[A,B] x", "Imputer<imputed_value_floats=[1.0,2.0], replaced_value_float=0.0>(x)"),
        ("int64[A,B] x", "Scaler<scale=[1.0,2.0], offset=[0.0,0.0]>(x)"),
        ("double[A] x", "Scaler<scale=[1.0,2.0], offset=[0.0,0.0]>(x)"),
        ("double[A,B] x", 'Normalizer<norm="L2">(x)'),
        ("int64[A] x", 'CategoryMapper<cats_int64s=[0], cats_strings=["a"], default_int64=0, default_string="">(x)'),
        ("string[A] x", 'LabelEncoder<keys_strings=["a"], values_floats=[1.0]>(x)'),
        ("int64[A,B] x", "OneHotEncoder<cats_int64s=[0,1,2]>(x)"),
        ("float[A,B] x, float[A,2] z", "FeatureVectorizer<inputdimensions=[3,2]>(x, z)"),
        ("float[A] x", "FeatureVectorizer<inputdimensions=[3]>(x)"),
        ("float[A,B] x", 'ZipMap<classlabels_strings=["a","b"]>(x)'),
    ],
)
def test_features(inputs, call):
    agrees(ml(inputs, "y", call))


@pytest.mark.parametrize(
    ("call", "macs", "other"),
    [
        (f"LinearRegressor<coefficients={floats(6)}, intercepts={floats(2)}, targets=2>", 6, 2),
        (f"LinearClassifier<coefficients={floats(3)}, intercepts=[0.0], classlabels_ints=[0,1]>", 3, 1),
        (
            f"""LinearClassifier<coefficients={floats(9)}, intercepts={floats(3)}, post_transform="SOFTMAX",
                classlabels_strings=["a","b","c"]>""",
            9,
            3 + 9,
        ),
        (f"SVMRegressor<{KERNEL}, coefficients={floats(3)}, n_supports=0>", 3, 1),
        (f"SVMRegressor<{KERNEL}, coefficients={floats(2)}, n_supports=2, support_vectors={floats(6)}>", 6 + 2, 2),
        (f"SVMClassifier<{SVC}>", 12 + 12, 4),
        (f"SVMClassifier<{SVC}, prob_a={floats(6)}, prob_b={floats(6)}>", 12 + 12, 4),
        (f"TreeEnsembleRegressor<{TREE}, {LEAVES.format('target')}, n_targets=2>", 0, 3),
        (f"TreeEnsembleClassifier<{TREE}, {LEAVES.format('class')}, classlabels_int64s=[4,5]>", 0, 3),
    ],
    ids=lambda value: str(value).partition("<")[0],
)
def test_estimators(call, macs, other):
    outputs = "y, z" if "Classifier" in call else "y"
    if not call.startswith("Tree"):  # onnxruntime does not load trees that take a vector
        agrees(ml("float[F] x", outputs, f"{call}(x)"))
    one = agrees(ml("float[N,F] x", outputs, f"{call}(x)")).at(N=1, F=3)
    assert (one.macs, one.flops) == (macs, 2 * macs + other)


def test_tree_ensemble():
    call = """TreeEnsemble<n_targets=2, tree_roots=[0], nodes_featureids=[1,0], nodes_modes=uint8[2] {0,0},
        nodes_splits=double[2] {0.5,0.5}, nodes_truenodeids=[0,1], nodes_trueleafs=[1,1], nodes_falsenodeids=[1,2],
        nodes_falseleafs=[0,1], leaf_targetids=[0,1,0], leaf_weights=double[3] {1,2,3}>(x)"""
    analysis = agrees(model(ml("double[N,F] x", "y", call), **{"ai.onnx.ml": 5}))
    assert analysis.at(N=4, F=2).flops == 4 * 3


@pytest.mark.parametrize(
    ("version", "call"),
    [
        (1, 'LabelEncoder<classes_strings=["a"], default_int64=0, default_string="">(x)'),
        (4, 'LabelEncoder<keys_strings=["a"], values_tensor=int16[1] {1}, default_tensor=int16[1] {0}>(x)'),
    ],
)
def test_label_encoders(version, call):
    agrees(model(ml("string[N] x", "y", call), **{"ai.onnx.ml": version}))


@pytest.mark.parametrize(
    "call", ["DictVectorizer<int64_vocabulary=[1,2,3]>(x)", 'CastMap<map_form="SPARSE", max_map=4>(x)', "CastMap(x)"]
)
def test_maps_become_one_row(call):
    proto = model(ml("map(int64, float) x", "y", call))
    (real,) = session(proto).run(None, {"x": {1: 1.0, 2: 3.0}})
    analysis = sw.analyze(proto)
    assert analysis.at({unknown.name: 2 for unknown in analysis.unknowns}).shape("y") == real.shape
    assert (analysis.dtype("y"), real.dtype) == (1, np.float32)
