import re

from shapewise.rewrite.engine.registry import all_rules
from shapewise.rewrite.pipeline import PASSES

from support.shared import ROOT


def test_the_manual_lists_the_built_in_rules():
    page = (ROOT / "docs" / "rules.md").read_text(encoding="utf-8")
    table = page.replace("\\*", "*")
    expected = {rule.name: rule.about + " Cost decides." * rule.trades for rule in all_rules()}
    assert dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", table, re.MULTILINE)) == expected


def test_the_manual_lists_the_passes_in_order():
    page = (ROOT / "docs" / "optimizer.md").read_text(encoding="utf-8")
    section = page.partition("## The passes")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE) == [each.__name__ for each in PASSES]
