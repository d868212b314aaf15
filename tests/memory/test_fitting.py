import numpy as np
import pytest

import shapewise as sw
from shapewise.units import read_bytes

from support.cli import DECODER, refusal, run, run_json, saved
from support.models import model

SCALE = "(float[N,M] x) => (y) <float[1] w = {2}> { y = Mul(x, w) }"  # 4 + 8*N*M bytes
CACHE = """(float[B,S] x, float[B,P] kept) => (y, more) { more = Concat<axis = 1>(kept, x) y = ReduceSum(more) }"""


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("8GB", 8 * 10**9),
        ("8 GiB", 8 * 2**30),
        (" 8\N{NO-BREAK SPACE}gib\n", 8 * 2**30),
        ("512m", 512 * 2**20),
        ("1.5Gi", 3 * 2**29),
        ("1,024 bytes", 1024),
        ("8e9", 8 * 10**9),
        (4096, 4096),
        ("8,192MB", 8192 * 10**6),
        pytest.param(10**400, 10**400, id="past floats"),
    ],
)
def test_amounts(text, amount):
    assert read_bytes(text) == amount


@pytest.mark.parametrize(
    "text", ["", "lots", "-1GB", "8 GiBs", "1,5GB", "0,500MB", -1, float("nan"), float("inf"), None, True]
)
def test_what_is_no_amount_is_refused(text):
    with pytest.raises(sw.UsageError, match="8GiB"):
        read_bytes(text)


def test_the_largest_size_is_exact():
    analysis = sw.analyze(model(SCALE)).at(M=10)
    assert [analysis.largest("N", memory, runtime="arena") for memory in (803, 804, "1GiB")] == [
        9,
        10,
        (2**30 - 4) // 80,
    ]
    with pytest.raises(sw.ShapeError, match="no N fits"):
        analysis.largest("N", 83, runtime="arena")


def test_free_symbols_are_named():
    with pytest.raises(sw.UsageError, match="still free: M"):
        sw.analyze(model(SCALE)).largest("N", "1GB")
    with pytest.raises(sw.UsageError, match="N, M"):
        sw.analyze(model(SCALE)).largest("K", "1GB")


def test_the_answer_meets_the_requirements():
    analysis = sw.analyze(model("(float[N] x) => (y) <int64[2] s = {-1, 300}> { y = Reshape(x, s) }"))
    assert analysis.largest("N", 16 + 4 * 899, runtime="arena") == 600
    assert sw.analyze(DECODER).at(batch=1, seq=12).largest("past", "1GiB") == 500


@pytest.mark.parametrize(("first", "second", "expected"), [(100_003, 1, 9 * 100_003), (997, 499, 2 * 997 * 499)])
def test_requirements_with_a_long_period(first, second, expected):
    weights = f"<int64[2] s = {{-1, {first}}}, int64[2] t = {{-1, {second}}}>"
    analysis = sw.analyze(model(f"(float[N] x) => (y, z) {weights} {{ y = Reshape(x, s) z = Reshape(x, t) }}"))
    assert analysis.largest("N", 32 + 4 * 1_000_000, runtime="arena") == expected


@pytest.mark.parametrize("memory", [5_000, 9_000, 20_000, 500_000])
def test_a_peak_that_falls_as_the_size_grows(memory):
    text = """(float[N] x) => (y) <int64[1] block = {1024}, int64[1] width = {100}> {
        n = Shape(x) over = Mod(n, block) padding = Sub(block, over) count = Mul(padding, width)
        y = ConstantOfShape(count)
    }"""
    fitting = [n for n in range(1, memory // 4) if 16 + 8 + 4 * n + 400 * (1024 - n % 1024) <= memory]
    assert sw.analyze(model(text)).largest("N", memory, runtime="arena") == max(fitting)


def test_an_unknown_stays_within_its_bound():
    analysis = sw.analyze(model("(float[10] x) => (y) { y = NonZero(x) }"))
    assert [analysis.largest(analysis.unknowns[0].name, memory, runtime="arena") for memory in (64, "1GB")] == [3, 10]


def test_a_comma_that_may_be_a_decimal_point_is_refused():
    with pytest.raises(sw.UsageError, match=r"1\.500 or 1500"):
        read_bytes("1,500 GB")


def test_a_symbol_that_has_a_size_cannot_be_solved_for():
    assert "leave it free" in refusal("fit", DECODER, "--memory", "1GB", "--solve", "seq", "--at", "seq=4")


@pytest.mark.parametrize("amount", [["1KiB"], ["1", "KiB"], ["1024", "bytes"]])
def test_the_model_may_follow_the_amount(tmp_path, amount):
    assert (
        run_json("fit", "--memory", *amount, saved(tmp_path, SCALE), "--at", "M=10", "--runtime=arena")["largest"] == 12
    )


@pytest.mark.parametrize("form", ["{},{}", "{}; {};", "{} {}", "'{},{}'"])
def test_pairs_as_people_list_them(form):
    text = form.format("past.0.key=present.0.key", "past.*.value = present.*.value")
    names = ("0.key", "0.value", "1.value")
    assert run_json("memory", DECODER, "--share", text)["shared"] == {f"past.{n}": f"present.{n}" for n in names}


def test_a_size_that_takes_no_memory_has_no_limit():
    assert sw.analyze(model("(float[N,0] x) => (y) { y = Relu(x) }")).largest("N", 1, runtime="arena") is None


def test_only_an_empty_cache_may_fit():
    analysis = sw.analyze(model(CACHE)).at(B=1, S=2)
    assert [analysis.largest("P", memory, runtime="arena") for memory in (27, 28)] == [0, 1]


def test_a_shared_cache_counts_once():
    analysis = sw.analyze(model(CACHE))
    assert analysis.peak_memory == sw.Dim("8*B*S+8*B*P+4")
    for shared in (analysis.with_shared_cache(), analysis.with_shared_cache({"kept": "more"})):
        assert shared.peak_memory == sw.Dim("8*B*S+4*B*P+4")
        assert shared.at(B=1, S=2, P=0).peak_memory == 20
        offsets = shared.at(B=1, S=2, P=3).plan().offsets
        assert offsets["kept"] == offsets["more"]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"cache.*": "present.*"}, "no input matches"),
        ({"past.*": "next.*"}, "no output"),
        ({"past.*": "logits"}, "same number"),
        ({"input_ids": "logits"}, "cannot hold"),
        ({"past.1.key": "present.0.key"}, "yet to read"),
        ({"past.0.key": "present.1.key", "past.1.key": "present.1.key"}, "only one input"),
        ({"past.*": "present.*", "past.0.key": "logits"}, "only one output"),
        ({1: 2}, "come as a mapping"),
    ],
)
def test_senseless_pairs_are_refused(pairs, message):
    with pytest.raises(sw.UsageError, match=message):
        sw.analyze(DECODER).with_shared_cache(pairs)


@pytest.mark.parametrize("dtype", ["float16", "BF16", np.float16, np.dtype("float16"), 10])
def test_floats_take_the_given_width_and_integers_keep_theirs(dtype):
    text = "(int64[N] i) => (y) <float[2,2] w = {1, 2, 3, 4}> { y = Gather(w, i) }"
    half = sw.analyze(model(text)).with_dtype(dtype).at(N=3)
    assert (half.weight_bytes, half.peak_memory, half.traffic) == (8, 24 + 12, 24 + 12 + 12)


def test_memory_command(tmp_path):
    path = saved(tmp_path, CACHE)
    result = run_json("memory", path, "--at", "B=1,S=2,P=3", "--plan", "--alignment", "4")
    assert (result["peak_memory"], result["input_bytes"], result["output_bytes"]) == (44, 20, 24)
    assert (result["peak_node"], [each["name"] for each in result["live"]]) == ("y", ["more", "kept", "x", "y"])
    assert (result["plan"]["format_version"], result["plan"]["size"]) == (1, 44)
    assert "Peak 4.00 KiB 8·B·(P+S) + 4" in run("memory", path).lines
    assert "still free: B, P, S" in refusal("memory", path, "--plan")
    assert "float16" in refusal("memory", path, "--dtype", "int4")


def test_the_two_ways_to_share_agree():
    by_pattern, found = (
        run_json("memory", DECODER, *how) for how in (["--share", "past.*=present.*"], ["--shared-cache"])
    )
    assert by_pattern == found
    assert found["shared"]["past.1.key"] == "present.1.key"


def test_fit_command(tmp_path):
    path = saved(tmp_path, SCALE)
    assert (
        run_json("fit", path, "--memory", "1", "KiB", "--solve", "N", "--at", "M=10", "--runtime=arena")["largest"]
        == 12
    )
    assert run_json("fit", path, "--memory", "1k", "--at", "M=10", "--dtype", "float16")["largest"] == 25
    statuses = [
        run("fit", path, "--memory", amount, "--at", sizes, "--runtime=arena").status
        for amount, sizes in (("83", "M=10"), ("83", "M=10,N=1"), ("84", "M=10,N=1"))
    ]
    assert statuses == [1, 1, 0]
    assert "M" in refusal("fit", path, "--memory", "1k", "--solve", "N")
    assert "own limit: seq is at most 512" in run("fit", DECODER, "--memory", "1GB", "--at", "batch=1,past=0").out
