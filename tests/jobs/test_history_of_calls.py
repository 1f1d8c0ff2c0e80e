"""Any history of random pipelines under kills, edits of the input and of the code, and every flag.

The dataset equals that of an undisturbed run of the last code, no row gets another's reply, nothing that is saved is
bought again unless its request changed, and a plain restart of the same command is never refused.
"""

import asyncio
import itertools
import re
import shutil
import sqlite3
import sys
import tempfile
import zlib
from collections import Counter
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from streamflow import AbortedError, CancelToken, ConflictError, IncompleteError, ProviderError, run_job, run_loop, tool
from streamflow.errors import JobStoppedError
from streamflow.jobs.journal.store import Store
from streamflow.jobs.usercode import load_module
from streamflow.llm.messages import AssistantMessage, FunctionCall, ToolCall, UserMessage
from streamflow.providers.scripted import last_prompt
from streamflow.testing import ScriptedModel
from tests.jobs.support import read

RECIPE = """
from streamflow import as_pipeline
from {module} import TOOLS, run_steps, verdict_of

STEPS = {steps!r}
REJECTED = {rejected!r}

@as_pipeline("recipe", tools=TOOLS, approver=lambda *_: True)
async def pipeline(context):
    record = await run_steps(context, STEPS)
    {ending}

async def judge(record):
    return await verdict_of(record) != REJECTED
"""
RETURNS = "return record"
YIELDS = """for part in range(len(context.prompt) % 3):
        yield record if part else {"plain": context.prompt, "metadata": record["metadata"]}"""

# A purchase is stamped with its row, its request and a serial number: "<ROW|REQUEST|SERIAL>".
STAMP = re.compile(r"<([^<>|]+)\|([^<>|]+)\|(\d+)>")
current_world, current_owner = ContextVar("current_world"), ContextVar("current_owner")
serials = itertools.count()


class World:
    """The provider and the tools of one job, which know what its journal has committed."""

    def __init__(self):
        self.model = ScriptedModel(self.answer)
        self.saved = {}  # by row and request: the serials of its replies
        self.twice = []
        self.before_purchase = None

    async def buy(self, request, times=1):
        """`times` is how often a row makes this request."""
        if self.before_purchase is not None:
            await self.before_purchase(request)
        if len(self.saved.get((current_owner.get(), request), ())) >= times:
            self.twice.append((current_owner.get(), request))
        return f"<{current_owner.get()}|{request}|{next(serials)}>"

    async def answer(self, request):
        # Requests that differ only in the stamps of earlier replies are other requests, so those are in its digest.
        asked, whole = last_prompt(request), zlib.crc32(repr(request.messages).encode())
        stamp = await self.buy(f"{asked} {whole}", times=2 if asked.startswith("gather") else 1)
        if request.tools and type(request.messages[-1]) is UserMessage:
            return AssistantMessage(stamp, tool_calls=(ToolCall("id", FunctionCall(asked.split()[0], "{}")),))
        return f"{zlib.crc32(asked.encode()) % 3}{stamp}"

    def committed(self, group):
        for _, _, value in group.calls:
            for owner, request, serial in STAMP.findall((value or b"").decode()):
                self.saved.setdefault((owner, request), set()).add(serial)


@tool
async def steady() -> str:
    """It runs again, with the same result."""
    return "steady"


@tool
async def fickle() -> str:
    """It runs again, with another result."""
    return str(next(serials))


@tool(replay=True)
async def replayed() -> str:
    """It must not run again."""
    return await current_world.get().buy("the tool replayed")


@tool(approval="always")
async def approved() -> str:
    """Nor must this."""
    return await current_world.get().buy("the tool approved")


TOOLS = [steady, fickle, replayed, approved]
KINDS = ["call", "gather", "loop", "clock", "once", *(each.name for each in TOOLS)]


async def run_steps(context, steps):
    row = f"{context.prompt} {context.metadata['tag']} {context.sample} {context.random.random()}"
    current_owner.set(f"{context.job_id} {row}")
    said, stamps = [], []

    async def ask(prompt):
        text = (await context.model.generate(prompt)).text
        stamps.append(text[1:])
        return text[0]

    for kind, word in steps:
        asked = f"{kind} {word} {context.prompt} after {''.join(said[-1:])}"
        if kind == "call":
            said.append(await ask(asked))
        elif kind == "gather":
            said += await asyncio.gather(ask(asked), ask(asked))
        elif kind == "loop":
            said += [await ask(f"{asked} {turn}") for turn in range(1 + int(await ask(asked)))]
        elif kind == "clock":
            await ask(f"the time is {next(serials)}")
        elif kind == "once":
            stamps.append(await context.once("time", lambda: current_world.get().buy("once")))
        else:
            context.messages.clear()
            result = await run_loop(context, turns=[asked])
            stamps += [found[0] for each in result.messages if (found := STAMP.search(each.content or ""))]
            said.append(result.messages[-1].content[0])
    metadata = {"row": row, "steps": repr(steps), "said": said, "stamps": stamps}
    return {"messages": [{"role": "assistant", "content": "".join(said)}], "metadata": metadata}


async def verdict_of(record):
    metadata = record.metadata
    current_owner.set(f"{metadata['job_id']} {metadata['row']}")
    reply = await current_world.get().model.generate(f"judge {metadata['said']} {metadata.get('part')}")
    return reply.text[0]


STEPS = st.lists(
    st.tuples(st.sampled_from(KINDS), st.sampled_from("xy")), min_size=1, max_size=4, unique_by=lambda s: s[0]
)
ROWS = st.lists(st.tuples(st.sampled_from(["a", "bb", "ccc"]), st.integers(0, 1)), min_size=1, max_size=5)
FLAGS = st.one_of(
    st.sampled_from([{}, {"overwrite": True}, {"rerun": True}]),
    st.dictionaries(st.sampled_from(["rerun", "revalidate", "allow_changes", "retry_failed"]), st.just(True)),
)
SIZES = st.fixed_dictionaries({}, optional={"samples": st.just(2), "target": st.integers(1, 4)})


def comparable(folder):
    """The dataset and its errors, without what differs between any two runs."""
    errors = folder / "out.jsonl.errors"
    rows = [row["metadata"] for row in read(folder / "out.jsonl")]
    kept = [[row.get(name) for name in ("index", "part", "input", "row", "steps", "said")] for row in rows]
    return kept, [(each["index"], each["status"]) for each in (read(errors) if errors.exists() else ())]


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.world = Path(tempfile.mkdtemp()), World()
        self.command = None  # the last, if it was cut short and nothing has been edited since
        self.mixed = self.failed = False  # whether rows of other code, or failed ones, may stand

    def teardown(self):
        sys.modules.pop("recipe_under_test", None)
        shutil.rmtree(self.folder)

    @initialize(steps=STEPS, rows=ROWS, yields=st.booleans())
    def write(self, steps, rows, yields):
        self.steps, self.rows, self.rejected, self.yields = steps, rows, "0", yields
        self.attempt({}, {})

    @rule(rows=ROWS, flags=FLAGS, end=st.sampled_from(["finish", "kill"]), moment=st.integers(0, 6))
    def edit_the_input(self, rows, flags, end, moment):
        self.rows = rows + self.rows[: len(self.rows) - len(rows) + 1]
        self.run(flags, {}, False, end, moment)

    @rule(
        edit=st.one_of(STEPS, st.sampled_from("xy012")),
        flags=FLAGS,
        end=st.sampled_from(["finish", "kill"]),
        moment=st.integers(0, 6),
    )
    def edit_the_code(self, edit, flags, end, moment):
        if isinstance(edit, list):
            self.steps = edit
        elif edit.isdigit():
            self.rejected = edit
        else:
            self.steps = [*self.steps[:-1], (self.steps[-1][0], edit)]
        self.run(flags, {}, False, end, moment)

    @rule(
        flags=FLAGS,
        size=SIZES,
        fails=st.booleans(),
        end=st.sampled_from(["finish", "cancel", "kill"]),
        moment=st.integers(0, 6),
    )
    def run(self, flags, size, fails, end, moment):
        self.attempt(flags, size, fails, end, moment)

    @rule()
    def restart(self):
        # Not a precondition, since timing decides whether the last run was cut short, and it must not steer the draws.
        refusal = self.command and self.attempt(*self.command)
        assert refusal is None or "the input makes" in refusal  # which the first try may not have come to

    def attempt(self, flags, size, fails=False, end="finish", moment=0):
        """Run the job and check what it leaves. Returns why it was refused, if it was."""
        world, token, commits, purchases = self.world, CancelToken(), itertools.count(), itertools.count()

        async def before_purchase(request):
            await asyncio.sleep(0.002 * (next(serials) % 2))
            if end == "cancel" and next(purchases) >= moment:
                token.cancel()
            if fails and " y bb " in request:
                raise ProviderError("refused")

        def commit(store, group, real=Store.commit):
            if end == "kill" and next(commits) >= moment:  # nothing more reaches the journal
                raise sqlite3.OperationalError("killed")
            real(store, group)
            world.committed(group)

        world.before_purchase, self.command = before_purchase, None
        self.mixed |= not flags.get("rerun") and bool(flags.keys() & {"allow_changes", "retry_failed"})
        self.failed |= fails
        try:
            with patch.object(Store, "commit", commit), patch("streamflow.jobs.journal.writer._GATHER_SECONDS", 0.001):
                self.run_job(self.folder, world, token=token, **flags, **size)
        except ConflictError as error:
            return str(error)
        except (AbortedError, JobStoppedError) as error:
            assert end != "finish" or "every row failed" in str(error)
            self.command = flags, size
            return None
        finally:
            assert not world.twice
        self.check(
            size,
            exact=not (self.failed and (fails or "retry_failed" not in flags)) and (not self.mixed or "rerun" in flags),
        )
        return None

    def run_job(self, folder, world, **options):
        file = self.folder / "recipe_under_test.py"
        ending = YIELDS if self.yields else RETURNS
        file.write_text(RECIPE.format(module=__name__, steps=self.steps, rejected=self.rejected, ending=ending))
        sys.modules.pop(file.stem, None)
        with patch.object(sys, "path", [*sys.path]), patch.object(sys, "dont_write_bytecode", True):
            recipe = load_module(file)
        prompts = [{"prompt": prompt, "tag": tag} for prompt, tag in self.rows]
        options |= {"validators": [recipe.judge], "on_failure": "skip", "concurrency": 3}

        async def main():
            current_world.set(world)
            with suppress(IncompleteError):
                await run_job(prompts, folder / "out.jsonl", recipe.pipeline.with_model(world.model), **options)

        asyncio.run(main())

    def check(self, size, exact):
        rows = {row["metadata"]["index"]: row["metadata"] for row in read(self.folder / "out.jsonl")}
        assert len({row["row"] for row in rows.values()}) == len(rows), "two rows drew the same random number"
        stamps = Counter()
        for index, row in rows.items():
            prompt, tag = self.rows[index // size.get("samples", 1)]
            assert row["row"].split()[:3] == [prompt, str(tag), str(index % size.get("samples", 1))]
            assert {STAMP.fullmatch(stamp)[1] for stamp in row["stamps"]} == {f"{row['job_id']} {row['row']}"}
            stamps.update(row["stamps"])
        assert set(stamps.values()) <= {1}, "a reply serves twice"
        if exact:
            with tempfile.TemporaryDirectory() as undisturbed:
                self.run_job(Path(undisturbed), World(), **size)
                (kept, errors), (wanted, wanted_errors) = comparable(self.folder), comparable(Path(undisturbed))
            assert kept == wanted
            assert "target" in size or errors == wanted_errors  # how far a job runs past its target depends on timing


@pytest.mark.parametrize(("histories", "steps"), [(2, 5), pytest.param(100, 10, marks=pytest.mark.full)])
def test_any_history_buys_each_reply_once_and_ends_as_an_undisturbed_run(histories, steps):
    chosen = settings(max_examples=histories, stateful_step_count=steps, derandomize=True, deadline=None, database=None)
    # Where a kill falls depends on timing, so a failure cannot be shrunk.
    run_state_machine_as_test(History, settings=settings(chosen, phases=[Phase.generate]))
