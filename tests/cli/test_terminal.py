import os
import re
import sys
from pathlib import Path

import pytest

from streamflow.cli.terminal import table
from streamflow.jobs.display import Display
from streamflow.jobs.progress import Progress
from streamflow.llm.usage import Usage


def test_a_table_lines_up_wide_characters():
    lines = list(table(["Name", "Rows"], [["注文です", 1], ["orders", 200]]))
    assert lines == ["", "Name      Rows", "注文です     1", "orders     200"]


@pytest.fixture
def drawn(capsys, monkeypatch):
    """What a terminal has been sent while a job runs."""
    monkeypatch.setattr(os, "environ", {"TERM": "xterm", "COLUMNS": "80"})
    usage = Usage(total_tokens=593_712, cost_usd=0.0881)
    counts = {"read": 1438, "scheduled": 1438, "completed": 1310, "written": 1285, "rejected": 22, "failed": 3}
    pace = {"seconds": 7.2, "pace": "the provider", "retries": 40, "throttled": 0}
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with Display(shown=True) as display:
        display(Progress(**counts, **pace, running=128, total=6000, usage=usage))
        return capsys.readouterr().err


def test_the_cursor_stays_visible_in_case_the_job_is_killed(drawn):
    assert drawn.rindex("\x1b[?25h") > drawn.rfind("\x1b[?25l")


def test_the_readme_pictures_the_display(drawn):
    picture = re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", drawn).strip()
    assert f"```text\n{picture}\n```" in (Path(__file__).parents[2] / "README.md").read_text()
