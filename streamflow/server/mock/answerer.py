"""What the mock answers, directly or in a batch, and what it records of that."""

import asyncio
import inspect
from collections.abc import Mapping
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import decode
from msgspec.structs import replace

from streamflow.llm.errors import ContextOverflowError, ProviderError
from streamflow.llm.model import Reply, Request
from streamflow.llm.resource import logger
from streamflow.providers.scripted import Responder, as_reply, last_prompt, make_up
from streamflow.server.completions import Json
from streamflow.server.mock import messages, responses, vendors
from streamflow.server.mock.api import Api
from streamflow.server.mock.chat import CHAT, Completions, Embeddings
from streamflow.server.mock.conditions import Conditions

APIS: dict[str, Api] = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": messages,
    "/v1/responses": responses,
    "/v1/completions": Completions(),
    "/v1/embeddings": Embeddings(),
}


class Stats(Struct):
    """Counts of model requests. One that is over was answered, throttled, failed, or dropped by its client.

    `in_flight` includes those that queue for a slot. Tokens are counted when an answer is made, delivered or not.
    `batched` answers are those that were made in a batch.
    """

    requests: int = 0
    answered: int = 0
    throttled: int = 0
    failed: int = 0
    in_flight: int = 0
    peak_in_flight: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    batched: int = 0
    cached_tokens: int = 0


class Received(Struct, frozen=True):
    """A request in the log: its JSON `body` as sent, its last user message, and the loop time of its arrival."""

    path: str
    headers: Mapping[str, str]
    body: dict[str, Any]
    prompt: str
    at: float


class Answerer:
    """Each refusal is a `ProviderError` with the HTTP status to send."""

    def __init__(self, conditions: Conditions, respond: Responder | None, logs: bool) -> None:
        self.conditions = conditions
        self.respond = respond
        self.stats = Stats()
        self.log: list[Received] = []
        self._logs = logs

    def parse(
        self, api: Api, path: str, headers: Mapping[str, str], raw: bytes | Raw, now: float
    ) -> tuple[str, Request, str]:
        """A body's model, request and prompt."""
        try:
            body = decode(raw)
            if vendor := self.conditions.options.imitate:
                vendors.check(vendor, path, body)
            model = body.pop("model")
            request = api.parse(body)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ProviderError(f"the request is malformed: {error!r}", status=400) from None
        prompt = last_prompt(request)
        if self._logs:
            self.log.append(Received(path, headers, decode(raw), prompt, now))
        return model, request, prompt

    def check_prompt(self, prompt: str) -> None:
        options = self.conditions.options
        if any(text in prompt for text in options.fail_prompts):
            raise ProviderError("the mock was set to fail this prompt", status=options.fail_status)

    def check_key(self, headers: Mapping[str, str]) -> None:
        key = self.conditions.options.require_key
        if key is not None and headers.get("Authorization") != f"Bearer {key}" and headers.get("x-api-key") != key:
            raise ProviderError("the API key is missing or wrong", status=401)

    async def reply(self, request: Request, model: str, raw: bytes | Raw, conditions: Conditions) -> Reply:
        vendor, tokens = conditions.options.imitate, conditions.options.answer_tokens
        request = vendors.as_read(vendor, request) if vendor else request
        try:
            answer = make_up(request, tokens, model) if self.respond is None else self.respond(request)
            if not isinstance(answer, str) and inspect.isawaitable(answer):
                answer = await answer
            reply = as_reply(answer, request, model)
        except ProviderError:
            raise
        except Exception as error:
            logger.exception("the mock could not answer")
            raise ProviderError(f"the mock could not answer: {error!r}", status=500) from None
        if vendor:
            reply = vendors.as_sent(vendor, reply, decode(raw))
        if usage := reply.usage:
            if conditions.cache is not None:
                cached = min(conditions.cache.use(request, reply), usage.prompt_tokens or 0)
                reply = replace(reply, usage=replace(usage, cached_tokens=cached))
                self.stats.cached_tokens += cached
            self.stats.prompt_tokens += usage.prompt_tokens or 0
            self.stats.completion_tokens += usage.completion_tokens or 0
        return reply if reply.model else replace(reply, model=model)

    async def in_batch(self, path: str, raw: Raw) -> tuple[int, Json]:
        """A reply's status and body. No latency or rate limit applies, and any fault is a server error."""
        api, stats, now = APIS.get(path, CHAT), self.stats, asyncio.get_running_loop().time()
        stats.requests += 1
        try:
            model, request, prompt = self.parse(api, path, {}, raw, now)
            if self.conditions.fault(now):
                raise ProviderError("the mock was set to fail", status=500)
            if request.stream:
                raise ProviderError("a request in a batch cannot be streamed", status=400)
            self.check_prompt(prompt)
            reply = await self.reply(request, model, raw, self.conditions)
        except ProviderError as error:
            stats.failed += 1
            return error_body(api, error)
        stats.answered += 1
        stats.batched += 1
        return 200, api.render(reply, stats.requests, request)


def error_body(api: Api, error: ProviderError) -> tuple[int, Json]:
    message, code = str(error), None if error.code == ProviderError.code else error.code
    status = error.status or 500
    if isinstance(error, ContextOverflowError):
        message, code, status = f"prompt is too long: {message}", "context_length_exceeded", error.status or 400
    return status, api.error(status, message, code)
