"""What the report says beside its figures, and how it takes a reader's input."""

import pytest

import shapewise as sw

from support.cli import DECODER, saved
from support.page import BROKEN_WORDS, cells, field, is_marked_invalid, number, resize, totals
from support.shared import ROOT

BRANCHES = """(float[n] x, bool c) => (y) <int64 i = {9}, int64 j = {4}> { [choice] y = If(c) <
    then_branch = t () => (a) { s = Softmax(x) [far] a = Gather(s, i) },
    else_branch = e () => (b) { [near] b = Gather(x, j) }> }"""


def footprint(page):
    return {key: number(page.text_content(f"#memory-{key} .exact")) for key in ("cache", "activations", "total")}


def test_memory_is_weights_cache_and_activations(opened, tmp_path):
    text = """(float[seq] x, float[past] past_x) => (present_x, y) <float[1] w = {2}> {
        present_x = Concat<axis = 0>(past_x, x) y = Mul(x, w) }"""
    page = opened(saved(tmp_path, text), "--at", "seq=2,past=100")
    assert footprint(page) == {"cache": 400 + 408, "activations": 8 + 8, "total": 4 + 808 + 16}
    assert "without the weights" in page.text_content("#total-peak_memory")
    resize(page, seq=5)
    assert cells(page, "#outputs") == [
        ["present_x", "float[105]\nfloat[past+seq]", "420 B"],
        ["y", "float[5]\nfloat[seq]", "20 B"],
    ]
    assert footprint(opened(saved(tmp_path, text), "--at", "seq=2,past=100", "--shared-cache"))["cache"] == 408


def test_a_defect_shows_with_its_remedy(opened):
    page = opened(ROOT / "examples" / "baked.onnx")
    assert page.get_by_role("button", name="This model has a defect").is_visible()
    assert "Remedy" in page.text_content("#lint")
    assert "No defect" in opened(DECODER).text_content("#lint")


def test_a_total_says_that_it_rests_on_a_made_up_size(opened, tmp_path):
    text = """(float[3] x, int64 count) => (few, z) <int64 zero = {0}, int64 one = {1}> {
        i = NonZero(x) few = Abs(i) r = Range(zero, count, one) z = Einsum<equation="i,j->ij">(r, r) }"""
    page = opened(saved(tmp_path, text))
    for tile in ("#total-flops", "#memory-total"):
        assert page.text_content(f"{tile} .caveat") == "Assumes range1 = 256, which the data decides."
    assert page.locator("#total-weight_bytes .caveat").count() == 0
    assert field(page, "range1").is_visible() and not field(page, "nonzero1").is_visible()


def test_the_costlier_branch_is_named_and_no_branch_is_not_valid(opened, tmp_path):
    page = opened(saved(tmp_path, BRANCHES))
    assert page.text_content("#total-flops .caveat") == "Counts the costlier branch of choice."
    resize(page, n=5)
    assert not is_marked_invalid(page)
    resize(page, n=4)
    assert is_marked_invalid(page) and "Neither branch of choice runs" in page.text_content("#status")
    assert page.locator("#remedies button").all_text_contents() == ["Set n to 5"]


def test_two_wrong_sizes_are_mended_together(opened, tmp_path):
    text = "(float[1,1,height,width] x) => (y) { y = SpaceToDepth<blocksize = 8>(x) }"
    page = opened(saved(tmp_path, text))
    resize(page, height=250, width=250)
    offers = [f"Set height to {size} and width to {size}" for size in (248, 256)]
    assert page.locator("#remedies button").all_text_contents() == offers
    page.get_by_role("button", name=offers[0]).click()
    assert field(page, "width").input_value() == "248" and not is_marked_invalid(page)


def test_a_module_filters_the_table_and_ends_at_its_nodes(opened, tmp_path):
    nodes = " ".join(f'["/layers.{n}/mlp/Relu"] y{n} = Relu(x) ["/layers.{n}/Neg"] z{n} = Neg(x)' for n in (1, 10, 11))
    page = opened(saved(tmp_path, f"(float[n] x) => (y1) {{ {nodes} }}"))

    def listed():
        return sorted(row[1] for row in cells(page, "#nodes"))

    page.fill("#search", "layers.1")
    assert listed() == ["/layers.1/Neg", "/layers.1/mlp/Relu"]
    page.fill("#search", "z10")
    assert listed() == ["/layers.10/Neg\nwrites z10"]
    page.fill("#search", "")
    page.get_by_role("button", name="layers.1", exact=True).click()
    assert listed() == ["/layers.1/Neg", "/layers.1/mlp/Relu"]
    page.get_by_role("button", name="(its own nodes)").click()
    assert cells(page, "#modules") == [["/layers.1/Neg", "1", "256", "100.0%"]] and listed() == ["/layers.1/Neg"]
    page.click("#all-nodes")
    assert len(listed()) == 6


def test_the_table_reaches_into_bodies(opened, tmp_path):
    page = opened(saved(tmp_path, BRANCHES))
    page.fill("#search", "near")
    assert [row[:3] for row in cells(page, "#nodes")] == [["1.1", "near\nin the else branch of choice", "Gather"]]
    text = """(float[n] x) => (y) <int64 three = {3}, bool yes = {1}> { y = Loop(three, yes, x) <
        body = b (int64 i, bool c, float[n] v) => (bool go, float[n] w) { go = Identity(c) [step] w = Relu(v) }> }"""
    page = opened(saved(tmp_path, text), "--at", "n=10")
    page.fill("#search", "step")
    assert cells(page, "#nodes")[0][4] == "30"


def test_a_mistyped_size_changes_nothing_and_keys_miss_no_stop(opened):
    page = opened(DECODER, "--at", "seq=300,past=0")
    before = totals(page)
    for text in ("4k", "4.096"):
        field(page, "seq").select_text()
        field(page, "seq").press_sequentially(text)
        field(page, "seq").blur()
        assert (totals(page), field(page, "seq").input_value()) == (before, "300")
        assert f"“{text}” is not a whole number" in page.locator(".mistake").nth(1).text_content()
    for key, size in (("ArrowLeft", "256"), ("ArrowRight", "320")):
        resize(page, seq=299)
        page.get_by_role("slider", name="seq").press(key)
        assert field(page, "seq").input_value() == size and not page.locator(".mistake").nth(1).text_content()


def test_a_complaint_goes_with_the_text_that_caused_it(opened):
    page = opened(DECODER, "--at", "seq=300,past=0")
    for clear in (lambda: resize(page, seq=""), lambda: page.click("#reset"), lambda: page.click("#reset")):
        resize(page, seq="4k")
        assert "“4k” is not" in page.inner_text("aside")
        clear()
        assert "is not" not in page.inner_text("aside") and field(page, "seq").get_attribute("aria-invalid") == "false"
    assert field(page, "seq").input_value() == "300"


def test_a_what_if_is_named_and_the_types_are_those_of_the_bytes(opened, tmp_path):
    path = saved(tmp_path, "(float[n] x, int64[n] i) => (y) { y = Gather(x, i) }")
    page = opened(path, "--at", "n=10", "--dtype", "float16", "--no-overwrite")
    assert "floats sized as float16 and no output overwriting an input" in page.inner_text("#what-if")
    assert cells(page, "#inputs") == [["x", "float16[10]\nfloat16[n]", "20 B"], ["i", "int64[10]\nint64[n]", "80 B"]]
    assert cells(page, "#nodes")[0][3].startswith("float16[10]")
    assert "sharing an input's buffer" in opened(DECODER, "--shared-cache").inner_text("#what-if")
    assert opened(path).locator("#what-if").count() == 0


CUT = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.className)"


@pytest.mark.parametrize("form", ["rounded", "formulas"])
def test_nothing_is_cut_or_broken_inside_a_word(opened, tmp_path, form):
    name, size = (
        "/model/encoder.layers.12/self_attention/query_key_value_projection/MatMul",
        "past_sequence_length_of_all",
    )
    text = f'(float[batch_size,{size},64] hidden_states_before_the_projection) => (y) {{ ["{name}"] y = '
    page = opened(saved(tmp_path, text + "LogSoftmax(hidden_states_before_the_projection) }"))
    page.select_option("#notation", form)
    for width in (380, 760, 800, 1130, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(BROKEN_WORDS) == []
        assert page.locator("html, aside, .scroll, .tensors").evaluate_all(CUT) == []


@pytest.mark.parametrize(("runtime", "share"), [("onnxruntime", 0.7), ("arena", 1)])
def test_the_verdict_is_that_of_fit_or_safer(opened, runtime, share):
    analysis = sw.analyze(DECODER).at(seq=128, past=0)
    largest = analysis.largest("batch", "64MiB", runtime=runtime)
    page = opened(DECODER, "--at", "seq=128,past=0", "--runtime", runtime)
    page.fill("#fit-budget", "64MiB")
    resize(page, batch=(batch := int(largest * share)))
    shown, needed = number(page.text_content("#fit .exact")), analysis.at(batch=batch).fit(1, runtime=runtime).needed
    assert share * shown <= needed <= shown and runtime in page.text_content("#fit")
    assert page.text_content("#fit-verdict") == "It fits in 64.0 MiB"
    if runtime == "onnxruntime":  # near the budget, the formula cannot tell
        page.fill("#fit-budget", f"{shown}B")
        assert page.text_content("#fit-verdict").startswith("It probably fits")
        page.fill("#fit-budget", "64MiB")
        resize(page, batch=largest + 1)
        assert page.text_content("#fit-verdict").startswith("It may not fit")
    resize(page, batch=largest + 1 if runtime == "arena" else 4 * largest)
    page.reload()
    assert page.text_content("#fit-verdict") == "It does not fit in 64.0 MiB"
    assert ("--runtime arena" in page.text_content("#command")) == (runtime == "arena")
