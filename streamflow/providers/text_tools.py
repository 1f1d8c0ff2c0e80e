"""Tool calling for a model that has none: the tools are described in the prompt, and calls are read from its text."""

import json
import re
from collections.abc import Container, Sequence
from contextlib import AsyncExitStack
from typing import Any

import msgspec
from msgspec.structs import replace

from streamflow.llm.errors import UnsupportedToolError
from streamflow.llm.messages import (
    AssistantMessage,
    FunctionCall,
    Message,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    well_formed,
)
from streamflow.llm.model import Listener, Load, Reply, Request, ToolSpec
from streamflow.providers.base import Endpoint
from streamflow.providers.credentials import Credentials
from streamflow.wire.codec import chosen_tool, replayable_arguments
from streamflow.wire.replies import call_id

_CALLING = 'To call a tool, reply with only this JSON, and wait for the result: {"name": NAME, "arguments": {...}}'
_ANSWERING = 'To answer the user, reply with only this JSON: {"answer": ANSWER}'
_NATIVE_PARAMETERS = ("tool_choice", "parallel_tool_calls")

# A call starts a line or follows a tag, so that one quoted inside a sentence is not run.
_OPENING = re.compile(
    r'(?:<tool_call>\s{0,9}|^(?:```\w{0,9}\s{0,9})?[ \t]{0,9})(?P<json>\{\s{0,16}"name"\s{0,9}:)', re.MULTILINE
)
_LONGEST_OPENING = 64
_MAY_BE_OPENING = re.compile(r"<|^[ \t]{0,9}(?:[{`]|\Z)", re.MULTILINE)
_CALL = re.compile(_OPENING.pattern + r'\s*"(?P<name>[\w-]+)"', re.MULTILINE)
_CLOSING = re.compile(r"\s*(?:</tool_call>|```)")
_ANSWER = re.compile(r'\s*\{\s*"answer"\s*:\s*"')
# Whole characters of a JSON string: not half an escape, nor the first half of a surrogate pair.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:(?!d[89ab])[0-9a-f]{4}))*+'
)
_LONGEST_ESCAPE = len(r"\ud83d\ude00")
_decoder = json.JSONDecoder(strict=False)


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


def read_free(text: str, names: Container[str]) -> tuple[str, tuple[ToolCall, ...]]:
    """The text before the first call, and the calls. What follows them was written without their results."""
    calls: list[ToolCall] = []
    said, end = text, 0
    while found := _CALL.search(text, end):
        if calls and text[end : found.start()].strip():
            break
        try:
            value, end = _decoder.raw_decode(text, found.start("json"))
        except (ValueError, RecursionError):
            if found["name"] not in names:
                break
            # Passed on as it is, so that the model is told what is wrong with it.
            value, end = {"arguments": text[found.start("json") :]}, len(text)
        if "arguments" not in value and (found["name"] not in names or value.keys() - {"name", "parameters"}):
            break  # some other JSON that has a name
        if not calls:
            said = text[: found.start()].rstrip()
        calls.append(_call(found["name"], value))
        if closing := _CLOSING.match(text, end):
            end = closing.end()
    return said, tuple(calls)


def read_constrained(text: str, output_schema: object) -> tuple[str, tuple[ToolCall, ...]]:
    """The answer or the call in a reply that was to be `{"answer": ...}` or `{"name": ..., "arguments": ...}`."""
    try:
        value = _decoder.decode(text)
    except (ValueError, RecursionError):
        opening = _ANSWER.match(text)  # of an answer that was cut off
        return _unescape(text, opening.end())[0] if opening else text, ()
    match value:
        case {"answer": str(answer)} if output_schema is None:
            return well_formed(answer), ()
        case {"answer": answer}:
            return _dump(answer), ()
        case {"name": str(name), "arguments": _}:
            return "", (_call(name, value),)
    return text, ()


class LiveAnswer(Listener):
    """Passes on one attempt's answer as it comes, and holds back whatever may turn out to be a call."""

    def __init__(self, listen: Listener, constrained: bool) -> None:
        self._listen = listen
        self._reader = _InsideAnswer() if constrained else _BeforeCall()
        self._told = 0
        self._at = 0.0

    def sent(self, at: float) -> None:
        self._listen.sent(at)

    def chunk(self, at: float, text: str, thinking: str) -> None:
        text = "" if self._reader.stopped else self._reader.feed(text)
        self._at = at
        self._told += len(text)
        self._listen.chunk(at, text, thinking)

    def finish(self, answer: str) -> None:
        """Pass on the rest of `answer`, now that it is known."""
        if rest := answer[self._told :]:
            self._listen.chunk(self._at, rest, "")


class _InsideAnswer:
    """The string in `{"answer": "..."}`, a piece at a time. Once `stopped`, only the whole reply can tell more."""

    def __init__(self) -> None:
        self.stopped = self._inside = False
        self._held = ""

    def feed(self, text: str) -> str:
        self._held += text
        if not self._inside:
            if not (opening := _ANSWER.match(self._held)):
                self.stopped = len(self._held) > _LONGEST_OPENING
                return ""
            self._held, self._inside = self._held[opening.end() :], True
        text, end = _unescape(self._held, 0)
        self._held = self._held[end:]
        self.stopped = self._held.startswith('"') or len(self._held) >= _LONGEST_ESCAPE
        return text


class _BeforeCall:
    """The text before the first call, a piece at a time. Once `stopped`, only the whole reply can tell more."""

    def __init__(self) -> None:
        self.stopped = False
        self._held = "\n"  # its first character has been dealt with, and shows whether the next starts a line
        self._blank: list[str] = []  # white space, which is dropped if a call follows it

    def feed(self, text: str) -> str:
        seen = self._held + text
        opening = _OPENING.search(seen, 1) if '"name"' in seen else None
        self.stopped = opening is not None
        suspect = opening or _MAY_BE_OPENING.search(seen, max(1, len(seen) - _LONGEST_OPENING))
        end = suspect.start() if suspect else len(seen)
        free, self._held = seen[1:end], seen[end - 1 :]
        if not (words := free.rstrip()):
            self._blank.append(free)
            return ""
        blank, self._blank = self._blank, [free[len(words) :]]
        return "".join(blank) + words


def _unescape(text: str, start: int) -> tuple[str, int]:
    """As much of the JSON string at `start` as is whole, and where that ends."""
    whole = _CHARACTERS.match(text, start)
    assert whole is not None
    return well_formed(_decoder.decode(f'"{whole[0]}"')), whole.end()


def _call(name: str, value: dict[str, Any]) -> ToolCall:
    arguments = value.get("arguments", value.get("parameters")) or {}
    text = well_formed(arguments) if isinstance(arguments, str) else _dump(arguments)
    return ToolCall(call_id(), FunctionCall(well_formed(name), text))


def _dump(value: Any) -> str:
    return well_formed(json.dumps(value, ensure_ascii=False))
