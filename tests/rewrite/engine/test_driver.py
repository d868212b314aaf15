from dataclasses import replace

import pytest

import shapewise as sw
from shapewise.rewrite.engine import driver, registry

from support.models import model
from support.rewrites import operators, rewritten

CHAIN = "(float[N] x) => (y) { a = Identity(x) b = Cast<to = 1>(a) y = Relu(b) }"


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    registry.all_rules()
    monkeypatch.setattr(registry, "REGISTERED", dict(registry.REGISTERED))


@pytest.mark.parametrize(
    ("rules", "left"),
    [
        ("default", ["Relu"]),
        ("default-Cast", ["Cast", "Relu"]),
        ("default - Cast - identity", ["Identity", "Cast", "Relu"]),
        ("Cast", ["Identity", "Relu"]),
        ("Cast, IdentityPattern", ["Relu"]),
        (["Identity"], ["Cast", "Relu"]),
    ],
)
def test_selection(rules, left):
    assert operators(sw.optimize(model(CHAIN), rules)) == left


@pytest.mark.parametrize(
    ("rules", "message"), [("Identiy", "did you mean 'Identity'"), ("", "no rule"), ([3], "by name")]
)
def test_a_bad_selection_is_refused(rules, message):
    with pytest.raises(sw.UsageError, match=message):
        sw.optimize(model(CHAIN), rules)


def test_a_users_rule_runs_when_it_is_chosen_and_cost_may_decide():
    @sw.rewrite_rule("ReluFirst", "Relu", trades=True)
    def relu_first(edit, node):
        if concat := edit.producer(node.inputs[0], "Concat"):
            once = edit.add("Relu", concat.inputs[0])
            return edit.add("Concat", once, once, axis=0)
        return None

    text = "(float[N] x) => (y) { a = Concat<axis = 0>(x, x) y = Relu(a) }"
    assert rewritten(text, "default-RepeatLast").applied == {}
    assert operators(rewritten(text, ["default-RepeatLast", relu_first])) == ["Relu", "Concat"]


def test_a_refused_proposal_leaves_no_trace():
    costlier = sw.rewrite_rule("Costlier", "Abs", trades=True)(
        lambda edit, node: edit.add("Max", node.inputs[0], edit.add("Mul", node.inputs[0], edit.store(-1, "float32")))
    )
    text = "(float[N] x) => (y) { a = Neg(x) y = Abs(a) }"
    result = rewritten(text, [costlier])
    assert (operators(result), len(result.model.graph.initializer)) == (["Neg", "Abs"], 0)
    assert "costs more" in result.skipped["Costlier"]
    assert operators(rewritten(text, "Costlier")) == ["Neg", "Mul", "Max"]


def test_rules_that_never_settle_are_reported():
    again = sw.rewrite_rule("Again", "Relu")(lambda edit, node: edit.add("Relu", node.inputs[0]))
    with pytest.raises(sw.ShapewiseError, match="Again"):
        sw.optimize(model(CHAIN), again)


def turned(edit, node):
    return edit.add("Transpose", node.inputs[0])


def unable_to_run(edit, node):
    return edit.add("Transpose", node.inputs[0], perm=[0, 1, 2])


def endless(edit, node):
    return edit.add("Relu", node.inputs[0])


def growing(edit, node):
    return edit.add("Relu", edit.add("Tanh", node.inputs[0])) if node.outputs[0].is_graph_output() else None


@pytest.mark.parametrize("function", [turned, unable_to_run, endless, growing])
def test_a_faulty_built_in_rule_costs_users_only_its_rewrites(function, monkeypatch):
    registry.REGISTERED["MaxRelu"] = replace(
        registry.REGISTERED["MaxRelu"], function=function, op_types=("Relu",), roots=()
    )
    text = "(float[N,2] x) => (y) { a = Identity(x) y = Relu(a) }"
    with pytest.raises(sw.ShapewiseError, match="MaxRelu"):  # as in every other test
        sw.optimize(model(text))
    monkeypatch.setattr(driver, "_FORGIVES_BUILT_IN", True)
    result = rewritten(text)
    assert operators(result) == ["Relu"] and "a bug in shapewise" in result.skipped["MaxRelu"]


WHOLE = "(float[N,2] x) => (float[N,2] y) { a = Identity(x) b = Neg(a) y = Relu(b) }"


def failing_halfway(edit, node):
    node.replace_input_with(0, edit.graph.inputs[0])
    raise KeyError("halfway")


def with_built_in(monkeypatch, name, **changes):
    monkeypatch.setattr(driver, "_FORGIVES_BUILT_IN", True)
    registry.REGISTERED[name] = replace(registry.REGISTERED[name], **changes)


def test_a_python_error_in_a_built_in_rule_leaves_no_trace(monkeypatch):
    with_built_in(monkeypatch, "MaxRelu", function=failing_halfway, op_types=("Relu",), roots=())
    with_built_in(monkeypatch, "Reorder", function=lambda model: 1 / 0)
    result = rewritten(WHOLE)
    assert (operators(result), result.applied) == (["Neg", "Relu"], {"Identity": 1})
    assert "KeyError('halfway')" in result.skipped["MaxRelu"] and "ZeroDivisionError" in result.skipped["Reorder"]
    with pytest.raises(sw.ModelError, match="damaged"):
        sw.optimize(model(WHOLE.replace("Neg", "Neg<axis = 1>")))


@pytest.mark.parametrize("error", [sw.ModelError("the file has changed"), MemoryError(), OSError()], ids=repr)
def test_what_is_no_fault_of_the_rule_ends_the_run(monkeypatch, error):
    def raising(edit, node):
        raise error

    with_built_in(monkeypatch, "MaxRelu", function=raising, op_types=("Relu",), roots=())
    with pytest.raises(type(error)):
        sw.optimize(model(WHOLE))


def test_a_python_error_in_a_users_rule_is_raised(monkeypatch):
    monkeypatch.setattr(driver, "_FORGIVES_BUILT_IN", True)
    with pytest.raises(KeyError, match="halfway"):
        sw.optimize(model(WHOLE), sw.rewrite_rule("Mine", "Relu")(failing_halfway))


def test_a_users_rule_may_use_a_later_value_but_not_its_own_result():
    later = sw.rewrite_rule("Later", "Relu")(lambda edit, node: edit.graph[2].outputs[0])
    text = "(float[N] x) => (y) <float zero = {0}> { a = Relu(x) b = Neg(a) c = Max(%s, zero) y = Add(b, c) }"
    assert operators(rewritten(text % "x", later)) == ["Max", "Neg", "Add"]
    with pytest.raises(sw.VerificationError, match="cycle"):
        sw.optimize(model(text % "b"), later)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (turned, "rule Mine is wrong"),
        (endless, "work: Mine"),
        (lambda edit, node: edit.add("Max", node.inputs[0], edit.store(0, "float32")), "work: MaxRelu, Mine"),
    ],
)
def test_a_users_faulty_rule_is_an_error(function, message, monkeypatch):
    monkeypatch.setattr(driver, "_FORGIVES_BUILT_IN", True)
    sw.rewrite_rule("Mine", "Relu")(function)
    with pytest.raises(sw.ShapewiseError, match=message):
        sw.optimize(model("(float[N,2] x) => (y) { y = Relu(x) }"), "default+Mine")


@pytest.mark.parametrize("name", ["Cast", "cast", "Mine", "MINE"])
def test_two_rules_cannot_share_a_name(name):
    sw.rewrite_rule("Mine", "Relu")(lambda edit, node: None)
    with pytest.raises(sw.UsageError, match="already"):
        sw.rewrite_rule(name, "Relu")(lambda edit, node: None)


def test_a_definition_may_run_again():
    for op_type in ("Relu", "Abs"):

        @sw.rewrite_rule("Mine", op_type)
        def mine(edit, node):
            return None

    assert registry.select("Mine").rules == [mine]


def test_the_order_of_rules_does_not_depend_on_that_of_imports(monkeypatch):
    expected = registry.all_rules()
    by_module = sorted(registry.REGISTERED.items(), key=lambda item: item[1].function.__module__, reverse=True)
    monkeypatch.setattr(registry, "REGISTERED", dict(by_module))
    assert registry.all_rules() == expected


def test_stale_notes_on_buffers_go_and_others_stay():
    annotated = sw.analyze(model(CHAIN)).annotated(reuse=True)
    annotated.graph.node[2].metadata_props.add(key="author", value="a tool")
    assert [entry.key for entry in sw.optimize(annotated).model.graph.node[0].metadata_props] == ["author"]
