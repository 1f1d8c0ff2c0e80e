"""OpenAI's Responses format: the requests. Nothing is stored on the server, so each one replays the conversation."""

from msgspec.structs import asdict

from streamflow.llm.messages import AssistantMessage, ImagePart, Message, TextPart, ToolMessage
from streamflow.llm.model import Request, ToolSpec
from streamflow.wire import responses_reply, schemas
from streamflow.wire.codec import Codec, replayable_arguments
from streamflow.wire.replies import Json

_WITHOUT_REASONING = ("gpt-3", "gpt-4", "chatgpt-")  # these refuse to be asked for it
_INCLUDE = ("reasoning.encrypted_content",)


class ResponsesCodec(Codec):
    format = responses_reply.FORMAT
    path = "responses"
    read = staticmethod(responses_reply.read)
    reader = responses_reply.ResponsesStream

    def body(self, request: Request) -> Json:
        items = [item for message in request.messages for item in self._items(message)]
        body: Json = {"model": self.model, "input": items, "store": False}
        if self.dialect.replay_reasoning and not self.model.startswith(_WITHOUT_REASONING):
            body["include"] = _INCLUDE
        if request.tools:
            body["tools"] = self.tools(request)
        if request.stream:
            body["stream"] = True
        if request.parameters:
            body.update(request.parameters)
            if "max_tokens" in body:
                body.setdefault("max_output_tokens", body.pop("max_tokens"))
            if effort := body.pop("reasoning_effort", None):
                # A summary is all of the reasoning that OpenAI shows.
                asked = {"effort": effort} if effort == "none" else {"effort": effort, "summary": "auto"}
                body["reasoning"] = asked | (body.get("reasoning") or {})
        if request.output_schema is not None:
            shape = {"type": "json_schema", **schemas.openai_format(request.output_schema)}
            body["text"] = {"format": shape} | (body.get("text") or {})
            if self.dialect.schema_in_chat_only:
                body.setdefault("instructions", schemas.instruction(request.output_schema))
        return body

    def tool(self, tool: ToolSpec) -> Json:
        # Unless told otherwise the server makes every parameter required.
        return {"type": "function", **asdict(tool), "strict": False}

    def _items(self, message: Message) -> list[Json]:
        if isinstance(message, AssistantMessage):
            return self._assistant(message)
        if isinstance(message, ToolMessage):
            return [{"type": "function_call_output", "call_id": message.tool_call_id, "output": message.content}]
        content = message.content
        return [{"role": message.role, "content": content if isinstance(content, str) else [*map(_part, content)]}]

    def _assistant(self, message: AssistantMessage) -> list[Json]:
        calls = [(call.id, call.function.name, replayable_arguments(call)) for call in message.tool_calls]
        kept: list[Json] | None = self.replayed(message)
        # The items go back as they came or not at all, since reasoning is refused without the item that followed it.
        if kept is not None and responses_reply.text_and_calls(kept) == (message.content or "", calls):
            return kept
        text = [{"type": "output_text", "text": message.content}]
        return [
            *([{"type": "message", "role": "assistant", "content": text}] if message.content else []),
            *({"type": "function_call", "call_id": i, "name": name, "arguments": given} for i, name, given in calls),
        ]


def _part(part: TextPart | ImagePart) -> Json:
    if isinstance(part, TextPart):
        return {"type": "input_text", "text": part.text}
    return {"type": "input_image", "image_url": part.image_url.url, "detail": part.image_url.detail or "auto"}
