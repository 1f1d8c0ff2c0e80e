"""Anthropic's Messages format: the requests. `anthropic_reply` reads the replies."""

import re
from collections.abc import Mapping
from typing import ClassVar

from streamflow.errors import ConfigError
from streamflow.llm.messages import AssistantMessage, ImagePart, Message, SystemMessage, TextPart, ToolMessage
from streamflow.llm.model import Request, ToolSpec
from streamflow.wire import anthropic_reply, schemas
from streamflow.wire.cache import THINKING_BLOCKS, mark_last, mark_message
from streamflow.wire.codec import Codec, chosen_tool
from streamflow.wire.dialect import THINKING_BUDGET_MODELS
from streamflow.wire.replies import Json, arguments_object

_DEFAULT_MAX_TOKENS = 16384  # the format has no default of its own
_LEAST_BUDGET = 1024
_BUDGETS = {"minimal": _LEAST_BUDGET, "low": 2048, "medium": 4096, "high": 8192, "xhigh": 16384, "max": 32768}
_CALL_KEYS = ("type", "id", "name", "input")
_NOT_IN_ID = re.compile(r"[^a-zA-Z0-9_-]")


class MessagesCodec(Codec):
    format = anthropic_reply.FORMAT
    path = "messages"
    headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    read = staticmethod(anthropic_reply.read)
    reader = anthropic_reply.MessagesStream

    def body(self, request: Request, output_format: Json | None) -> Json:
        system: list[Json] = []
        turns: list[Json] = []
        for message in request.messages:
            if isinstance(message, SystemMessage):
                system += _text(message.content)
            elif blocks := self._blocks(message):
                # The results of a step's calls must share one turn.
                role = "assistant" if isinstance(message, AssistantMessage) else "user"
                if turns and turns[-1]["role"] == role:
                    turns[-1]["content"] += blocks
                else:
                    turns.append({"role": role, "content": blocks})
        body: Json = {"model": self.model, "max_tokens": _DEFAULT_MAX_TOKENS, "messages": turns}
        config: Json = {} if output_format is None else {"format": output_format}
        cache_tools = cache_system = cache_end = False
        may_repeat = system or request.tools or request.will_continue or len(turns) > 1
        # Vercel's gateway places its own markers.
        if self.dialect.cache and may_repeat and self.dialect.vendor != "vercel":
            cache_tools, cache_system, cache_end = self.reuse.of(request)
        if cache_end and turns:
            turns[-1] = mark_message(turns[-1])
        if system:
            body["system"] = mark_last(system) if cache_system else system
        if request.tools:
            body["tools"] = self.tools(request, cached=cache_tools)
        if request.stream:
            body["stream"] = True
        if request.parameters:
            body.update(request.parameters)
            self._respell(body)
            if effort := body.pop("reasoning_effort", None):
                self._think(body, config, effort, capped="max_tokens" in request.parameters)
        if config:
            body["output_config"] = config | (body.get("output_config") or {})
        return body

    def output_format(self, schema: Json) -> Json | None:
        closed = schemas.closed(schema)
        return None if closed is None else {"type": "json_schema", "schema": closed}

    def tool(self, tool: ToolSpec) -> Json:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}

    def _respell(self, body: Json) -> None:
        """Give parameters of OpenAI's chat format their names in this one."""
        self.drop_chat_parameters(body)
        if stop := body.pop("stop", None):
            body.setdefault("stop_sequences", [stop] if isinstance(stop, str) else stop)
        choice, one_call = body.get("tool_choice"), body.pop("parallel_tool_calls", True) is False
        if isinstance(choice, str):
            choice = {"type": "any" if choice == "required" else choice}
        elif isinstance(choice, dict) and choice.get("type") == "function":
            choice = {"type": "tool", "name": chosen_tool(choice)}
        if one_call and "tools" in body and choice != {"type": "none"}:
            choice = (choice or {"type": "auto"}) | {"disable_parallel_tool_use": True}
        if choice:
            body["tool_choice"] = choice

    def _blocks(self, message: Message) -> list[Json]:
        if isinstance(message, AssistantMessage):
            return self._assistant(message)
        if isinstance(message, ToolMessage):
            result = {"type": "tool_result", "tool_use_id": _id(message.tool_call_id), "content": message.content}
            return [{**result, "is_error": True} if message.is_error else result]
        if isinstance(message.content, str):
            return _text(message.content)
        parts = (_text(part.text) if isinstance(part, TextPart) else [_image(part)] for part in message.content)
        return [block for blocks in parts for block in blocks]

    def _assistant(self, message: AssistantMessage) -> list[Json]:
        calls = [
            {
                "type": "tool_use",
                "id": _id(call.id),
                "name": call.function.name,
                "input": arguments_object(call.function.arguments) or {},
            }
            for call in message.tool_calls
        ]
        kept: list[Json] | None = self.replayed(message)
        if not kept:
            return _text(message.content) + calls
        text = "".join(block.get("text") or "" for block in kept if block["type"] == "text")
        kept_calls = [{key: block.get(key) for key in _CALL_KEYS} for block in kept if block["type"] == "tool_use"]
        if text == (message.content or "") and kept_calls == calls:
            return [block for block in kept if block["type"] != "text" or block.get("text")]
        # A hook that has redacted or shortened the message is not to be undone.
        return [*(block for block in kept if block["type"] in THINKING_BLOCKS), *_text(message.content), *calls]

    def _think(self, body: Json, config: Json, effort: str, *, capped: bool) -> None:
        if "thinking" in body:
            return
        if effort == "none":
            body["thinking"] = {"type": "disabled"}
        elif not re.search(THINKING_BUDGET_MODELS, self.model):
            body["thinking"] = {"type": "adaptive", "display": "summarized"}
            config["effort"] = "low" if effort == "minimal" else effort
        elif effort not in _BUDGETS:
            raise ConfigError(f"the reasoning effort is one of none, {', '.join(_BUDGETS)}, not {effort!r}")
        else:
            budget = _BUDGETS[effort]
            if not capped:
                body["max_tokens"] += budget
            elif body["max_tokens"] <= _LEAST_BUDGET:
                raise ConfigError(f"{self.model} can reason only with max_tokens above {_LEAST_BUDGET}")
            budget = max(min(budget, body["max_tokens"] * 3 // 4), _LEAST_BUDGET)  # leaves room for the answer
            body["thinking"] = {"type": "enabled", "budget_tokens": budget}


def _text(text: str | None) -> list[Json]:
    """Blank blocks are refused."""
    return [{"type": "text", "text": text}] if text and not text.isspace() else []


def _image(part: ImagePart) -> Json:
    url = part.image_url.url
    source = {"type": "url", "url": url}
    if url.startswith("data:"):
        head, _, data = url[5:].partition(",")
        source = {"type": "base64", "media_type": head.partition(";")[0], "data": data}
    return {"type": "image", "source": source}


def _id(given: str) -> str:
    return _NOT_IN_ID.sub("_", given)
