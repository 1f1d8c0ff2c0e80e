"""Token counts without a tokenizer."""

import msgspec

from streamflow.llm.messages import AssistantMessage, ImagePart, Message, text_of
from streamflow.llm.model import Request

_BYTES_PER_TOKEN = 4
_MESSAGE_TOKENS = 8  # the role and the chat template's markers
_IMAGE_TOKENS = 1600


def estimate_tokens(text: str, bytes_per_token: int = _BYTES_PER_TOKEN) -> int:
    """About how many tokens `text` takes: one for every four bytes of UTF-8."""
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))  # the first copies nothing
    return -(-size // bytes_per_token)


def estimate_message(message: Message, bytes_per_token: int = _BYTES_PER_TOKEN) -> int:
    text, images = message.content or "", 0
    if isinstance(text, tuple):
        text, images = text_of(text), sum(isinstance(part, ImagePart) for part in text)
    elif type(message) is AssistantMessage and (message.thinking or message.tool_calls):
        calls = [call.function.name + call.function.arguments for call in message.tool_calls]
        text = "".join((text, message.thinking or "", *calls))
    return _MESSAGE_TOKENS + estimate_tokens(text, bytes_per_token) + images * _IMAGE_TOKENS


def estimate_request(request: Request, bytes_per_token: int = _BYTES_PER_TOKEN) -> int:
    """About how many prompt tokens `request` takes. No tokenizer makes more tokens than bytes, so 1 bounds its text."""
    tokens = sum(estimate_message(message, bytes_per_token) for message in request.messages)
    if request.tools or request.output_schema:
        tokens += len(msgspec.json.encode((request.tools, request.output_schema))) // bytes_per_token
    return tokens
