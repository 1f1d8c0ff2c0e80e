import os
import re
import sys

import pytest

from streamflow.cli.display import table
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


def test_the_display_shows_counts_cost_and_what_it_waits_for(drawn):
    assert re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", drawn).strip().splitlines() == [
        "1,310 of 6,000 rows, 182 rows/s, 25 s left",
        "━" * 8 + "╸" + "━" * 31,
        "1,285 written, 22 rejected, 3 failed, 593,712 tokens, $0.0881",
        "128 running, 40 retried, waiting for the provider",
    ]
