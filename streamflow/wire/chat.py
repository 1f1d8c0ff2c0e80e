"""The OpenAI chat format, which most vendors speak: the requests. `chat_reply` and `chat_stream` read the replies."""

import re
import zlib
from typing import Any

from streamflow.llm.messages import AssistantMessage, SystemMessage, ToolMessage
from streamflow.llm.model import Request, ToolSpec
from streamflow.wire import chat_reply, schemas
from streamflow.wire.cache import mark_message
from streamflow.wire.chat_stream import ChatStream
from streamflow.wire.codec import Codec, Dialect, replayable_arguments
from streamflow.wire.replies import Json

_FOREIGN_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatCodec(Codec):
    format = chat_reply.FORMAT
    path = "chat/completions"
    read = staticmethod(chat_reply.read)
    reader = ChatStream

    def __init__(self, model: str, dialect: Dialect | None = None) -> None:
        super().__init__(model, dialect)
        self._marks = self.dialect.cache and self.dialect.vendor == "openrouter" and "anthropic/" in model

    def body(self, request: Request) -> Json:
        dialect = self.dialect
        # System and user messages are already in this format's shape.
        messages: list[Any] = [
            self._assistant(m) if type(m) is AssistantMessage else self._result(m) if type(m) is ToolMessage else m
            for m in request.messages
        ]
        body: Json = {"model": self.model, "messages": messages}
        if request.tools:
            body["tools"] = self.tools(request)
        if request.stream:
            body["stream"] = True
            if dialect.stream_options:
                body["stream_options"] = {"include_usage": True}
        if (schema := request.output_schema) is not None:
            if dialect.json_schema:
                body["response_format"] = {"type": "json_schema", "json_schema": schemas.openai_format(schema)}
            else:
                body["response_format"] = {"type": "json_object"}
                messages.insert(0, SystemMessage(schemas.instruction(schema)))
        if self._marks:
            self._mark(body, request)
        if request.parameters:
            body.update(request.parameters)
            if "max_tokens" in body:
                body.setdefault(dialect.max_tokens_field, body.pop("max_tokens"))
            if dialect.nested_effort and "reasoning_effort" in body:
                body.setdefault("reasoning", {"effort": body.pop("reasoning_effort")})
        return body

    def tool(self, tool: ToolSpec) -> Json:
        return {"type": "function", "function": tool}

    def _assistant(self, message: AssistantMessage) -> Json:
        kept = self.replayed(message) or {}
        wire: Json = {"role": "assistant", "content": message.content, **kept.get("message", {})}
        if "parts" in kept:
            wire["content"] = [
                *kept["parts"],
                *([{"type": "text", "text": message.content}] if message.content else []),
            ]
        if not message.tool_calls:
            wire["content"] = wire["content"] or ""
            return wire
        signatures = kept.get("calls", {})
        calls = wire["tool_calls"] = [
            {
                "id": self._call_id(call.id),
                "type": "function",
                "function": {"name": call.function.name, "arguments": replayable_arguments(call)},
                **signatures.get(call.id, {}),
            }
            for call in message.tool_calls
        ]
        if self.dialect.needs_reasoning and self.dialect.replay_reasoning:
            wire.setdefault("reasoning_content", message.thinking or "")
        if self.dialect.needs_signature and not signatures and "extra_content" not in wire:
            calls[0]["extra_content"] = _FOREIGN_SIGNATURE
        return wire

    def _result(self, message: ToolMessage) -> Json:
        return {"role": "tool", "tool_call_id": self._call_id(message.tool_call_id), "content": message.content}

    def _call_id(self, given: str) -> str:
        if self.dialect.short_call_ids and not re.fullmatch("[A-Za-z0-9]{9}", given):
            return f"{zlib.crc32(given.encode(errors='replace')):09x}"
        return given

    def _mark(self, body: Json, request: Request) -> None:
        tools, system, end = self.reuse.of(request)
        messages = body["messages"]
        if tools and request.tools:
            body["tools"] = self.tools(request, cached=True)
        if system and messages and isinstance(messages[0], SystemMessage):
            messages[0] = mark_message(messages[0])
        if end and messages:
            messages[-1] = mark_message(messages[-1])
