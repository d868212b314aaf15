"""The manual's code runs, and its tables are current."""

import doctest
import re
import shlex
import shutil

import pytest

from shapewise.cli.parser import parse_command
from shapewise.opkit import registry
from shapewise.rewrite import pipeline
from shapewise.rewrite.engine import registry as rules

from support.cli import run
from support.manual import commands_in
from support.shared import ROOT

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_REAL_MODELS = [README, *ROOT.glob("docs/guides/*.md")]


def python_blocks(page):
    return re.findall(r"^```(python|pycon)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_operators", dict(registry.registered()))
    rules.all_rules()
    monkeypatch.setattr(rules, "REGISTERED", dict(rules.REGISTERED))
    monkeypatch.setattr(pipeline, "PASSES", list(pipeline.PASSES))
    variables = {}
    for kind, code in python_blocks(page):
        if "import torch\n" in code:
            pytest.importorskip("torch", reason="this page needs torch")
        if kind == "python":
            exec(code, variables)
        else:
            session = doctest.DocTestParser().get_doctest(code, variables, page.name, str(page), 0)
            assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(session, clear_globs=False).failed == 0
            variables = session.globs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_print_what_is_shown(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for line, shown in commands_in(page.read_text(encoding="utf-8")):
        program, *words = shlex.split(line)
        if program != "shapewise" or "|" in words:
            continue
        if page in WITH_REAL_MODELS and "examples/" not in line:
            parse_command(words)  # it needs the network, so benchmarks/guides.py runs it
            continue
        if needs_transformers(line):
            pytest.importorskip("transformers", reason="this page needs transformers")
        printed = run(*words).out
        if not doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS):
            assert printed == shown, line


def needs_transformers(line):
    return any(f"examples/{config.parent.name}" in line for config in ROOT.glob("examples/*/config.json"))


@pytest.mark.parametrize("of_checkpoints", [False, True])
def test_the_readmes_table_works_as_typed(of_checkpoints, tmp_path, monkeypatch):
    if of_checkpoints:
        pytest.importorskip("transformers")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    text = README.read_text(encoding="utf-8")
    lines = [line for line in re.findall(r"\| `(shapewise .*?)`", text) if needs_transformers(line) == of_checkpoints]
    assert lines
    for line in lines:
        if line not in dict(commands_in(text)):  # the test above runs those
            result = run(*shlex.split(line)[1:])
            assert result.status == 0, (line, result.err)
    ignored_by_git = r"examples|build|.*\.onnx|.*\.html"
    assert [path.name for path in tmp_path.iterdir() if not re.fullmatch(ignored_by_git, path.name)] == []


def test_ci_installs_and_tests_with_the_readmes_command():
    command = re.search(r"^```sh\n(.*)", README.read_text(encoding="utf-8"), re.M)[1]
    assert "pytest" in command and command in map(str.strip, (ROOT / ".ci" / "run").read_text("utf-8").splitlines())


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)
