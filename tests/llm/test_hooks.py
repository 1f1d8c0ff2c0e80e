from types import SimpleNamespace as Hook

import pytest
from msgspec.structs import replace

from streamflow import Tool, ToolResult
from streamflow.errors import ConfigError, StreamflowError
from streamflow.llm.config import Hooks
from streamflow.llm.messages import AssistantMessage, UserMessage
from streamflow.providers.scripted import call
from tests.llm.support import add, configure, roles, run

NAMES = ("before_run", "on_message", "prepare_step", "on_tool_call", "on_tool_result")


async def test_hooks_fire_in_order_whether_sync_or_async():
    fired = []

    async def on_message(context, message):
        fired.append(message.role)

    others = Hook(**{name: lambda *_, name=name: fired.append(name) for name in NAMES if name != "on_message"})
    script = [[call("add", a=1), call("add", a=2)], "done"]
    await run(script, system="s", tools=[add], hooks=[others, Hook(on_message=on_message)])
    one_call = ["on_tool_call", "on_tool_result", "tool"]
    assert fired == [
        "before_run",
        "system",
        "user",
        "prepare_step",
        "assistant",
        *one_call * 2,
        "prepare_step",
        "assistant",
    ]


async def test_before_run_can_add_examples_ahead_of_the_prompt():
    hook = Hook(before_run=lambda context: context.messages.extend([UserMessage("q"), AssistantMessage("a")]))
    result, _ = await run(["done"], system="s", hooks=hook)
    assert [message.content for message in result.messages] == ["s", "q", "a", "hi", "done"]


async def test_prepare_step_changes_the_request_and_nothing_else():
    def warm(context, request):
        request.parameters["temperature"] = 1

    shorten = Hook(prepare_step=lambda context, request: replace(request, messages=request.messages[-1:]))
    result, requests = await run(["a", "b"], ["1", "2"], hooks=[Hook(prepare_step=warm), shorten])
    assert (roles(requests[1].messages), requests[1].parameters) == (["user"], {"temperature": 1})
    assert len(result.messages) == 4


async def test_a_tool_that_prepare_step_withheld_cannot_be_called():
    hook = Hook(prepare_step=lambda _, request: replace(request, tools=()), on_tool_call=lambda *_: ToolResult("ran"))
    result, _ = await run([call("add", a=1), "done"], tools=[add], hooks=hook)
    assert "no tool named 'add'" in result.messages[2].content


async def test_on_tool_call_stands_in_for_any_tool():
    hook = Hook(on_tool_call=lambda _, made: ToolResult(made.arguments) if made.name != "add" else None)
    calls = [call("unregistered", x=1), call("declared"), call("add", a=1)]
    result, _ = await run([calls, "done"], tools=[add, Tool("declared", "", {})], hooks=hook)
    assert ([m.content for m in result.messages[2:5]], result.invalid_calls) == (['{"x":1}', "{}", "2"], 0)


async def test_a_tool_with_no_function_needs_a_hook():
    with pytest.raises(StreamflowError, match="no on_tool_call hook answered"):
        await run([call("declared")], tools=[Tool("declared", "", {})])


@pytest.mark.parametrize("name", [*NAMES, "on_event"])
async def test_a_hook_that_raises_fails_the_run_and_on_error_sees_it(name):
    failure, seen = KeyError(name), []

    def fail(*_):
        raise failure

    hook = Hook(on_error=lambda _, error: seen.append(error), **{name: fail})
    with pytest.raises(KeyError) as raised:
        await run([call("add", a=1), "done"], tools=[add], hooks=hook, preset="chat")
    assert seen == [raised.value] == [failure]


@pytest.mark.parametrize("name", ["prepare_step", "on_tool_call"])
async def test_a_wrong_return_value_is_named(name):
    with pytest.raises(ConfigError, match=f"{name} must return"):
        await run([call("add", a=1)], tools=[add], hooks=Hook(**{name: lambda *_: "text"}))


def test_unused_hooks_are_none():
    hooks = configure(hooks=Hook(on_message=print)).with_hooks(Hook(after_run=print)).hooks
    assert [name for name, hook in vars(hooks).items() if hook is not None] == ["on_message", "after_run"]


@pytest.mark.parametrize(
    ("hooks", "said"),
    [
        (print, "no hook object"),
        (type("Audit", (), {"on_message": print}), r"write Audit\(\)"),
        (Hook(on_error=print, on_mesage=print), "did you mean 'on_message'"),
    ],
)
def test_a_hook_that_would_never_fire_is_refused(hooks, said):
    with pytest.raises(ConfigError, match=said):
        configure(hooks=hooks)


async def test_a_subclass_of_the_protocol_has_only_the_hooks_that_it_overrides():
    seen = []

    class Roles(Hooks):
        def on_message(self, context, message):
            seen.append(message.role)

    class Misspelt(Hooks):
        def on_mesage(self, context, message): ...

    await run(["hello"], hooks=Roles())
    assert (seen, configure(hooks=Roles()).hooks.on_event) == (["user", "assistant"], None)
    with pytest.raises(ConfigError, match="did you mean 'on_message'"):
        configure(hooks=Misspelt())
