"""A decoder whose heads share no keys takes steps in MultiHeadAttention, and long prompts in GroupQueryAttention."""

import json
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest

import shapewise as sw

from support.fused import DECODER, INSTALLED, RUNTIME, assert_agree, fused, nodes_in
from support.rewrites import outputs_of
from support.runtime import is_refusal

UNSHARED = replace(DECODER, kv_heads=DECODER.heads)
PROMPT, STEP = "GroupQueryAttention", "MultiHeadAttention"


def kernels_that_ran(proto, feeds, folder):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    session.run(None, feeds)
    events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    return {each.get("args", {}).get("op_name") for each in events} & {PROMPT, STEP}


@pytest.mark.parametrize("options", [RUNTIME, INSTALLED], ids=["any", "installed"])
@pytest.mark.parametrize("change", [{}, {"mask": "causal"}, {"fill": -float("inf"), "guard": True}], ids=str)
def test_each_size_gets_its_kernel_and_the_same_outputs(change, options, tmp_path):
    spec = replace(UNSHARED, **change)
    result = fused(spec, **options).model
    before, after = outputs_of(spec.model()), outputs_of(result)
    expected = {(2, 641, 0): PROMPT, (1, 641, 2): PROMPT, (1, 384, 0): STEP, (2, 641, 2): STEP, (1, 1, 5): STEP}
    for sizes, kernel in expected.items():
        for mask in ("holes", "left"):
            feeds = spec.feeds(*sizes, mask)
            assert_agree(spec, before(feeds), after(feeds))
        assert kernels_that_ran(result, feeds, tmp_path) == {kernel}


def test_an_empty_step_kills_no_process():
    run = outputs_of(sw.optimize(UNSHARED.model(), **RUNTIME).model)
    for feeds in UNSHARED.empty_feeds():
        try:
            run(feeds)
        except Exception as error:
            assert is_refusal(error)


@pytest.mark.parametrize("spec", [DECODER, replace(UNSHARED, softcap=True), replace(UNSHARED, kind="self")])
def test_shared_keys_a_soft_cap_and_a_block_without_a_cache_keep_one_kernel(spec):
    assert STEP not in {node.op_type for node in nodes_in(sw.optimize(spec.model(), **RUNTIME).model.graph)}


def test_the_cache_of_an_earlier_result_can_still_be_shared():
    earlier = sw.optimize(UNSHARED.model(), **RUNTIME).model
    assert sw.optimize(earlier, shared_cache=True, verify=True, **RUNTIME).verification


def test_the_longest_prompt_is_not_limited_by_the_scores_of_a_step():
    prompts = sw.optimize(UNSHARED.model(), **RUNTIME).after.at(batch=1, past=0, total="seq")
    longest = prompts.largest("seq", "100MiB", runtime="arena")
    assert [prompts.at(seq=seq).fit("100MiB", runtime="arena").fits for seq in (longest, longest + 1)] == [True, False]
