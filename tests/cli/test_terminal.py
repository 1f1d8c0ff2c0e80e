import sys

from streamflow.cli.display import Display
from streamflow.cli.terminal import table
from streamflow.jobs.progress import Progress
from streamflow.llm.usage import Usage


def test_a_table_lines_up_wide_characters():
    lines = list(table(["Name", "Rows"], [["注文です", 1], ["orders", 200]]))
    assert lines == ["", "Name      Rows", "注文です     1", "orders     200"]


def test_the_cursor_stays_visible_in_case_the_job_is_killed(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with Display(shown=True) as display:
        display(Progress(9, 9, 3, 3, 0, 0, 6, 9, Usage(), 1.0, None, 0, 0))
        drawn = capsys.readouterr().err
    assert "3 of 9 rows, 3 rows/s, 2.0 s left" in drawn
    assert drawn.rindex("\x1b[?25h") > drawn.rfind("\x1b[?25l")
