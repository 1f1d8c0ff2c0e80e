"""The tutorial, followed from top to bottom in an empty folder, prints what it shows."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
PROGRAMS = {"streamflow": [sys.executable, "-m", "streamflow"], "python": [sys.executable]}


def without_timings(text):
    return re.sub(r"in [\d.]+ s, [\d.,]+ rows/s", "in some time", text).strip()


def pattern(shown):
    """`...` stands for any text, and on a line of its own for any lines or none."""
    return ".*".join(map(re.escape, re.split(r"\s*\.\.\.\s*", without_timings(shown))))


def run(command, folder):
    program, *arguments = shlex.split(command)
    return subprocess.run(
        [*PROGRAMS.get(program, [program]), *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONUNBUFFERED": "1", "COLUMNS": "120"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout


@pytest.mark.full
def test_each_command_prints_what_the_tutorial_shows(tmp_path):
    for header, body in re.findall(r"(?ms)^```([^\n]+)\n(.*?)^```", TUTORIAL.read_text()):
        if saved := re.search(r'title="(.+)"', header):
            (tmp_path / saved[1]).write_text(body)
        elif header == "console":
            for step in re.split(r"(?m)^\$ ", body)[1:]:
                command, _, shown = step.partition("\n")
                printed = without_timings(run(command, tmp_path))
                assert re.fullmatch(pattern(shown), printed, re.DOTALL), f"$ {command}\n{printed}"
    assert len((tmp_path / "train.jsonl").read_text().splitlines()) == 4
