"""Tool calling for a model that has none: the tools are described in the prompt, and calls are read from its text."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

import msgspec
from msgspec.structs import replace

from streamflow.llm.errors import UnsupportedToolError
from streamflow.llm.messages import AssistantMessage, Message, SystemMessage, ToolMessage, UserMessage
from streamflow.llm.model import Listener, Load, Reply, Request, ToolSpec
from streamflow.providers.base import Endpoint
from streamflow.providers.credentials import Credentials
from streamflow.providers.text_calls import LiveAnswer, read_constrained, read_free
from streamflow.wire.codec import chosen_tool, replayable_arguments

_CALLING = 'To call a tool, reply with only this JSON, and wait for the result: {"name": NAME, "arguments": {...}}'
_ANSWERING = 'To answer the user, reply with only this JSON: {"answer": ANSWER}'
_NATIVE_PARAMETERS = ("tool_choice", "parallel_tool_calls")


class TextTools(Endpoint):
    """Gives `inner` requests with no tools in them, and gives back replies with ordinary tool calls.

    If `constrained`, an output schema lets the model write nothing but a valid call or an answer. Unless `always`, a
    model whose `calls_tools` is true is left to do so itself.
    """

    def __init__(self, inner: Endpoint, *, constrained: bool = False, always: bool = True) -> None:
        self.inner, self.name = inner, inner.name
        self.url, self.codec, self.credentials = inner.url, inner.codec, inner.credentials
        self.vendor, self.hosted, self.runs_user_code = inner.vendor, inner.hosted, inner.runs_user_code
        self.routing = {**inner.routing, "text_tools": True} if always else inner.routing
        self._constrained, self._always = constrained, always

    @property
    def context_window(self) -> int | None:  # type: ignore[override]
        return self.inner.context_window

    async def key(self) -> str | None:
        return await self.inner.key()

    def use_credentials(self, credentials: Credentials) -> None:
        self.inner.use_credentials(credentials)
        self.url, self.credentials = self.inner.url, self.inner.credentials

    async def open(self, stack: AsyncExitStack) -> None:
        await stack.enter_async_context(self.inner)

    def load(self) -> Load:
        return self.inner.load()

    def preview(self, request: Request) -> Any:
        return self.inner.preview(self._rewritten(request, _offered(request)))

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        if request.embed or (not self._always and self.inner.calls_tools):
            return await self.inner.complete(request, listen)
        tools = _offered(request)
        sent = self._rewritten(request, tools)
        if not tools:
            return await self.inner.complete(sent, listen)
        wrapped = sent.output_schema is not None
        live = LiveAnswer(listen, wrapped) if listen is not None and request.stream else None
        reply = await self.inner.complete(sent, live or listen)
        names = {tool.name for tool in tools}
        text, calls = read_constrained(reply.text, request.output_schema) if wrapped else read_free(reply.text, names)
        if live is not None:
            live.finish(text)
        message = replace(reply.message, content=text or None, tool_calls=calls, opaque=None)
        stop = "tool_calls" if calls and reply.stop_reason == "stop" else reply.stop_reason
        return replace(reply, message=message, stop_reason=stop)

    def _rewritten(self, request: Request, tools: Sequence[ToolSpec]) -> Request:
        # An output schema would leave no way to call a tool, so it too becomes one of two choices.
        wrapped = bool(tools) and (self._constrained or request.output_schema is not None)
        must_call = request.parameters.get("tool_choice") not in (None, "auto", "none")
        messages = _as_text(request.messages, wrapped and request.output_schema is None)
        if tools:
            listed = [f"- {tool.name}: {tool.description} Arguments: {_json(tool.parameters)}" for tool in tools]
            other = "You must call a tool." if must_call else _ANSWERING if wrapped else "Otherwise answer as usual."
            lines = ["You have these tools:", *listed, _CALLING, other]
            if messages and isinstance(messages[0], SystemMessage):
                lines.insert(0, f"{messages.pop(0).content}\n")
            messages.insert(0, SystemMessage("\n".join(lines)))
        answer = None if must_call else request.output_schema or {"type": "string"}
        if self._constrained and answer and _is_stuck(request.messages):
            tools = ()
        schema = _choice(tools, answer) if wrapped else request.output_schema
        parameters = {name: value for name, value in request.parameters.items() if name not in _NATIVE_PARAMETERS}
        return replace(request, messages=messages, tools=(), output_schema=schema, parameters=parameters)


def _offered(request: Request) -> list[ToolSpec]:
    tools = [tool for tool in request.tools if isinstance(tool, ToolSpec)]
    if len(tools) < len(request.tools):
        raise UnsupportedToolError("a model that is told of its tools in text cannot run a ProviderTool; remove it")
    choice = request.parameters.get("tool_choice")
    return [] if choice == "none" else [tool for tool in tools if chosen_tool(choice) in (None, tool.name)]


def _is_stuck(messages: Sequence[Message]) -> bool:
    """Whether the last two steps made the same call and got the same result, as a small model will do for ever."""
    match messages[-4:]:
        case [AssistantMessage(tool_calls=[one]), ToolMessage() as first, AssistantMessage(tool_calls=[two]), second]:
            return one.function == two.function and first.content == second.content
    return False


def _as_text(messages: Sequence[Message], wrap_answers: bool) -> list[Message]:
    """The conversation in the form that the model is asked to write, since it follows examples before instructions."""
    plain: list[Message] = []
    for message in messages:
        if isinstance(message, ToolMessage):
            message = UserMessage(
                f"{'Error from' if message.is_error else 'Result of'} {message.name}: {message.content}"
            )
        elif isinstance(message, AssistantMessage) and message.tool_calls:
            calls = [
                f'{{"name": {_json(call.function.name)}, "arguments": {replayable_arguments(call)}}}'
                for call in message.tool_calls
            ]
            message = AssistantMessage("\n".join(filter(None, (message.content, *calls))))
        elif isinstance(message, AssistantMessage) and wrap_answers:
            message = AssistantMessage(_json({"answer": message.content or ""}))
        # Many chat templates refuse two user messages in a row.
        if _is_user_text(message) and plain and _is_user_text(plain[-1]):
            message = UserMessage(f"{plain.pop().content}\n\n{message.content}")
        plain.append(message)
    return plain


def _is_user_text(message: Message) -> bool:
    return isinstance(message, UserMessage) and isinstance(message.content, str)


def _choice(tools: Sequence[ToolSpec], answer: dict[str, Any] | None) -> dict[str, Any]:
    """A schema for one call or else an answer."""
    parts = {f"tool_{tool.name}": {"type": "object", **tool.parameters} for tool in tools}
    branches = [_object(name={"const": tool.name}, arguments={"$ref": f"#/$defs/tool_{tool.name}"}) for tool in tools]
    if answer is not None:
        parts["answer"] = answer
        branches.append(_object(answer={"$ref": "#/$defs/answer"}))
    return {"anyOf": branches, "$defs": {key: _moved(part, f"#/$defs/{key}") for key, part in parts.items()}}


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _moved(node: Any, root: str) -> Any:
    """A schema whose references to its own parts still hold now that it stands at `root`."""
    if isinstance(node, list):
        return [_moved(item, root) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _moved(item, root) for key, item in node.items()}
    if isinstance(ref := node.get("$ref"), str) and (ref == "#" or ref.startswith("#/")):
        moved["$ref"] = root + ref[1:]
    return moved


def _json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
