"""The report in a browser."""

import onnx

import shapewise as sw

from support.cli import DECODER, saved
from support.models import model
from support.page import NODE_FIGURES, by_llm, cells, expected, field, is_marked_invalid, number, resize, served, totals


def test_sliders_and_fields_give_pythons_numbers(opened):
    page, analysis = opened(DECODER, "--at", "seq=128,past=64"), sw.analyze(DECODER)
    assert totals(page) == expected(analysis.at(batch=1, seq=128, past=64))
    page.get_by_role("slider", name="seq").press("ArrowRight")
    assert field(page, "seq").input_value() == "160"
    assert totals(page) == expected(analysis.at(batch=1, seq=160, past=64))
    page.get_by_role("slider", name="past").press("Home")
    assert totals(page) == expected(analysis.at(batch=1, seq=160, past=0))
    resize(page, batch=10**12 + 1, seq=333)
    assert totals(page) == expected(analysis.at(batch=10**12 + 1, seq=333, past=0))
    assert totals(page)["flops"] > 2**53 and not is_marked_invalid(page)

    page.select_option("#notation", "exact")
    nodes = analysis.at(batch=10**12 + 1, seq=333, past=0).nodes
    costliest = sorted(nodes, key=lambda node: -node.flops)[:15]
    shown = [(row[1], *map(number, row[4:])) for row in cells(page, "#nodes")]
    assert shown == [(node.name, *(getattr(node, key) for key in NODE_FIGURES)) for node in costliest]
    peak = max(range(len(nodes)), key=lambda at: nodes[at].peak_memory)
    assert f"node {peak + 1}, {nodes[peak].name}" in page.text_content("#peak")

    page.click("#reset")
    assert totals(page) == expected(analysis.at(batch=1, seq=128, past=64))


def test_a_strided_slice_follows_floor_division_min_and_max(opened, tmp_path):
    path = saved(
        tmp_path,
        """(float[n] x) => (y) <int64[1] start = {5}, int64[1] end = {40}, int64[1] axis = {0}, int64[1] step = {3}>
        { y = Slice(x, start, end, axis, step) }""",
    )
    page = opened(path)
    for n in (1, 2, 4, 5, 6, 9, 100):
        resize(page, n=n)
        assert cells(page, "#nodes")[0][3].startswith(f"float[{len(range(n)[5:40:3])}]")
        assert totals(page) == expected(sw.analyze(path).at(n=n))


def test_a_negative_quotient_is_floored(opened, tmp_path):
    path = saved(tmp_path, "(float[a] x, float[b] y, float[c] z) => (w) { w = Concat<axis = 0>(x, y, z) }")
    page = opened(path, "--at", "c=10+(a-b)//(a+3)", "a=1", "b=6")
    assert page.text_content(".held b") == "8"  # -5 // 4 is -2
    assert cells(page, "#nodes")[0][3].startswith("float[15]")


def test_a_size_of_zero_has_formulas_of_its_own(opened, tmp_path):
    """For sizes of at least 1 the first row is one row, but an empty tensor has none."""
    path = saved(
        tmp_path,
        "(float[past, 4] x) => (y) <int64[1] s = {0}, int64[1] e = {1}> { t = Slice(x, s, e) y = Relu(t) }",
    )
    page = opened(path)
    assert totals(page)["flops"] == 4
    resize(page, past=0)
    assert totals(page)["flops"] == 0 and not is_marked_invalid(page)


def test_zeros_that_cannot_run_or_are_not_covered_say_so(opened, tmp_path):
    inputs = ", ".join(f"float[{name}] in_{name}" for name in "abcdefgh")
    path = saved(tmp_path, f"({inputs}) => (y) <int64 first = {{0}}> {{ [take] y = Gather(in_a, first) }}")
    page = opened(path)
    resize(page, a=0)
    assert "cannot run" in page.text_content("#status") and "take" in page.text_content("#status")
    assert "it needs a >= 1" in page.text_content("#status")
    assert is_marked_invalid(page)
    resize(page, a=1, b=0, c=0, d=0)
    assert "--at b=0,c=0,d=0" in page.text_content("#status") and is_marked_invalid(page)
    assert not is_marked_invalid(opened(path, "--at", "b=0,c=0,d=0"))


def test_a_broken_requirement_names_its_node_and_a_remedy(opened):
    page = opened(DECODER, "--at", "past=12")
    resize(page, seq=600)
    (requirement,) = sw.analyze(DECODER).requirements
    assert f"{requirement.node} needs: past+seq <= 512" in page.text_content("#status")
    assert is_marked_invalid(page)
    page.get_by_role("button", name="Set seq to 500").click()
    assert field(page, "seq").input_value() == "500" and not is_marked_invalid(page)


def test_a_tie_stays_tied(opened):
    page = opened(DECODER, "--at", "past=2*seq,seq=10")
    assert field(page, "past").count() == 0
    resize(page, seq=50)
    assert totals(page) == expected(sw.analyze(DECODER).at(batch=1, seq=50, past=100))


def test_an_unknown_has_a_slider_and_keeps_to_its_bound(opened, tmp_path):
    path = saved(tmp_path, "(float[n] x) => (y) { i = NonZero(x) y = Abs(i) }")
    page, (unknown,) = opened(path, "--at", "n=20"), sw.analyze(path).unknowns
    resize(page, **{unknown.name: 7})
    assert totals(page) == expected(sw.analyze(path).at({"n": 20, unknown.name: 7}))
    resize(page, n=5)
    assert field(page, unknown.name).input_value() == "5" and not is_marked_invalid(page)
    resize(page, **{unknown.name: 6})
    assert f"{unknown.name} <= n" in page.text_content("#status") and is_marked_invalid(page)


def test_a_gap_makes_a_total_a_lower_bound(opened, tmp_path):
    page = opened(saved(tmp_path, "(float[n] x) => (z) { y = Relu(x) z = local.Mystery(y) }"), "--at", "n=12")
    assert page.text_content("#total-flops .exact") == "at least 12"
    assert "Mystery" in page.text_content("#gaps")


def test_a_branch_on_sizes_says_that_the_formulas_are_general(opened, tmp_path):
    path = saved(
        tmp_path,
        """(float[n] x) => (y) <int64 few = {8}> { size = Size(x) small = Less(size, few)
        y = If(small) <then_branch = t () => (a) { a = Relu(x) }, else_branch = e () => (b) { b = Softmax(x) }> }""",
    )
    assert opened(path).is_visible("#provisional")


def test_a_requirement_of_one_branch_is_a_warning(opened, tmp_path):
    path = saved(
        tmp_path,
        """(float[n] x, bool c) => (y) <int64 i = {9}>
        { y = If(c) <then_branch = t () => (a) { a = Gather(x, i) }, else_branch = e () => (b) { b = Relu(x) }> }""",
    )
    page = opened(path, "--at", "n=5")
    assert "if the data takes" in page.text_content("#status") and "n is at least 10" in page.text_content("#status")
    assert not is_marked_invalid(page)


def test_modules_open_by_keyboard_and_the_table_searches_and_sorts(opened):
    page = opened(DECODER, "--at", "seq=128,past=0", width=380)
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert not page.is_visible("#provisional")
    page.set_viewport_size({"width": 1280, "height": 800})
    page.select_option("#measure", "macs")
    page.get_by_role("button", name="layers.0", exact=True).press("Enter")
    # The two projections of the MLP: 128 rows of 32 by 64, and back.
    assert ["mlp", "5", "524 k", "25.0%"] in cells(page, "#modules")
    assert cells(page, "#operators")[0][0::2] == ["MatMul", "2.10 M"]
    page.get_by_role("button", name="Whole model").press("Enter")
    assert cells(page, "#operators")[0] == ["MatMul", "17", "5.24 M", "100.0%"]

    page.get_by_role("button", name="#").click()
    page.click("#next")
    assert cells(page, "#nodes")[0][0] == "16"
    page.fill("#search", "softmax [1,4,128,128]")
    assert [row[2] for row in cells(page, "#nodes")] == ["Softmax", "Softmax"]
    page.locator("#memory").press("Home")
    assert "at node 1," in page.get_attribute("#memory", "aria-valuetext")


def test_an_onnx_decoder_opens_on_its_graph_and_offers_serving(opened, tmp_path):
    page = opened(DECODER, "--at", "batch=2,seq=100,past=20", "--shared-cache", "--no-overwrite")
    assert page.is_visible("#totals")
    page.get_by_role("button", name="Serving").click()
    page.fill("#budget", "1MiB")
    assert served(page) == by_llm(sw.analyze(DECODER).llm("1MiB", batch=2, context=120))
    stream = "(float[batch,n] x, float[batch,past] past_x) => (present_x) { present_x = Concat<axis = 1>(past_x, x) }"
    assert opened(saved(tmp_path, stream)).locator(".switch").count() == 0


def test_names_stay_text(opened, tmp_path):
    name = "</script><img src=x>"
    proto = model("(float[n] x) => (y) { r = Relu(x) y = local.Mystery(r) }")
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    proto.graph.node[0].name = name
    proto.graph.node[1].name = proto.graph.node[1].op_type = "<!--<script>{{ 7*7 }}<img src=y>"
    onnx.save(proto, tmp_path / "<img src=z>.onnx")
    page = opened(tmp_path / "<img src=z>.onnx")
    assert [row[1] for row in cells(page, "#nodes")] == [node.name for node in proto.graph.node]
    assert field(page, name).count() == 1 and page.text_content("h1") == "<img src=z>.onnx"
    assert page.locator("img").count() == 0


def test_a_model_without_nodes_or_symbols(opened, tmp_path):
    page = opened(saved(tmp_path, "(float[3] x) => (x) {}"))
    assert totals(page)["peak_memory"] == 12
    assert page.text_content("#symbols") == "Every size is fixed."
