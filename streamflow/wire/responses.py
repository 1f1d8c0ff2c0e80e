"""OpenAI's Responses format: the requests. Nothing is stored on the server, so each one replays the conversation."""

from msgspec.structs import asdict

from streamflow.llm.messages import AssistantMessage, ImagePart, Message, TextPart, ToolMessage
from streamflow.llm.model import Request, ToolSpec
from streamflow.wire import responses_reply, schemas
from streamflow.wire.cache import limit_cache_writes
from streamflow.wire.codec import Codec, chosen_tool, replayable_arguments
from streamflow.wire.replies import Json, text_in

_WITHOUT_REASONING = ("gpt-3", "gpt-4", "chatgpt-")  # these refuse to be asked for it
_INCLUDE = ("reasoning.encrypted_content",)


class ResponsesCodec(Codec):
    format = responses_reply.FORMAT
    path = "responses"
    read = staticmethod(responses_reply.read)
    reader = responses_reply.ResponsesStream

    def body(self, request: Request, output_format: Json | None) -> Json:
        dialect = self.dialect
        items = [item for message in request.messages for item in self._items(message)]
        body: Json = {"model": self.model, "input": items, "store": False}
        if dialect.replay_reasoning and not self.model.startswith(_WITHOUT_REASONING):
            body["include"] = _INCLUDE
        if request.tools:
            body["tools"] = self.tools(request)
        if request.stream:
            body["stream"] = True
        if dialect.cache_breakpoints:
            limit_cache_writes(body, items, "input_text", request, self.reuse if dialect.cache else None)
        if request.parameters:
            body.update(request.parameters)
            self._respell(body)
        if output_format is not None:
            body["text"] = {"format": output_format} | (body.get("text") or {})
        return body

    def output_format(self, schema: Json) -> Json:
        return {"type": "json_schema", **schemas.openai_format(schema)}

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
        kept: list[Json] = message.opaque.data if message.opaque and message.opaque.format == self.format else []
        unchanged = bool(kept) and responses_reply.text_and_calls(kept) == (message.content or "", calls)
        # The items go back as they came or not at all, since reasoning is refused without the item that followed it.
        if unchanged and self.dialect.replay_reasoning:
            return kept
        said = [(item.get("phase"), text_in(item.get("content"))) for item in kept if item["type"] == "message"]
        if not unchanged:
            said = [(next((phase for phase, _ in said if phase != "commentary"), None), message.content or "")]
        namespaces = {str(item.get("call_id")): item.get("namespace") for item in kept}
        items = [
            {"type": "message", "role": "assistant", "content": text, "phase": phase} for phase, text in said if text
        ]
        items += [
            {"type": "function_call", "call_id": i, "name": name, "arguments": given, "namespace": namespaces.get(i)}
            for i, name, given in calls
        ]
        return [{name: value for name, value in item.items() if value is not None} for item in items]

    def _respell(self, body: Json) -> None:
        """Give parameters of the chat format their names in this one."""
        self.drop_chat_parameters(body)
        for name in ("max_completion_tokens", "max_tokens"):
            if name in body:
                body.setdefault("max_output_tokens", body.pop(name))
        if effort := body.pop("reasoning_effort", None):
            # A summary is all of the reasoning that OpenAI shows.
            asked = {"effort": effort} if effort == "none" else {"effort": effort, "summary": "auto"}
            body["reasoning"] = asked | (body.get("reasoning") or {})
        if verbosity := body.pop("verbosity", None):
            body["text"] = {"verbosity": verbosity} | (body.get("text") or {})
        if isinstance(shape := body.pop("response_format", None), dict):
            flat = {"type": shape.get("type"), **shape.get("json_schema", {})}
            body["text"] = {"format": flat} | (body.get("text") or {})
        if body.pop("logprobs", None) or body.get("top_logprobs"):
            body["include"] = [*body.get("include", ()), "message.output_text.logprobs"]
        if isinstance(choice := body.get("tool_choice"), dict) and "function" in choice:
            body["tool_choice"] = {"type": "function", "name": chosen_tool(choice)}


def _part(part: TextPart | ImagePart) -> Json:
    if isinstance(part, TextPart):
        return {"type": "input_text", "text": part.text}
    return {"type": "input_image", "image_url": part.image_url.url, "detail": part.image_url.detail or "auto"}
