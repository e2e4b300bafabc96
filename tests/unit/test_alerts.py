import re
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import ROOT
from twopool.observe.report import METRICS

RULES = ROOT / "docs/reference/alerts.yml"


@pytest.mark.parametrize(
    "arguments",
    [("check", "rules", RULES), ("test", "rules", Path(__file__).with_name("alert-cases.yml"))],
    ids=["are valid", "fire when they should"],
)
def test_the_rules(arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def named_in(path):
    return set(re.findall(r"twopool_([a-z_]+?)(?:_total|_sum|_count|_bucket)?\b", path.read_text()))


def test_the_rules_use_only_metrics_that_exist():
    assert set() < named_in(RULES) <= METRICS.keys()


def test_the_manual_lists_every_metric():
    assert named_in(ROOT / "docs/reference/metrics.md") == METRICS.keys()
