"""The OpenAI chat format, which most vendors speak: the requests. `chat_reply` and `chat_stream` read the replies."""

import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from streamflow.llm.messages import AssistantMessage, Message, SystemMessage, ToolMessage, UserMessage
from streamflow.llm.model import Request, ToolSpec
from streamflow.wire import chat_reply, schemas
from streamflow.wire.chat_stream import ChatStream
from streamflow.wire.codec import Codec, replayable_arguments
from streamflow.wire.dialect import limit_cache_writes, mark_message
from streamflow.wire.replies import Json

_FOREIGN_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_INTERRUPTED = AssistantMessage("(I stopped here, without an answer.)")


class ChatCodec(Codec):
    format = chat_reply.FORMAT
    path = "chat/completions"
    read = staticmethod(chat_reply.read)
    reader = ChatStream

    def body(self, request: Request, output_format: Json | None) -> Json:
        dialect = self.dialect
        given = _with_replies_to_tools(request.messages) if dialect.needs_reply_to_tools else request.messages
        # System and user messages are already in this format's shape.
        messages: list[Any] = [
            self._assistant(m) if type(m) is AssistantMessage else self._result(m) if type(m) is ToolMessage else m
            for m in given
        ]
        body: Json = {"model": self.model, "messages": messages}
        if request.tools:
            body["tools"] = self.tools(request)
        if request.stream:
            body["stream"] = True
            if dialect.stream_options:
                body["stream_options"] = {"include_usage": True}
        if output_format is not None:
            body["response_format"] = output_format
        if dialect.cache_markers and dialect.cache:
            self._mark(body, request)
        elif dialect.cache_breakpoints:
            limit_cache_writes(body, messages, "text", request, self.reuse if dialect.cache else None)
        if request.parameters:
            body.update(request.parameters)
            if "max_tokens" in body:
                body.setdefault(dialect.max_tokens_field, body.pop("max_tokens"))
            if dialect.nested_effort and "reasoning_effort" in body:
                body.setdefault("reasoning", {"effort": body.pop("reasoning_effort")})
            if "seed" in body:
                seed = body.pop("seed")
                body |= {dialect.seed_field: seed} if dialect.seed_field else {}
            if "top_logprobs" in body:
                body.setdefault("logprobs", True)
        return body

    def output_format(self, schema: Json) -> Json:
        if not self.dialect.json_schema:
            return {"type": "json_object"}
        return {"type": "json_schema", "json_schema": schemas.openai_format(schema)}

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


def _with_replies_to_tools(messages: Sequence[Message]) -> Iterator[Message]:
    """A turn that reached its step limit, or was stopped, ends with a tool's result."""
    for index, message in enumerate(messages):
        if index and type(message) is UserMessage and type(messages[index - 1]) is ToolMessage:
            yield _INTERRUPTED
        yield message
