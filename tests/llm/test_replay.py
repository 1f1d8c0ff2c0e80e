"""Saved calls, with a dict for a journal."""

import asyncio
import logging
from itertools import count

import pytest
from msgspec.structs import astuple, replace

from streamflow import CancelToken, get_model, tool
from streamflow.errors import ConfigError
from streamflow.llm import saved_calls
from streamflow.llm.config import LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.errors import ProviderError
from streamflow.llm.loop import run_loop
from streamflow.llm.messages import AssistantMessage, FunctionCall, Logprob, Opaque, ToolCall, UserMessage
from streamflow.llm.model import Reply, Request
from streamflow.llm.options import LoopOptions
from streamflow.llm.replay import Role, SavedCalls, current_calls
from streamflow.llm.tools import ToolContext
from streamflow.llm.usage import Meter, Usage, current_meter
from streamflow.masking import register_secret


class Teacher:
    """No two of its replies are alike. A prompt such as "call add 1, add 2" has it call those tools first."""

    def __init__(self):
        self.bought, self._numbers = 0, count()

    async def complete(self, request, listen=None):
        self.bought += 1
        last, number = request.messages[-1], next(self._numbers)
        await asyncio.sleep(0)
        if last.role == "user" and last.content.startswith("call "):
            wanted = [each.split() for each in last.content[5:].split(", ")]
            calls = [ToolCall(f"id{number}-{n}", FunctionCall(name, f'{{"n": {n}}}')) for name, n in wanted]
            return Reply(AssistantMessage(None, tool_calls=tuple(calls)), "tool_calls", Usage(total_tokens=1))
        return Reply(AssistantMessage(f"reply {number}"), usage=Usage(total_tokens=1))


class Row:
    """Runs code as one row does, as often as asked."""

    def __init__(self, inner=None):
        self.teacher = inner or Teacher()
        self.model, self.saved = get_model(self.teacher, max_retries=0), {}

    async def run(self, code, prompt="hello", config=None, identity=b"row"):
        self.calls, self.meter = SavedCalls(identity, dict(self.saved), self._save, Role()), Meter()
        log = logging.getLogger("test")
        self.context = RunContext("job", "run", prompt, {}, [], self.model, CancelToken(), log, config=config)

        async def bound():
            current_calls.set(self.calls)
            current_meter.set(self.meter)
            async with self.model:
                return await code(self.context)

        return await asyncio.create_task(bound())

    def _save(self, key, value):
        self.saved[key] = value


async def test_equal_requests_keep_their_own_replies_and_only_a_changed_one_is_bought():
    async def ask(context, last="c"):
        replies = await asyncio.gather(*(context.model.generate(text) for text in ("a", "a", "b", last)))
        return [reply.text for reply in replies]

    row = Row()
    first = await row.run(ask)
    assert (await row.run(ask), row.teacher.bought, len(set(first))) == (first, 4, 4)
    assert await row.run(lambda context: ask(context, "d")) == [*first[:3], "reply 4"]
    assert (row.calls.counts.replayed, row.calls.counts.bought, row.meter.usage.total_tokens) == (3, 1, 4)


async def test_a_replayed_reply_is_the_one_that_was_bought():
    message = AssistantMessage('é "x"', "hm", opaque=Opaque("f", {"sig": "s"}), logprobs=(Logprob("é", -0.5),))
    reply = Reply(message, "length", Usage(1), "m", "p", "id", body='{"t":"é \\"x\\"","n":1}'.encode())

    class Fixed:
        async def complete(self, request, listen=None):
            return reply

    row = Row(Fixed())
    for _ in range(2):
        got = await row.run(lambda context: context.model.generate("a"))
    assert astuple(replace(reply, replayed=True)) == astuple(got)[: len(Reply.__struct_fields__)]
    assert [value.count("é".encode()) for value in row.saved.values()] == [2]  # the text and its token, not the body's


async def test_a_request_that_failed_and_was_asked_again_is_replayed_at_the_first_try():
    class Flaky(Teacher):
        async def complete(self, request, listen=None):
            reply = await super().complete(request)
            if self.bought == 1:
                raise ProviderError("no")
            return reply

    async def ask(context):
        try:
            return await context.model.generate("a")
        except ProviderError:
            return await context.model.generate("a")

    row = Row(Flaky())
    assert [(await row.run(ask)).text for _ in range(2)] == ["reply 1"] * 2


async def test_a_model_around_another_runs_again_on_saved_replies():
    inner = get_model(teacher := Teacher())

    class Shouting:
        async def complete(self, request, listen=None):
            return Reply(AssistantMessage((await inner.generate("a")).text.upper()))

    row = Row(Shouting())
    assert [(await row.run(lambda context: context.model.generate("b"))).text for _ in range(2)] == ["REPLY 0"] * 2
    assert (teacher.bought, len(row.saved), row.meter.usage.total_tokens) == (1, 1, 1)


def test_a_long_conversation_is_encoded_once_and_digests_as_if_whole(monkeypatch):
    encoded, real = [], saved_calls._encode_lines
    monkeypatch.setattr(saved_calls, "_encode_lines", lambda messages: encoded.append(len(messages)) or real(messages))
    digests, sides = saved_calls.RequestDigests(), ([], [])
    for turn in range(50):
        for number, side in enumerate(sides):
            side.append(UserMessage(f"{number} {turn}"))
            last = digests.of("m", Request(side, parameters={"a": 1, "b": 2}))
    assert sum(encoded) == 100
    assert last == saved_calls.RequestDigests().of("m", Request(side, parameters={"b": 2, "a": 1}, stream=True))


@pytest.mark.parametrize(
    ("settings", "runs"),
    [({}, 2), ({"replay": True}, 1), ({"approval": "always"}, 1), ({"approval": "always", "replay": False}, 2)],
)
async def test_which_tools_run_again(settings, runs):
    ran = []

    @tool(**settings)
    async def send(n: int):
        ran.append(n)
        return "sent"

    row, config = Row(), LoopConfig(tools=[send], approver=lambda context, call: True)
    for _ in range(2):
        await row.run(run_loop, "call send 1", config)
    assert (len(ran), row.teacher.bought) == (runs, 2)


async def test_replayed_tools_leave_the_state_and_usage_that_they_did():
    @tool(replay=True)
    async def add(n: int, context: ToolContext):
        await context.run.model.generate("a")
        for _ in range(10 * n):  # so the first call ends last
            await asyncio.sleep(0)
        context.run.state["seen"].append(n)
        context.run.state.pop("gone", None)

    async def code(context, own="old"):
        context.state.update(seen=(seen := []), gone=1, own=own)
        await run_loop(context)
        return seen, (await context.model.generate("a")).text

    row, config = Row(), LoopConfig(LoopOptions(parallel_tools=True), tools=[add])
    first = await row.run(code, "call add 2, add 1", config)
    assert await row.run(lambda context: code(context, "new"), "call add 2, add 1", config) == first
    assert row.context.state == {"seen": [1, 2], "own": "new"}
    assert (row.teacher.bought, row.calls.counts.replayed, row.meter.usage.total_tokens) == (5, 5, 5)


async def test_state_that_json_cannot_hold_is_refused_for_a_replayed_tool():
    @tool(replay=True)
    def add(n: int, context: ToolContext):
        context.run.state["seen"] = {n}

    with pytest.raises(ConfigError, match="only JSON values"):
        await Row().run(run_loop, "call add 1", LoopConfig(tools=[add]))


async def test_a_tool_whose_changed_result_cost_a_reply_is_named():
    ticks = count()
    tools = [tool(lambda n: next(ticks), name="clock"), tool(lambda n: 0, name="steady")]
    row = Row()
    for _ in range(2):
        await row.run(run_loop, "call clock 1, steady 2", LoopConfig(tools=tools))
    assert (row.calls.counts.changed_tools, row.teacher.bought) == ({"clock": 1}, 3)


async def test_a_streamed_replay_is_heard_and_marked():
    class Hooks:
        def on_event(self, context, event):
            events.append(event)

    row, config = Row(), LoopConfig(LoopOptions(stream=True), hooks=Hooks())
    for _ in range(2):
        events = []
        await row.run(run_loop, config=config)
    assert [event.text for event in events if event.type == "text.delta"] == ["reply 0"]
    assert [event.replayed for event in events if event.type == "step.completed"] == [True]


async def test_once_saves_a_value_until_its_code_or_text_changes():
    ticks = count()

    async def code(context, query="a"):
        return [await context.once("n", lambda: (query, next(ticks))) for _ in range(2)]

    row = Row()
    assert [await row.run(code) for _ in range(2)] == [[["a", 0], ["a", 1]]] * 2
    assert await row.run(lambda context: code(context, "b")) == [["b", 2], ["b", 3]]
    assert await row.run(lambda context: context.once("n", lambda: "edited")) == "edited"


async def test_a_secret_is_neither_saved_nor_replayed_as_stars():
    register_secret(secret := "sk-saved-calls-0123456789")
    row = Row()
    assert [await row.run(lambda context: context.once("key", lambda: secret)) for _ in range(2)] == [secret] * 2
    assert not row.saved


async def test_random_numbers_belong_to_the_row_whatever_is_skipped():
    async def code(context):
        await context.once("draw", lambda: context.random.random())
        return context.random.random()

    row = Row()
    assert await row.run(code) == await row.run(code) != await row.run(code, identity=b"other")
