"""The manual's code runs, and its tables are current."""

import doctest
import re
import shlex
import shutil

import pytest

from shapewise.opkit import registry
from shapewise.rewrite import pipeline
from shapewise.rewrite.engine import registry as rules

from support.cli import run
from support.shared import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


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
    text = page.read_text(encoding="utf-8")
    for words, shown in re.findall(r"^```console\n\$ shapewise ([^|\n]*)\n(.*?)^```", text, re.S | re.M):
        if "llama-8b" in words:
            pytest.importorskip("transformers", reason="this page needs transformers")
        printed = run(*shlex.split(words)).out
        if not doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS):
            assert printed == shown, words


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)
