import pytest

from support.cli import DECODER, refusal, run, run_json


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "rules.py").write_text("print('loaded')")
    return path


def test_what_a_plugin_prints_stays_out_of_the_result(plugin):
    assert run_json("--plugin", plugin, "cost", DECODER)["by"] == "op"
    assert run(DECODER, "--plugin", plugin).err == "loaded\n"


def test_a_plugin_that_exits_does_not_pass_for_an_answer(plugin):
    plugin.write_text("raise SystemExit(0)")
    assert "cannot load the plugin" in refusal(DECODER, "--plugin", plugin)


@pytest.mark.parametrize("command", ["annotate", "optimize", "report"])
def test_no_output_replaces_a_plugin(plugin, command):
    plugin.write_text("pass")
    assert "which this command needs" in refusal(command, DECODER, "--plugin", plugin, "-o", plugin)
    assert plugin.read_text() == "pass"
