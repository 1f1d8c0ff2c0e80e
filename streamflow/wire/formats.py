"""The API formats by name, and which of them a request goes out in."""

from typing import Literal

from streamflow.llm.model import Request
from streamflow.wire.anthropic import MessagesCodec
from streamflow.wire.chat import ChatCodec
from streamflow.wire.codec import Codec
from streamflow.wire.completions import CompletionsCodec, EmbeddingsCodec
from streamflow.wire.responses import ResponsesCodec

Api = Literal["chat", "responses", "messages", "completions"]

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
