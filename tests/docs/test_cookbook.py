"""Each recipe runs with no key, and after a kill buys nothing twice."""

import asyncio
import csv
import math
import sys
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import ClientSession, ClientTimeout, web
from aiohttp.test_utils import TestServer

from streamflow.jobs.journal.store import read_journal
from streamflow.testing import MockProvider
from tests.jobs.support import read

ROOT = Path(__file__).parents[2]
RECIPES = sorted(ROOT.glob("examples/recipes/*.py"))
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)

# Runs a recipe with `llamacpp:` at another address than its usual one.
LAUNCHER = """
import runpy, sys
from msgspec.structs import replace
from streamflow.providers.factory import VENDORS
_, url, *sys.argv = sys.argv
VENDORS["llamacpp"] = replace(VENDORS["llamacpp"], url=url)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def answer(row):
    return row["messages"][-1]["content"]


def rejection_sampling():
    gold = {row["prompt"]: str(row["gold"]) for row in read(ROOT / "examples/recipes/problems.jsonl")}
    solutions, pairs = read("sft.jsonl"), read("dpo.jsonl")
    assert solutions and all(answer(row).endswith(gold[row["messages"][1]["content"]]) for row in solutions)
    assert pairs
    for pair in pairs:
        right = gold[pair["prompt"][-1]["content"]]
        assert pair["chosen"][-1]["content"].endswith(right) and not pair["rejected"][-1]["content"].endswith(right)


def topics_to_answers():
    asked = [row["messages"][0]["content"] for row in read("answers.jsonl")]
    assert asked == [row["prompt"] for row in read("questions.jsonl")][:30] and len(set(asked)) == 30


def magpie():
    rows, questions = read("magpie.jsonl"), {row["prompt"] for row in read("questions.jsonl")}
    asked = {row["messages"][1]["content"] for row in rows}
    assert len(asked) == 5 and asked <= questions and all(map(answer, rows))
    assert not any("<|im_" in question for question in questions)


def judged_pairs():
    rows, pairs = read("judged.jsonl"), read("dpo.jsonl")
    assert len(rows) == 12 and pairs
    score = {answer(row): row["metadata"]["score"] for row in rows}
    for pair in pairs:
        rivals = [score[answer(row)] for row in rows if row["messages"][0]["content"] == pair["prompt"][0]["content"]]
        assert [score[pair[side][0]["content"]] for side in ("chosen", "rejected")] == [max(rivals), min(rivals)]


def tool_dialogues():
    rows = read("dialogues.jsonl")
    assert rows and len(rows) + len(read("dialogues.jsonl.errors")) == 20
    for row in rows:
        bookings = [message["content"] for message in row["messages"] if message["role"] == "tool"]
        assert bookings[-1] == f"Booked for {row['metadata']['input']['guests']}."


def distillation():
    rows = read("soft_targets.jsonl")
    assert len(rows) == 6
    for row in rows:
        assert "".join(row["tokens"]) == row["completion"]
        assert [len(step) for step in row["top_tokens"]] == [5] * len(row["tokens"])
        assert all(0 < sum(map(math.exp, step)) <= 1 for step in row["top_logprobs"])


def add_a_column():
    rows = list(csv.DictReader(Path("labelled.csv").read_text("utf-8-sig").splitlines()))
    assert [row["id"] for row in rows] == ["001", "002", "003", "004", "005", "006"]
    assert all(row["reason"] and row["sentiment"] in ("positive", "mixed", "negative") for row in rows)


def check_output(recipe):
    globals()[recipe.stem]()


class Gate:
    """A proxy that counts the replies that it passes on. Past `allowed` requests, it holds each one for good."""

    def __init__(self, upstream, session, bought, allowed):
        self.upstream, self.session, self.allowed = upstream, session, allowed
        self.bought, self.passed, self.tokens = bought, 0, 0

    async def forward(self, request):
        body = await request.read()
        if self.passed >= self.allowed:
            await asyncio.Future()
        self.passed += 1
        url = f"{self.upstream}/{request.match_info['path']}"
        async with self.session.post(url, data=body, headers={"Content-Type": "application/json"}) as response:
            reply = await response.json()
        self.bought[body] += 1
        self.tokens += reply["usage"]["total_tokens"]
        return web.json_response(reply)

    def is_spent_and_saved(self):
        return self.bought.total() == self.allowed and self.tokens == sum(map(saved_tokens, Path().glob("*.journal")))


def saved_tokens(path):
    with read_journal(path) as journal:
        return journal.spend.usage.total_tokens or 0


async def until_journals_rest():
    """A reply may be saved one commit later than its tokens are."""
    seen = None
    while seen != (seen := [path.stat().st_mtime_ns for path in Path().glob("*.journal")]):
        await asyncio.sleep(1)


@asynccontextmanager
async def running(*arguments):
    process = await asyncio.create_subprocess_exec(sys.executable, "-W", "error", *arguments)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


@asynccontextmanager
async def gated(recipe, upstream, bought, allowed):
    """The recipe, running behind a gate of its own, so that no request of a killed run is sent on later."""
    async with ClientSession(timeout=ClientTimeout()) as session:
        gate, app = Gate(upstream, session, bought, allowed), web.Application()
        app.router.add_post("/v1/{path:.*}", gate.forward)
        async with (
            TestServer(app) as server,
            running("-c", LAUNCHER, str(server.make_url("/v1")), recipe, "llamacpp:random") as process,
        ):
            yield gate, process


async def kill_and_resume(recipe, upstream, calls_before_kill):
    bought = Counter()
    async with gated(recipe, upstream, bought, calls_before_kill) as (gate, process):
        while not gate.is_spent_and_saved():
            assert process.returncode is None
            await asyncio.sleep(0.05)
        await until_journals_rest()
    for buys in (True, False):
        async with gated(recipe, upstream, bought, math.inf) as (gate, process):
            assert await process.wait() == 0
        assert bool(gate.passed) == buys
        check_output(recipe)
    assert set(bought.values()) == {1}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@each_recipe
def test_a_recipe_is_short_and_has_a_page(recipe):
    page = f"cookbook/{recipe.stem}.md"
    assert len(recipe.read_text().splitlines()) <= 40
    assert f"({page})" in (ROOT / "docs/cookbook.md").read_text()
    assert f"examples/recipes/{recipe.name}" in (ROOT / "docs" / page).read_text()


@pytest.mark.full
@each_recipe
async def test_a_recipe_runs_with_no_key(recipe):
    async with running(recipe) as process:
        assert await process.wait() == 0
    check_output(recipe)


@pytest.mark.full
@each_recipe
async def test_a_recipe_that_was_killed_buys_nothing_twice(recipe):
    halfway = {"rejection_sampling": 24, "topics_to_answers": 35, "magpie": 7, "judged_pairs": 15}
    async with MockProvider() as mock:
        await kill_and_resume(recipe, mock.url, (halfway | {"tool_dialogues": 110}).get(recipe.stem, 3))


@pytest.mark.full
@pytest.mark.timeout(900)
async def test_magpie_on_llama_cpp(llama_server):
    await kill_and_resume(ROOT / "examples/recipes/magpie.py", llama_server, 3)
