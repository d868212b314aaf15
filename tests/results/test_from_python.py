"""Whatever a command does, Python does."""

import pickle

import pytest

import shapewise as sw

from support.cli import DECODER, run_json
from support.models import model

SIZES = {"batch": 1, "seq": 4, "past": 2}
AT = "--at=batch=1,seq=4,past=2"


@pytest.fixture(scope="module")
def general():
    return sw.analyze(DECODER)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        (["summary", AT], lambda a: a.at(SIZES)),
        (["cost", "--by=module"], lambda a: a.breakdown(by="module")),
        (["cost", "--by=node", "--sort=traffic", AT], lambda a: a.at(SIZES).breakdown("node", sort="traffic")),
        (["memory", "--plan", AT], lambda a: a.at(SIZES).memory(plan=True)),
        (["fit", "--memory=1GB", "--at=seq=4,past=2"], lambda a: a.at(seq=4, past=2).fit("1GB")),
        (["check"], lambda a: a.check()),
        (["show", "--shapes"], lambda a: sw.listing(a, shapes=True)),
        (["diff", DECODER, AT, "--fail-above=5%"], lambda a: sw.diff(a, DECODER, fail_above=5).at(SIZES)),
        (["diff", DECODER, AT], lambda a: sw.diff(a.at(SIZES), a.at(SIZES))),
        (["optimize", AT], lambda a: sw.optimize(a.at(SIZES))),
        (["optimize", "--list"], lambda a: sw.list_rules()),
    ],
)
def test_a_commands_json_is_its_results_dict(general, words, call):
    assert run_json(words[0], DECODER, *words[1:]) == call(general).to_dict()


def test_latency_and_the_report(general, tmp_path):
    assert run_json(DECODER, AT, "--device=h100")["latency_lower_bound"] == general.at(SIZES).latency("h100").to_dict()
    printed = run_json("report", DECODER, "--at=seq=9", "-o", path := tmp_path / "page.html")
    page = path.read_text(encoding="utf-8")
    path.unlink()
    assert general.report(path, at={"seq": 9}).to_dict() == printed
    assert path.read_text(encoding="utf-8") == page


def test_rows_go_into_a_data_frame(general):
    pandas = pytest.importorskip("pandas")
    sized = general.at(SIZES)
    assert pandas.DataFrame(sized.breakdown(by="node").rows)["macs"].sum() == 128 * 2 * 4 + 24576 * 4 + 128 * 4 * 4
    assert pandas.DataFrame(general.breakdown().rows).set_index("name").at["MatMul", "macs"] is general.macs
    assert pandas.DataFrame(sized.memory().live)["nbytes"].sum() == sized.peak_memory
    assert pandas.DataFrame(sized.latency("t4").rows)["seconds"].sum() == pytest.approx(sized.latency("t4").seconds)
    assert not pandas.DataFrame(sw.diff(sized, sized).rows)["change"].any()


def test_a_plot_is_a_figure_and_a_file(general, tmp_path):
    figure = sw.plot(general.breakdown(), tmp_path / "cost.png")
    assert figure.axes[0].get_yticklabels()[0].get_text() == "MatMul"
    assert (tmp_path / "cost.png").read_bytes().startswith(b"\x89PNG")


def test_a_shape_error_has_fields(general):
    with pytest.raises(sw.ShapeError) as caught:
        general.at(seq=600, past=0)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.condition, error.nearest) == ("seq <= 512", ({"seq": 512},))
    assert error.node in [node.name for node in general.nodes]
    with pytest.raises(sw.ShapeError) as caught:
        sw.analyze(model("(float[2,3] x) => (y) { y = MatMul(x, x) }"))
    assert (caught.value.node, caught.value.nearest) == ("y", ())


def test_any_figure_is_evaluated_in_one_way(general):
    assert [sw.evaluate(figure, SIZES) for figure in (general.shape("logits"))] == [1, 4, 256]
    with pytest.raises(sw.UndecidedError, match="batch, past"):
        sw.evaluate(general.macs, seq=1)


@pytest.mark.parametrize(
    "call",
    [
        lambda a: a.breakdown("layer"),
        lambda a: a.breakdown(depth=2),
        lambda a: a.check(runs=0),
        lambda a: a.report(at={"seq": "2*past"}),
        lambda a: sw.diff(a, a, fail_above={"speed": 5}),
        lambda a: sw.optimize(a, "Cast", explain="Gelu"),
        lambda a: sw.plot(a),
    ],
)
def test_a_senseless_argument_is_refused(general, call):
    with pytest.raises(sw.UsageError):
        call(general)
