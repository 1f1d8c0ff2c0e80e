"""The API formats by name, which of them a request goes out in, and the two small ones: completions and embeddings."""

from array import array
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import AssistantMessage, ImagePart, Message, SystemMessage, text_of
from streamflow.llm.model import Reply, Request
from streamflow.wire import chat_reply, schemas
from streamflow.wire.anthropic import MessagesCodec
from streamflow.wire.chat import ChatCodec
from streamflow.wire.chat_stream import ChatStream
from streamflow.wire.codec import Codec
from streamflow.wire.errors import incomplete, reported
from streamflow.wire.replies import Decoder, Exchange, Json
from streamflow.wire.responses import ResponsesCodec

Api = Literal["chat", "responses", "messages", "completions"]


class CompletionsCodec(Codec):
    """The prompt is the messages' text, joined with nothing added but a blank line after a system message."""

    format = "completions"
    path = "completions"
    read = staticmethod(chat_reply.read)
    reader = ChatStream
    verbatim = True

    def body(self, request: Request, output_format: Json | None) -> Json:
        body: Json = {"model": self.model, "prompt": "".join(map(_prompt_text, request.messages))}
        if request.tools:
            body["tools"] = self.tools(request)
        if request.stream:
            body["stream"] = True
            if self.dialect.stream_options:
                body["stream_options"] = {"include_usage": True}
        body |= (output_format or {}) | dict(request.parameters)
        # Here `logprobs` is the number of likeliest tokens, and llama.cpp takes 0 for none at all.
        top = body.pop("top_logprobs", None)
        if isinstance(wanted := body.get("logprobs"), bool):
            del body["logprobs"]
            body |= {"logprobs": top or 1} if wanted else {}
        return body

    def output_format(self, schema: Json) -> Json:
        if self.dialect.vendor == "llamacpp":
            return {"json_schema": schema}
        return {"response_format": {"type": "json_schema", "json_schema": schemas.openai_format(schema)}}


def _prompt_text(message: Message) -> str:
    if isinstance(message.content, tuple) and any(isinstance(part, ImagePart) for part in message.content):
        raise ProviderError(
            "the completions API reads no images; remove them from the prompt", code="unsupported_image"
        )
    return text_of(message.content) + ("\n\n" if isinstance(message, SystemMessage) else "")


class _Vector(Struct, gc=False):
    embedding: bytes | list[float]
    index: int | None = None


class _Embeddings(chat_reply.Envelope, gc=False):
    data: list[_Vector] | None = None


_decode = Decoder(_Embeddings).decode


def _read_embeddings(body: bytes, exchange: Exchange) -> Reply:
    envelope, wanted = _decode(body), len(exchange.request.messages)
    usage = None
    if (counts := envelope.usage) is not None:
        read = counts.prompt_tokens or counts.total_tokens
        usage = replace(counts, prompt_tokens=read, completion_tokens=0, total_tokens=read).usage()
    if not envelope.data and (failure := envelope.failure()):
        raise reported(failure, exchange.request, usage)
    # Servers that ignore the request for base64 send lists, and some leave out the index.
    vectors = {
        at if each.index is None else each.index: (
            each.embedding if isinstance(each.embedding, bytes) else array("f", each.embedding).tobytes()
        )
        for at, each in enumerate(envelope.data or ())
    }
    sizes = set(map(len, vectors.values()))
    if vectors.keys() != set(range(wanted)) or len(sizes) != 1 or not min(sizes) or min(sizes) % 4:
        raise incomplete(f"the reply does not hold {wanted} embeddings of one length", usage)
    reply = exchange.reply(AssistantMessage(None), "stop", usage, envelope)
    return replace(reply, embeddings=tuple(vectors[at] for at in range(wanted)))


class EmbeddingsCodec(Codec):
    format = "embeddings"
    path = "embeddings"
    read = staticmethod(_read_embeddings)
    reader = ChatStream

    def body(self, request: Request, output_format: Json | None) -> Json:
        texts = [text_of(message.content) for message in request.messages]
        return {"model": self.model, "input": texts, "encoding_format": "base64", **request.parameters}


CODECS: dict[Api, type[Codec]] = {
    "chat": ChatCodec,
    "responses": ResponsesCodec,
    "messages": MessagesCodec,
    "completions": CompletionsCodec,
}


def codec_for(usual: Codec, request: Request) -> Codec:
    """An endpoint's `usual` codec, unless `request` is for embeddings or has tools that the chat format refuses."""
    if request.embed:
        return usual.sibling(EmbeddingsCodec)
    if request.tools and (refuses := usual.dialect.refuses_tools) != "never" and not usual.dialect.fixed_format:
        effort = request.parameters.get("reasoning_effort")
        if effort != "none" and (effort or refuses == "unless_no_effort"):
            return usual.sibling(ResponsesCodec)
    return usual
