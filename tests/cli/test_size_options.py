import shlex

import pytest

from support.cli import DECODER, refusal, run, run_json, saved

ODD = '(float["batch size","in:0",size,"a,b=c",n_1_0] x) => (y) { y = Relu(x) }'
VALUED = """(float[n] x, int64 count, int64[2] shape, bool flag, int64[b,k] table) => (ramp, grown, picked)
<int64 zero = {0}, int64 one = {1}, int64[1] two = {2}, int64[1] three = {3}> {
    ramp = Range(zero, count, one)
    grown = ConstantOfShape(shape)
    length = Where(flag, two, three)
    picked = ConstantOfShape(length)
}"""


def typed(line, path):
    return [path if word == "MODEL" else word for word in shlex.split(line)]


@pytest.mark.parametrize(
    "line",
    [
        "MODEL --at batch=2,seq=128",
        "MODEL --at batch=2 --at seq=128 --at batch=1+1",
        "MODEL --at 'batch=2 seq=128'",
        "MODEL --at ' batch = 2 , seq = 1_28, '",
        "MODEL --at 'batch=2;\u00a0seq=128\r'",
        "MODEL --at batch=2, seq=128",
        "MODEL --at=batch=2 seq=128",
        "--at batch=2 seq=128 MODEL",
        "--at batch = 2 seq = 128 MODEL",
        "--at batch= 2 seq =128 summary MODEL",
        "cost --at batch=2 seq=130 - batch MODEL",
        "MODEL --at 'seq=max(batch, 128),batch=2'",
        "MODEL --at 'seq=64 * batch batch=2'",
        "MODEL --at '`batch`=2 `seq` = 128'",
        "MODEL --input input_ids=2x128",
        "--input input_ids=2,128 MODEL",
        "--input input_ids = 2 x 128 MODEL",
        "MODEL --input 'input_ids=[2, 128]'",
        "MODEL --input input_ids=[2, 128]",
        "MODEL --input 'input_ids=(2, 1_28)' --at batch=2",
        "MODEL --input input_ids=2\u00d7128",
    ],
)
def test_sizes_as_people_type_them(line):
    assert run_json(*typed(line, DECODER))["sizes"] == {"batch": 2, "seq": 128}


@pytest.mark.parametrize("line", ["'past=seq + batch'", "past=seq + batch", "past = batch +seq"])
def test_a_formula_ties_symbols(line):
    assert run_json("--at", *shlex.split(line), DECODER)["sizes"] == {"past": "batch+seq"}


def test_several_shapes_in_one_option():
    sizes = run_json(DECODER, "--input", "input_ids=1,7,past.0.key=1,4,0,8")["sizes"]
    assert sizes == {"batch": 1, "seq": 7, "past": 0}


@pytest.mark.parametrize(
    "line",
    [
        "'size=5 batch size=2 in:0=3 a,b=c=4 n_1_0=6'",
        "size=5 batch size=2 in:0=3,a,b=c=4 n_1_0=6",
        "'`batch size`=2,`in:0`=`batch size`+1,`a,b=c`=4,size=n_1_0-1,n_1_0=6'",
    ],
)
def test_odd_symbol_names(line, tmp_path):
    summary = run_json("--at", *shlex.split(line), saved(tmp_path, ODD))
    assert summary["outputs"][0]["shape"] == [2, 3, 5, 4, 6]


def test_a_model_may_have_an_equals_sign_in_its_name(tmp_path):
    path = saved(tmp_path, "(float[n] x) => (y) { y = Relu(x) }", "lr=3")
    assert run_json("--at", "n=4", path)["sizes"] == {"n": 4}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--at batch=1,batch=2", "batch is given twice, as 1 and as 2"),
        ("--at batch=1 --at batch=2", "twice"),
        ("--at bacth=1", "unknown symbol 'bacth': did you mean 'batch'? The symbols are batch, seq, past"),
        ("--at seq=1 bacth = 1", "unknown symbol 'bacth'"),
        ("--at 'seq=1, batch size=1'", "unknown symbol 'batch size'"),
        ("--at batch=-1", "negative"),
        ("--at batch = -1", "negative"),
        ("--at batch=two", "whole number"),
        ("--at batch=1.5", "whole number"),
        ("--at seq=128,256", "whole number"),
        ("--at seq=1 28", "whole number"),
        ("--at batch=,seq=1", "expected --at SYMBOL=SIZE"),
        ("--at batch", "expected --at SYMBOL=SIZE"),
        ("--at =3", "expected --at SYMBOL=SIZE"),
        ("--at", "expected --at SYMBOL=SIZE"),
        ("--input ids=1x2", "the inputs are input_ids, "),
        ("--input 1x2", "expected --input NAME=SHAPE"),
        ("--input input_ids=-1x2", "negative"),
        ("--input input_ids=1,,2", "whole number"),
        ("--input input_ids=1x2 input_ids=1x3", "twice"),
        ("--input input_ids=1x2 --value input_ids=1,2", "both"),
        ("--value input_ids=yes", "numbers, true or false"),
        ("--value input_ids=1.5", "cannot hold"),
        ("--value input_ids=[[1],[2,3]]", "different lengths"),
        ("--value input_ids=[1,2", "never closed"),
    ],
)
def test_bad_sizes(line, message):
    assert message in refusal(DECODER, *shlex.split(line))


@pytest.mark.parametrize(
    "line", ["--at seq=600,past=0", "--at seq=600 --json", "--input input_ids=3", "--at seq=2 --input input_ids=1x3"]
)
def test_sizes_at_which_the_model_cannot_run(line):
    assert "512" in (message := refusal(DECODER, *line.split(), status=1)) or "input_ids" in message


@pytest.mark.parametrize(
    "line",
    [
        "count=16000 shape=4,6 flag=false table=1,2,3",
        "'count=16_000, shape=[4, 6], flag=False, table=[[1, 2, 3]]'",
        "count=[16000] --value shape=4 6 --value flag = 0 table=[7,8,9]",
    ],
)
def test_values_settle_shapes(line, tmp_path):
    summary = run_json(saved(tmp_path, VALUED), "--value", *shlex.split(line))
    assert [output["shape"] for output in summary["outputs"]] == [[16000], [4, 6], [3]]
    assert summary["sizes"] == {"b": 1, "k": 3}


def test_an_unknown_takes_a_size_too(tmp_path):
    path = saved(tmp_path, "(float[n] x) => (y) { [find] y = NonZero(x) }")
    (unknown,) = run_json(path)["unknowns"]
    assert f"{unknown['name']} <= n find" in run(path).lines
    assert run_json(path, "--input", "x=9", "--at", f"{unknown['name']}=4")["outputs"][0]["shape"] == [1, 4]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("sizes=1,024", "group digits only with _"),
        ("rate=16 000", "group digits only with _"),
        ("rate=22,500", "takes one number"),
        ("rate=" + "9" * 30, "64 bits"),
    ],
)
def test_a_number_in_pieces_is_no_list(tmp_path, value, message):
    path = saved(tmp_path, "(int64[n] sizes, int64 rate) => (y) { y = Mul(sizes, rate) }")
    assert message in refusal(path, "--value", value)


def test_nan_is_a_value_like_any_other(tmp_path):
    path = saved(tmp_path, "(float[n] x) => (y) { y = Relu(x) }")
    assert run_json(path, "--value", "x=nan,1")["outputs"][0]["shape"] == [2]
