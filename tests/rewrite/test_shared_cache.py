"""`--shared-cache`: the result, bound to long buffers, gives what the original gives on the tokens alone."""

import json
import random
import runpy
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import shapewise as sw
from shapewise.rewrite.shared_cache import lengths

from support.attention import HALF_LOWEST, Spec
from support.cli import run
from support.fused import DECODER, INSTALLED, RUNTIME, assert_agree, nodes_in
from support.models import model
from support.rewrites import outputs_of
from support.shared import ROOT

EXAMPLE = ROOT / "examples" / "masked_decoder.onnx"
TARGETS = pytest.mark.parametrize("target", [RUNTIME, INSTALLED], ids=["oldest", "installed"])
ALIBI = replace(DECODER, slope=0.01, rotary=False)
SPECS = {
    "grouped": DECODER,
    "ungrouped": replace(DECODER, kv_heads=4, rotary=False),
    "one head of keys": replace(DECODER, kv_heads=1),
    "window": replace(DECODER, mask="window"),
    "soft cap": replace(DECODER, softcap=True),
    "guarded": replace(DECODER, fill=-np.inf, guard=True),
    "alibi": ALIBI,
    "alibi, one head of keys": replace(ALIBI, kv_heads=1),
    "not causal": replace(DECODER, mask="padding", kv_heads=4),
    "float16": replace(DECODER, half=True, fill=HALF_LOWEST, rotary=False),
    "float16, causal": replace(DECODER, half=True, fill=-np.inf, guard=True, rotary=False),
    "opset 13": replace(DECODER, opset=13),
}


def shared(proto, **options):
    result = sw.optimize(proto, shared_cache=True, **RUNTIME | options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


class Bound:
    """A result in onnxruntime, with its default options. Its buffers are NaN but for the given pasts."""

    def __init__(self, result, pasts, capacity):
        self.pairs = result.to_dict()["buffers"]["pairs"]
        self.session = onnxruntime.InferenceSession(result.model.SerializeToString())
        spare = [(0, 0), (0, 0), (0, capacity - pasts[next(iter(self.pairs))].shape[2]), (0, 0)]
        self.buffers = {name: np.pad(pasts[name], spare, constant_values=np.nan) for name in self.pairs}

    def __call__(self, feeds):
        """The outputs, of which each present is a buffer."""
        binding, names = self.session.io_binding(), [each.name for each in self.session.get_outputs()]
        buffer_of = {self.pairs[past]: buffer for past, buffer in self.buffers.items()}
        for name, array in (feeds | self.buffers).items():
            binding.bind_cpu_input(name, array)
        for name in names:
            if name in buffer_of:
                binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(buffer_of[name]))
            else:
                binding.bind_output(name)
        self.session.run_with_iobinding(binding)
        return [buffer_of.get(name, value.numpy()) for name, value in zip(names, binding.get_outputs())]


def converse(spec, result, *, batch, past, chunks, spare=8, mask="ones", proto=None):
    """Add chunks of tokens to a past, in the original and in the result, both unbound and bound."""
    original, unbound = outputs_of(proto or spec.model()), outputs_of(result.model)
    whole = spec.feeds(batch, sum(chunks), past, "holes" if mask == "holes" else "ones")
    ends = past + np.cumsum(chunks)
    whole["mask"][:, ends - 1] = 1
    if mask == "left":  # longer than the first chunk, so that a row starts with no token at all
        whole["mask"][0, : past + chunks[0] + 1] = 0
    bound, pasts = Bound(result, whole, ends[-1] + spare), {name: whole[name] for name in ("past_k", "past_v")}
    for start, end in zip([past, *ends], ends):
        feeds = {"x": whole["x"][:, start - past : end - past].copy(), "mask": whole["mask"][:, :end].copy(), **pasts}
        expected = original(feeds)
        assert_agree(spec, expected, unbound(feeds))
        keys, values, *others = bound(feeds)
        assert_agree(spec, expected, [keys[:, :, :end], values[:, :, :end], *others])
        pasts = dict(zip(pasts, expected))
    return bound


@TARGETS
@pytest.mark.parametrize("name", SPECS)
def test_a_conversation_agrees_with_the_original(name, target):
    result = shared(SPECS[name].model(), **target)
    assert not result.to_dict()["buffers"]["copied"]
    for batch, mask in (1, "ones"), (1, "left"), (3, "left"), (2, "holes"):
        converse(SPECS[name], result, batch=batch, past=0, chunks=[4, 1, 3, 1, 1], mask=mask)
        # The last steps have too few spare rows for the heads to become queries.
        converse(SPECS[name], result, batch=batch, past=510, chunks=[1, 1, 1, 2, 1, 1, 1, 1], mask=mask, spare=0)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_block_is_right_or_refused(seed):
    rng = random.Random(seed)
    spec = replace(Spec.random(rng), kind="cache", mask=rng.choice(("padding", "both", "window")), spoil="")
    spec = spec.with_random_types(rng, half=seed % 4 == 0)
    spec = replace(spec, guard=spec.guard or spec.fill == -np.inf)
    try:
        result = shared(spec.model(), **rng.choice((RUNTIME, INSTALLED)))
    except sw.UsageError as error:
        assert "no kernel can write it" in str(error) or "no attention is fused" in str(error)
        return
    converse(spec, result, batch=2, past=0, chunks=[3, 1, 2, 1], mask="holes")
    converse(spec, result, batch=1, past=2 if spec.relative or spec.half else 600, chunks=[1, 1], mask="holes")


@TARGETS
@pytest.mark.parametrize("spec", [DECODER, ALIBI], ids=["causal", "alibi"])
@pytest.mark.parametrize(("batch", "past"), [(1, 5), (3, 5), (1, 600), (3, 600)])
def test_a_step_does_not_copy_the_cache(spec, batch, past, target):
    """Where onnxruntime copies a past to a present, it clears the spare rows."""
    bound = converse(spec, shared(spec.model(), **target), batch=batch, past=past, chunks=[1])
    assert all(np.isnan(buffer[:, :, past + 2 :]).all() for buffer in bound.buffers.values())
    step = sw.analyze(shared(spec.model(), **target).model).at(batch=batch, seq=1, past=4096, total=past + 1)
    assert step.with_shared_cache().traffic < batch * 2 * 2 * 4096 * 8 * 4  # the bytes of the two buffers


@pytest.mark.parametrize("name", SPECS)
def test_each_form_loads_quietly_and_writes_in_place(name, capfd):
    result = shared(SPECS[name].model())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 2
    onnxruntime.set_default_logger_severity(2)
    try:
        onnxruntime.InferenceSession(result.model.SerializeToString(), options)
    finally:
        onnxruntime.set_default_logger_severity(4)
    assert not capfd.readouterr().err
    bound = converse(SPECS[name], result, batch=1, past=3, chunks=[1])
    assert all(np.isnan(buffer[:, :, 4:]).all() for buffer in bound.buffers.values())


def test_a_long_step_takes_the_heads_as_queries():
    """That form writes a copy of the new key for the second head of each pair."""
    keys = converse(DECODER, shared(DECODER.model()), batch=1, past=600, chunks=[1]).buffers["past_k"]
    np.testing.assert_array_equal(keys[:, :, 601], keys[:, :, 600])


def test_a_prompt_may_be_padded_on_the_right():
    feeds = DECODER.feeds(2, 4, 0, "ones")
    feeds["mask"][1, 2:] = 0
    assert_agree(DECODER, outputs_of(DECODER.model())(feeds)[2:], Bound(shared(DECODER.model()), feeds, 9)(feeds)[2:])


@pytest.mark.parametrize("spec", [DECODER, ALIBI], ids=["causal", "alibi"])
@pytest.mark.parametrize(
    ("seq", "mask", "capacity", "message"),
    [
        (1, [[1, 1, 1, 0, 0, 0]] * 2, 6, "no row of mask may end in padding"),
        (3, [[1, 1, 1, 0, 0, 0]] * 2, 6, "no row of mask may end in padding"),
        (1, [[1, 1, 1, 1], [1, 1, 1, 0]], 6, "no row of mask may end in padding"),
        (3, [[1, 1]] * 2, 6, "must cover the past and the new tokens"),
        (1, [[1] * 9] * 2, 6, "the KV cache must hold the past"),
        (3, [[1] * 12] * 2, 6, "the KV cache must hold the past"),
        (1, [[1] * 7] * 2, 6, "shape"),
        (3, [[1] * 8] * 2, 6, "shape|must have room for the new tokens"),
    ],
)
def test_what_cannot_be_honoured_fails(spec, seq, mask, capacity, message):
    feeds = spec.feeds(2, seq, 2, "ones") | {"mask": np.array(mask)}
    with pytest.raises(Exception, match=message):
        Bound(shared(spec.model()), feeds, capacity)(feeds)


def test_the_analysis_of_the_result():
    after = shared(DECODER.model()).after
    keys, _, y = after.outputs
    assert (str(after.shape(keys)), str(after.shape(y))) == ("(batch, 2, max(past,total), 8)", "(batch, seq, 8)")
    assert list(map(str, after.requirements)) == ["seq <= total", "total == past+seq or total <= past"]
    assert not after.conflicts
    # A step needs one set of buffers, and not two.
    step, buffers = after.at(batch=1, seq=1, past=4096, total=600), 2 * 2 * 4096 * 8 * 4
    assert buffers < step.with_shared_cache().peak_memory < 1.2 * buffers < 2 * buffers < step.peak_memory


def test_the_report_and_the_metadata_say_so(tmp_path):
    printed = run("optimize", EXAMPLE, "-o", tmp_path / "shared.onnx", "--target", "onnxruntime", "--shared-cache").out
    assert "past is now the buffers' capacity" in printed
    before, after = onnx.load(EXAMPLE).graph, (result := onnx.load(tmp_path / "shared.onnx")).graph
    assert after.input == before.input
    assert [each.name for each in after.output] == [each.name for each in before.output]
    stated = json.loads({each.key: each.value for each in result.metadata_props}["shapewise.shared_cache"])
    assert (stated["mask"], stated["pairs"]["past.1.value"]) == ("attention_mask", "present.1.value")


@pytest.mark.parametrize("name", ["past + seq", "past + 1"])
def test_a_mask_named_by_a_formula_gets_a_name_of_its_own(name):
    proto = DECODER.model()
    proto.graph.input[-1].type.tensor_type.shape.dim[1].dim_param = name
    result = shared(proto, verify=True, at={"batch": 1, "seq": 1, "past": 7})
    assert str(result.after.shape("mask")) == "(batch, total_sequence_length)"
    assert result.to_dict()["at"]
    converse(DECODER, result, batch=2, past=0, chunks=[3, 1, 2])


@pytest.mark.parametrize("fix", [{"batch": 1}, {"seq": 1}, {"batch": 2, "seq": 1}])
def test_fixed_sizes(fix):
    result = shared(DECODER.model(), fix=fix, verify=True)
    converse(DECODER, result, batch=fix.get("batch", 2), past=600, chunks=[fix.get("seq", 1)] * 2, mask="left")


def test_without_padding():
    result = shared(DECODER.model(), no_padding=True, verify=True)
    for past in 0, 600:
        converse(DECODER, result, batch=2 - bool(past), past=past, chunks=[3, 1, 2, 1])
    feeds = DECODER.feeds(2, 1, 4, "left")
    with pytest.raises(Exception, match="must be all ones"):
        Bound(result, feeds, 8)(feeds)


@TARGETS
def test_an_earlier_result_can_be_shared_and_is_shared_once(target):
    result = shared(sw.optimize(DECODER.model(), **target).model, verify=True, **target)
    assert "ReduceMean" not in [node.op_type for node in result.model.graph.node]
    again = shared(result.model, **target)
    assert again.to_dict()["buffers"]["mask"] is None
    for each in result, again:
        converse(DECODER, each, batch=2, past=600, chunks=[1, 3, 1], mask="left")


def test_other_nodes_see_only_the_tokens():
    proto = DECODER.model()
    proto.graph.node.extend(
        [helper.make_node("Neg", ["past_k"], ["negated"]), helper.make_node("Size", ["past_v"], ["size"])]
    )
    proto.graph.output.append(helper.make_tensor_value_info("negated", onnx.TensorProto.FLOAT, [None] * 4))
    proto.graph.output.append(helper.make_tensor_value_info("size", onnx.TensorProto.INT64, []))
    converse(DECODER, shared(proto), batch=2, past=2, chunks=[3, 1], proto=proto)


def example_with_output(name, rank):
    proto = onnx.load(EXAMPLE)
    proto.graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * rank))
    return proto


def test_a_layer_that_is_not_fused_copies_its_buffers():
    result = shared(example_with_output("focus_1", 4), verify=True)
    assert result.to_dict()["buffers"]["copied"] == ["past.1.key", "past.1.value"]
    assert str(result.after.shape("focus_1")) == "(batch, 4, seq, total)"


def test_the_keys_of_cross_attention_are_left():
    proto = DECODER.model()
    y = proto.graph.output[-1].name
    cross = model(f"""(float[batch,seq,8] {y}, float[batch,source,8] past_cross) => (float[batch,seq,8] z, float[batch,source,8] present_cross) {{
        present_cross = Identity(past_cross)
        turned = Transpose<perm=[0,2,1]>(past_cross)
        scores = MatMul({y}, turned)
        weights = Softmax(scores)
        z = MatMul(weights, past_cross) }}""").graph  # fmt: skip
    proto.graph.node.extend(cross.node)
    proto.graph.input.append(cross.input[1])
    proto.graph.output.extend(cross.output)
    result = shared(proto, verify=True)
    assert list(result.to_dict()["buffers"]["pairs"]) == ["past_k", "past_v"]
    assert str(result.after.shape("present_cross")) == "(batch, source, 8)"


def own_kernel(total):
    """Each row has its own length, as in onnxruntime-genai's graphs."""
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
        g (float[1,seq,8] x, int64[1,total] attention_mask, float[1,1,past,8] past_key, float[1,1,past,8] past_value)
        => (float[1,seq,8] y, float[1,1,?,8] present_key, float[1,1,?,8] present_value) <int64[1] one = {{1}}> {{
            counts = ReduceSum<keepdims=0>(attention_mask, one)
            last = Sub(counts, one)
            last32 = Cast<to=6>(last)
            {total}
            total32 = Cast<to=6>(total)
            y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(
                x, x, x, past_key, past_value, last32, total32) }}""")


def test_a_graph_that_shares_already_is_left():
    result = shared(own_kernel("total = Shape<start=1>(attention_mask)"))
    assert result.to_dict()["buffers"]["pairs"] == {"past_key": "present_key", "past_value": "present_value"}
    assert "If" not in [node.op_type for node in nodes_in(result.model.graph)]
    assert not result.model.metadata_props


def test_verification_binds_longer_buffers(monkeypatch):
    """Unbound, a mean over the whole buffer is right."""
    monkeypatch.setattr(lengths.Lengths, "first", lambda self, buffer, length: buffer)
    with pytest.raises(sw.VerificationError, match="share_cache"):
        shared(DECODER.model(), verify={"mask": np.array([[0, 1, 1]]), "x": (1, 3, 8), "past_k": (1, 2, 0, 8)})


@pytest.mark.parametrize(
    ("spec", "options", "reason"),
    [
        (DECODER, {"target": "onnx"}, "needs --target onnxruntime"),
        (DECODER, {"memory": "1GiB", "at": {"batch": 1, "seq": 1, "past": 1, "total": 2}}, "leave out --memory"),
        (DECODER, {"fix": {"past": 4, "seq": 1, "total": 5}}, "length is fixed|the model has none"),
        (DECODER, {"rules": "default-Attention"}, "no attention is fused"),
        (Spec(mask="both"), {}, "the model has none"),
        (replace(DECODER, mask="causal"), {}, "no input is a mask"),
        (replace(DECODER, width=6, value_width=6), {}, "multiple of 8"),
        (replace(DECODER, value_width=16), {}, "one width"),
        (ALIBI, {"fix": {"seq": 3}}, "only in a step of one token, and the model takes 3"),
        (
            replace(DECODER, half=True, rotary=False, fill=HALF_LOWEST, masking="where"),
            {},
            "not proved to be a float16",
        ),
    ],
)
def test_refusals(spec, options, reason):
    with pytest.raises(sw.UsageError, match=f"cannot share the KV cache: .*({reason})"):
        shared(spec.model(), **options)


def test_standard_attention_is_refused():
    with pytest.raises(sw.UsageError, match="opset below 23"):
        shared(sw.optimize(DECODER.model(), opset=23).model)


@pytest.mark.parametrize(("padding", "token"), [(1, 0), (-1e30, 0)], ids=["ones hide", "additive"])
def test_other_kinds_of_mask(padding, token):
    proto = onnx.load(EXAMPLE)
    (cast,) = (node for node in proto.graph.node if node.name == "/mask/Cast")
    proto.graph.input[1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    cast.CopyFrom(helper.make_node("Equal", ["by_key", "nothing"], ["is_token"]))
    result = shared(sw.analyze(proto, roles={"attention_mask": "mask:1" if padding == 1 else "mask:-inf"}))
    pasts = {each.name: np.ones((1, 4, 2, 8), np.float32) for each in proto.graph.input[2:]}
    feeds = {"input_ids": np.array([[7]]), "attention_mask": np.float32([[padding, token, token]]), **pasts}
    np.testing.assert_allclose(Bound(result, feeds, 5)(feeds)[0], outputs_of(proto)(feeds)[0], atol=1e-4)
    with pytest.raises(Exception, match="may end in padding"):
        Bound(result, feeds, 5)(feeds | {"attention_mask": np.float32([[token, token, padding]])})


def example_with(*changes, mask=None):
    """Each change is a node's text. It takes the place of the node with its last output, or else goes before the next."""
    proto = onnx.load(EXAMPLE)
    nodes, pending = list(proto.graph.node), []
    for node in map(onnx.parser.parse_node, changes):
        pending.append(node)
        for at in [at for at, old in enumerate(nodes) if old.output == node.output]:
            nodes[at : at + 1], pending = pending, []
    graph = helper.make_graph(nodes, "g", proto.graph.input, proto.graph.output, proto.graph.initializer)
    if mask:
        graph.input[1].CopyFrom(helper.make_tensor_value_info("attention_mask", onnx.TensorProto.INT64, mask))
    return helper.make_model(graph, opset_imports=proto.opset_import, ir_version=proto.ir_version)


def example_step(mask, seq=2):
    """The feeds for some tokens after three."""
    rng, names = np.random.default_rng(0), [f"past.{n}.{part}" for n in (0, 1) for part in ("key", "value")]
    pasts = {name: rng.random((2, 4, 3, 8), np.float32) for name in names}
    return {"input_ids": np.full((2, seq), 7), "attention_mask": mask, **pasts}


@pytest.mark.parametrize(
    ("dims", "changes"),
    [
        (["batch", "seq", "total"], ["a = Constant<value_ints=[1]>()", "by_key = Unsqueeze(attention_mask, a)"]),
        (["batch", 1, "seq", "total"], ["by_key = Identity(attention_mask)"]),
        (["batch", 1, 1, "total"], ["by_key = Identity(attention_mask)"]),
        (["seq", "total"], ["by_key = Identity(attention_mask)"]),
        (["total"], ["by_key = Identity(attention_mask)"]),
    ],
)
def test_a_mask_of_any_rank_may_not_end_in_padding(dims, changes):
    proto = example_with("given = Identity(attention_mask)", *changes, mask=dims)
    mask = np.ones([{"batch": 2, "seq": 2, "total": 5}.get(each, 1) for each in dims], np.int64)
    mask[..., 0] = 0
    if "seq" in dims:
        mask[..., 0, -1] = 0  # it is in the first query's future
    result, feeds = shared(proto, verify=True), example_step(mask)
    np.testing.assert_allclose(Bound(result, feeds, 9)(feeds)[0], outputs_of(proto)(feeds)[0], atol=1e-4)
    with pytest.raises(Exception, match="may end in padding"):
        Bound(result, feeds, 9)(feeds | {"attention_mask": np.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, 4)])})


def test_a_mask_whose_padding_is_not_known_needs_a_role():
    proto = example_with("real = Cast<to=1>(by_key)", "root = Sqrt(real)", "is_token = Cast<to=9>(root)")
    with pytest.raises(sw.UsageError, match=r"which value of 'attention_mask' means padding.*--role"):
        shared(proto)
    result = shared(sw.analyze(proto, roles={"attention_mask": "mask:0"}))
    feeds = example_step(np.array([[1] * 5 + [0] * 4] * 2))
    with pytest.raises(Exception, match="may end in padding"):
        Bound(result, feeds, 9)(feeds)


def test_tokens_are_taken_back_unbound_by_cutting_the_pasts():
    result, feeds = outputs_of(shared(DECODER.model()).model), DECODER.feeds(2, 3, 4, "ones")
    longer = {name: np.pad(feeds[name], [(0, 0), (0, 0), (0, 1), (0, 0)]) for name in ("past_k", "past_v")}
    with pytest.raises(Exception, match="must have room for the new tokens, or be exactly as long as the past"):
        result(feeds | longer)
    assert_agree(DECODER, outputs_of(DECODER.model())(feeds), result(feeds))


@pytest.mark.parametrize("seq", [1, 2])
def test_positions_that_are_cut_from_the_mask(seq):
    """The presents' lengths then depend on the mask's, and only a requirement makes them `past + seq`."""
    proto = example_with(
        "columns = Range(zero, total_length, one)",
        "picked = Gather<axis=1>(attention_mask, columns)",
        "sums = CumSum(attention_mask, one)",
        "axis = Constant<value_ints=[1]>()",
        f"end = Constant<value_ints=[{2**63 - 1}]>()",
        "cut = Slice(sums, past, end, axis)",
        'positions = Gather("embed.positions", cut)',
        "given = Identity(picked)",
        "rows = Shape(input_ids)",
        "heads = Constant<value_ints=[4, 8]>()",
        "by_head = Concat<axis=0>(rows, heads)",
        *(f"query_split_{n} = Reshape(query_flat_{n}, by_head)" for n in (0, 1)),
    )
    feeds = example_step(np.array([[0, 1, 1] + [1] * seq, [1] * (3 + seq)]), seq)
    result = shared(proto, verify=True)
    np.testing.assert_allclose(Bound(result, feeds, 9)(feeds)[0], outputs_of(proto)(feeds)[0], atol=1e-4)


def test_a_cache_that_an_earlier_result_left_outside_its_kernel():
    with pytest.raises(sw.UsageError, match=r"fused before.*as it was exported"):
        shared(sw.optimize(replace(ALIBI, kv_heads=1).model(), **RUNTIME).model)


def test_a_present_that_another_node_reads():
    proto = DECODER.model()
    proto.graph.node.append(helper.make_node("Neg", [proto.graph.output[0].name], ["negated"], "other"))
    proto.graph.output.append(helper.make_tensor_value_info("negated", onnx.TensorProto.FLOAT, [None] * 4))
    with pytest.raises(sw.UsageError, match="the Neg node 'other' does"):
        shared(proto)


def test_a_models_own_kernel_gets_its_length_from_the_mask():
    lengths = "old = Shape<start=2, end=3>(past_key)  new = Shape<start=1, end=2>(x)  total = Add(old, new)"
    proto = own_kernel(f"{lengths}  same = Reshape(attention_mask, total)")
    proto.graph.output.append(helper.make_tensor_value_info("same", onnx.TensorProto.INT64, [None]))
    result, rng = shared(proto), np.random.default_rng(0)
    shapes = {"x": (1, 2, 8), "past_key": (1, 1, 3, 8), "past_value": (1, 1, 3, 8)}
    feeds = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    feeds["attention_mask"] = np.ones((1, 5), np.int64)
    np.testing.assert_allclose(Bound(result, feeds, 9)(feeds)[0], outputs_of(proto)(feeds)[0], atol=1e-5)


def test_a_cache_that_is_cut_to_a_window_is_refused():
    proto = onnx.load(EXAMPLE)
    for name, value in ("start", -4), ("end", 2**62), ("axis", 2):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array([value]), name))
    proto.graph.node.append(helper.make_node("Slice", ["present.1.key", "start", "end", "axis"], ["window"]))
    proto.graph.output[3].CopyFrom(helper.make_tensor_value_info("window", onnx.TensorProto.FLOAT, [None] * 4))
    with pytest.raises(sw.UsageError, match=r"'past\.1\.key' is as long as the past"):
        shared(proto)


@pytest.mark.parametrize("options", [{}, {"last_token": True, "no_padding": True}], ids=["plain", "last token"])
def test_the_example_generates_what_the_original_does(options, tmp_path, monkeypatch, capsys):
    shared(onnx.load(EXAMPLE), verify=True, **options).save(tmp_path / "shared.onnx")
    text, original = list(b"Once upon"), outputs_of(onnx.load(EXAMPLE))
    pasts = {f"past.{n}.{part}": np.zeros((1, 4, 0, 8), np.float32) for n in (0, 1) for part in ("key", "value")}
    for _ in range(12):  # from the start each time, with no cache
        logits = original({"input_ids": np.array([text]), "attention_mask": np.ones((1, len(text)), int), **pasts})[0]
        text.append(int(logits[0, -1].argmax()))
    monkeypatch.setattr(sys, "argv", ["generate.py", str(tmp_path / "shared.onnx"), "Once upon", "--tokens", "12"])
    runpy.run_path(str(ROOT / "examples" / "generate.py"), run_name="__main__")
    assert capsys.readouterr().out == f"{bytes(text)}\n"
