import logging

from streamflow import RunContext, run_loop, tool
from streamflow.flow import CancelToken
from streamflow.llm.config import LoopConfig
from streamflow.llm.messages import FunctionCall, ToolCall
from streamflow.llm.options import LoopOptions
from streamflow.providers.scripted import ScriptedModel


@tool
async def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def context_for(script, prompt="hi", messages=()):
    model = script if hasattr(script, "complete") else ScriptedModel(script)
    return RunContext(None, "run", prompt, {}, list(messages), model, CancelToken(), logging.getLogger("streamflow"))


def configure(**settings):
    options = LoopOptions.take(settings)
    return LoopConfig(options, **settings)


async def run(script, turns=None, **settings):
    """The result, and the requests that the model got."""
    context = context_for(script)
    return await run_loop(context, configure(**settings), turns), context.model.requests


def raw_call(name, arguments, call_id="c1"):
    return ToolCall(call_id, FunctionCall(name, arguments))


def roles(messages):
    return [message.role for message in messages]


class Events(list):
    def on_event(self, context, event):
        self.append(event)

    @property
    def types(self):
        return [event.type for event in self]

    def of(self, kind):
        return [event for event in self if event.type == kind]
