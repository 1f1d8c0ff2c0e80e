"""Mypy and pyright find each mistake planted in a public call, and nothing else, in the manual's examples either."""

import json
import re
import subprocess
import sys
from pathlib import Path
from textwrap import indent

import pytest

from tests.docs.test_examples import ROOT, blocks

pytestmark = pytest.mark.full

# Each call, with a hole for more keywords; then a keyword, a value that it takes, and one that it does not.
CALLS = [
    ("await run_job(['a'], 'out', pipeline, {})", "budget", "5", "'5'"),
    ("await run_job(['a'], 'out', pipeline, {})", "prompt_field", "'q'", "1"),
    ("await run_job(['a'], 'out', pipeline, {})", "environment", "'sandbox'", "'sand'"),
    ("await run_job(['a'], 'out', pipeline, {})", "validators", "[lambda record: True]", "[5]"),
    ("await preview_job(['a'], 'out', pipeline, {})", "samples", "2", "2.5"),
    ("open_job('out', pipeline, {})", "journal", "Path('j')", "5"),
    ("get_model('mock:echo', {})", "base_url", "['a', 'b']", "5"),
    ("get_model('mock:echo', {})", "api", "'responses'", "'response'"),
    ("ChatPipeline('mock:echo', {})", "max_tokens", "5", "'5'"),
    ("ChatPipeline('mock:echo', {})", "hooks", "[Printer()]", "[object()]"),
    ("ChatPipeline('mock:echo', {})", "output_schema", "Review", "'schema.json'"),
    ("await pipeline.run('a', {})", "retain", "['always']", "['sometimes']"),
    ("PiTracePipeline('mock:echo', {})", "deadline", "60", "'1m'"),
    ("as_pipeline('name', 'mock:echo', {})", "stream", "True", "'yes'"),
    ("ChatSession('mock:echo', {})", "max_steps", "3", "'3'"),
    ("ChatSession.from_json('', 'mock:echo', {})", "system", "'Be brief.'", "5"),
    ("await ChatSession.load('chat.json', 'mock:echo', {})", "tools", "[add]", "add"),
    ("await chat.send('a', {})", "max_tokens", "5", "'5'"),
    ("await model.generate('a', {})", "temperature", "0.5", "'hot'"),
    ("await model.generate('a', {})", "parameters", "{'mirostat': 2}", "2"),
    ("await run_bench('mock:echo', {})", "concurrency", "[1, 8]", "'8'"),
    ("MockProvider({})", "latency", "0.5", "'slow'"),
    ("MockProvider().configure({})", "faults", "['reset']", "['rest']"),
    ("create_app('mock:echo', {})", "max_steps", "3", "'3'"),
    ("await export_dataset('out', 'train.jsonl', {})", "journal", "'j'", "5"),
    ("tool({})", "approval", "'always'", "'often'"),
    ("await add(1, {})", "second", "2", "'2'"),
]

PROGRAM = """
from dataclasses import dataclass
from pathlib import Path
from typing import Any, assert_type

from streamflow import *
from streamflow.server.app import create_app
from streamflow.testing import MockProvider
from streamflow.types import Event, Hooks, Lease, LoopConfig, ManagedModel, Message


@dataclass
class Review:
    stars: int


@tool
async def add(first: int, second: int = 1) -> int:
    return first + second


class Printer:
    def on_event(self, context: RunContext, event: Event) -> None:
        if event.type == "text.delta":
            assert_type(event.text, str)
            event.stop_reason  # wrong
        if event.type == "text.detla":  # wrong
            pass


class Checked(Hooks):
    async def on_message(self, context: RunContext, message: Message) -> None:
        if message.role == "tool":
            assert_type(message.is_error, bool)

    def prepare_step(self, context: RunContext, request: Request) -> str:  # wrong
        return ""


async def results(context: RunContext) -> None:
    assert_type(context.model, ManagedModel)
    assert_type(context.environment, Lease | None)
    assert_type(context.config, LoopConfig[Any] | None)
    assert_type(await context.once("count", lambda: add(1)), int)
    assert_type((await context.model.generate("a", output_schema=Review)).parsed, Review)
    assert_type((await context.model.generate("a", output_schema=list[Review])).parsed, list[Review])
    assert_type((await context.model.generate("a", output_schema={"type": "object"})).parsed, Any)
    assert_type((await run_loop(context, LoopConfig(output_schema=Review))).parsed, Review)
    (await run_loop(context)).parsed.anything
    chat = ChatSession("mock:echo", output_schema=Review, hooks=Checked())
    assert chat.result
    assert_type(chat.result.parsed, Review)
    chat.result.parsed.starz  # wrong
    assert_type(await add(1), int)


async def calls(pipeline: Pipeline, model: ManagedModel, chat: ChatSession) -> None:
"""


def planted():
    lines = []
    for call, keyword, right, wrong in CALLS:
        lines.append(call.format(f"{keyword}={right}"))
        lines.append(call.format(f"{keyword}={wrong}") + "  # wrong")
        lines.append(call.format(f"{keyword[:-1]}={right}") + "  # wrong")
    return PROGRAM + indent("\n".join(lines), "    ") + "\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The planted mistakes, the example programs, and each block of the manual inside a function, on its own lines."""
    folder = tmp_path_factory.mktemp("typed")
    (folder / "planted.py").write_text(planted())
    for program in ROOT.glob("examples/*.py"):
        (folder / f"example_{program.name}").write_text(program.read_text())
    for block in blocks():
        source = indent(block.values[1].removeprefix("\n"), "    ")
        (folder / f"{re.sub(r'[^a-zA-Z0-9]', '_', block.id)}.py").write_text(f"async def block() -> None:\n{source}")
    return folder


def mypy(folder):
    flags = ["--check-untyped-defs", "--strict-equality", "--ignore-missing-imports", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", "--config-file=", *flags, "--output=json", folder]
    output = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    found = [json.loads(line) for line in output.splitlines() if line]
    return [(each["file"], each["line"], each["message"]) for each in found if each["severity"] == "error"]


def pyright(folder):
    settings = {"extraPaths": [str(ROOT)], "reportUnnecessaryComparison": "error", "reportUnusedExpression": "none"}
    (folder / "pyrightconfig.json").write_text(json.dumps(settings))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    found = json.loads(subprocess.run(command, capture_output=True, cwd=folder).stdout)["generalDiagnostics"]
    errors = [each for each in found if each["severity"] == "error"]
    return [(each["file"], each["range"]["start"]["line"] + 1, each["message"]) for each in errors]


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_checker_finds_the_planted_mistakes_and_no_others(checker, folder):
    found = {(Path(file).name, line): message for file, line, message in checker(folder)}
    lines = enumerate(planted().splitlines(), 1)
    wrong = {("planted.py", number): line for number, line in lines if line.endswith("# wrong")}
    problems = [f"missed: {line}" for place, line in wrong.items() if place not in found]
    problems += [f"{place}: {message}" for place, message in found.items() if place not in wrong]
    assert not problems, "\n".join(problems)
