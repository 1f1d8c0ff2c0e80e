import json
import random
import shutil
import string
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from streamflow import get_model
from streamflow.llm.fingerprint import fingerprint
from streamflow.llm.user_source import ANSWER_SHAPING_OPTIONS

JUDGE = '''
import functools, os, random, tempfile, time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import helpers
from helpers import LIMIT as MOST
from streamflow import as_pipeline, get_model, tool
from streamflow.jobs.validators import answer_length

THRESHOLD = 0.5
BASE = "Grade this"
PROMPT = BASE + ": {}"
RUBRIC = Path(__file__).with_name("rubric.txt").read_text()
TEXTS = {"judge": Path(__file__).with_name("judge.txt").read_text()}
BANNED = ["one"]
BANNED.append("two")
UNUSED = 1
STARTED, TODAY, SEED = time.time(), datetime.now().strftime("%A %d %B %Y at %I:%M:%S.%f %p"), random.random()
SCRATCH = f"/tmp/my own folder of files/{random.random()}"
URL = "http://127.0.0.1:1/v1"
model = get_model("judge-a", base_url=URL, rpm=60)
calls, log, last = 0, [], "nothing so far at all"


def scale(x):
    """Scale it."""
    return x * 2  # doubled


def side_tool():
    """Look it up."""


@tool
def lookup(key: str):
    """Find a key."""
    return key.upper()


@functools.lru_cache
def cached():
    return 11


@dataclass
class Between:
    least: int
    seen: int = 0

    def __call__(self, record):
        self.seen += 1
        return self.least < 99


def at_least(least, stamp):
    margin = 3

    def check(record):
        return least + margin, stamp, margin

    return check


def weigh(record, weight):
    return weight


@as_pipeline("p", get_model("teacher", base_url="http://127.0.0.1:2/v1"))
async def pipeline(context):
    global calls, last
    from late import LATE

    calls += 1
    last = f"the row that came last was {random.random()}"
    log.append(last)
    other = get_model("other", base_url="http://127.0.0.1:3/v1", api_key_env="KEY_A")
    await model.generate(PROMPT.format(RUBRIC, TEXTS["judge"], log[0]), tools=[side_tool, lookup])
    print(STARTED, TODAY, SEED, SCRATCH, other)
    return scale(THRESHOLD), helpers.tidy(), helpers.CAP, MOST, BANNED, cached(), LATE


CUT = 21
objects = [pipeline.function, Between(7), at_least(CUT, time.time()), functools.partial(weigh, weight=0.25)]
objects += [answer_length(10), lambda record: f"{record:>{THRESHOLD}}" != "nope"]
'''
FILES = {
    "judge.py": JUDGE,
    "helpers.py": "LIMIT = 100\nCAP = 200\nSPARE = 5\nSTRIP = 'xy'\n\ndef tidy():\n    return STRIP\n",
    "late.py": "LATE = 300\n",
    "rubric.txt": "Give points for being right.",
    "judge.txt": "请给这个回答打分并说明理由",
}


@pytest.fixture
def taken(tmp_path, monkeypatch):
    """Write the files with one edit, import them afresh and give their fingerprint and the main module."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def take(old="", new=""):
        assert not old or sum(text.count(old) for text in FILES.values()) == 1
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        for name, text in FILES.items():
            (folder / name).write_text(text.replace(old, new) if old else text, encoding="utf-8")
        forget()
        monkeypatch.syspath_prepend(folder)
        module = __import__("judge")
        return fingerprint(module.objects), module

    def forget():
        for name in ("judge", "helpers", "late"):
            sys.modules.pop(name, None)

    yield take
    forget()


def changes(before, after):
    return {name for name in before | after if before.get(name) != after.get(name)}


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("THRESHOLD = 0.5", "THRESHOLD = 0.6", "THRESHOLD in judge.py"),
        ('"Grade this"', '"Mark this"', "BASE in judge.py"),
        ("being right", "being short", "RUBRIC in judge.py"),
        ("说明理由", "简要说明", "TEXTS in judge.py"),
        ('append("two")', 'append("three")', "BANNED in judge.py"),
        ("x * 2", "x * 3", "scale in judge.py"),
        ("Look it up.", "Search for it.", "the docstring of side_tool"),
        ("Find a key.", "Find any key.", "the tool lookup"),
        ("key.upper()", "key.lower()", "lookup in judge.py"),
        ("return 11", "return 12", "cached in judge.py"),
        ("judge-a", "judge-b", "model in judge.py"),
        ('get_model("other"', 'get_model("another"', "pipeline in judge.py"),
        ("LIMIT = 100", "LIMIT = 101", "LIMIT in helpers.py"),
        ("CAP = 200", "CAP = 201", "CAP in helpers.py"),
        ("'xy'", "'xz'", "STRIP in helpers.py"),
        ("LATE = 300", "LATE = 301", "LATE in late.py"),
        ("Between(7)", "Between(8)", "least of Between"),
        ("self.least < 99", "self.least < 98", "Between in judge.py"),
        ("CUT = 21", "CUT = 22", "least of at_least"),
        ("margin = 3", "margin = 4", "margin in judge.py"),
        ("weight=0.25", "weight=-0.25", "weight of weigh"),
        ("answer_length(10)", "answer_length(11)", "answer_length"),
        ('"nope"', '"no"', "<lambda> in judge.py"),
    ],
)
def test_an_edit_of_anything_that_the_code_depends_on_is_named(taken, old, new, named):
    assert named in changes(taken()[0], taken(old, new)[0])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("# doubled", "# twice as much"),
        ("Scale it.", "Double it."),
        ("    return x * 2", "\n    return (x\n        * 2)"),
        ('"Grade this"', "'Grade this'"),
        ("UNUSED = 1", "UNUSED = 2\nMORE = 3"),
        ("SPARE = 5", "SPARE = 6"),
        ("127.0.0.1:1/", "127.0.0.1:9/"),
        ("127.0.0.1:2/", "127.0.0.1:9/"),
        ("127.0.0.1:3/", "127.0.0.1:9/"),
        ("rpm=60", "rpm=600, timeout=5"),
        ("KEY_A", "KEY_B"),
    ],
)
def test_comments_dates_paths_urls_and_unused_names_change_nothing(taken, old, new):
    assert changes(taken()[0], taken(old, new)[0]) == set()


def test_what_the_code_changes_as_it_runs_does_not_count(taken):
    before, module = taken()
    module.calls, module.last = 5, "quite another row than before"
    module.log.append("a line of several words")
    module.objects[1](None)
    assert fingerprint(module.objects) == before


@pytest.mark.parametrize(
    ("assigned", "counts"),
    [
        ("json.loads(FILE.read_text())", True),
        ("[line for line in FILE.read_text().splitlines()]", True),
        ("string.Template(FILE.read_text())", True),
        ("random.sample(FILE.read_text().splitlines(), 1)", False),
    ],
)
def test_prompts_count_inside_what_was_read_from_a_file(tmp_path, assigned, counts):
    (code := tmp_path / "code.py").write_text(f"PROMPTS = {assigned}\ndef ask(kind):\n    return PROMPTS[kind]\n")
    found = []
    for word in ("brief", "kind"):
        (file := tmp_path / "prompts.json").write_text(json.dumps({"styles": [f"Please be very {word} today"]}))
        names = {"__file__": str(code), "FILE": file, "json": json, "random": random, "string": string}
        exec(compile(code.read_text(), code, "exec"), names)
        found.append(fingerprint([names["ask"]]))
    assert (found[0] != found[1]) == counts


def test_code_with_no_source_counts_by_its_constants_and_the_functions_that_it_calls():
    def typed(limit):
        names = {"__name__": "__main__"}
        exec(f"def helper(): return {limit}\ndef check(record): return helper()", names)
        return fingerprint([names["check"]])

    assert typed(1) == typed(1)
    assert changes(typed(1), typed(2)) == {"helper"}


def test_a_notebook_counts_the_latest_cell_that_assigned_a_name():
    def run(*cells):
        names = {"__name__": "__main__", "In": list(cells)}
        for cell in cells:
            exec(cell, names)
        return fingerprint([names["check"]])

    check = "def check(record): return LIMIT"
    assert run("LIMIT = 1", check) == run("LIMIT = 2", check, "LIMIT = 1") != run("LIMIT = 2", check)


def test_the_keywords_of_get_model_that_count_are_those_of_its_identity():
    given = {"api": "responses", "replay_reasoning": False, "provider_order": "a", "provider_only": "a"}
    given |= {"provider_sort": "cost", "pin_provider": "a"}
    assert set(given) | {"model"} == ANSWER_SHAPING_OPTIONS
    for name, value in given.items():
        assert get_model("vercel:a/b", **{name: value}).identity != get_model("vercel:a/b").identity


@pytest.mark.full
def test_the_version_of_python_does_not_alter_the_syntax_that_is_digested():
    script = f"""
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("s", {sys.modules["streamflow.llm.user_source"].__file__!r})
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        print(module.canonical(module.Source(sys.stdin.read()).tree.body))
    """
    found = [
        *Path.home().glob(".pyenv/versions/3.1[1-9]*/bin/python3"),
        *map(shutil.which, ("python3.12", "python3.13")),
    ]
    runs = [
        subprocess.run([python, "-c", dedent(script)], input=JUDGE, text=True, capture_output=True)
        for python in filter(None, [sys.executable, *found])
    ]
    outputs = [run.stdout for run in runs if not run.returncode]
    if len(outputs) < 2:
        pytest.skip("there is no other Python here")
    assert len(set(outputs)) == 1
