"""The endpoints under test, and the times of each request to one of them."""

import asyncio
from collections.abc import Iterable
from contextlib import AsyncExitStack
from itertools import cycle
from time import perf_counter
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import asdict, replace

from streamflow.bench.monitor import ServerMetrics
from streamflow.bench.options import TargetOptions
from streamflow.errors import ConfigError
from streamflow.jobs.rows import Reason
from streamflow.llm.errors import BudgetError, EmptyAnswerError, LoopError, ProviderError
from streamflow.llm.model import Listener, Model, Reply, Request
from streamflow.llm.request import estimate_request, estimate_tokens
from streamflow.llm.resource import Resource
from streamflow.llm.usage import Meter, Usage, current_meter
from streamflow.masking import hide_credentials, mask_secrets
from streamflow.providers.factory import get_model
from streamflow.providers.metering import Metered
from streamflow.providers.options import ModelOptions
from streamflow.providers.retry import RetryingModel

_CREDENTIALS = ("api_key", "api_key_env", "api_key_command", "headers")
_DEFAULTS = TargetOptions()
_MOST_RECONNECTS = 8


class Stopwatch(Listener):
    """Notes when each chunk came and nothing more, since it runs for every token. `also` hears the same."""

    def __init__(self, also: Listener | None) -> None:
        self.sent_at = perf_counter()  # a user's own model may never say
        self.chunks: list[float] = []
        self.answered_at: float | None = None
        self.thought = False
        self.reconnects = 0
        self.times_only = also is None
        self._also = also

    def sent(self, at: float) -> None:
        self.sent_at = at
        if self._also is not None:
            self._also.sent(at)

    def retried(self, error: Exception, delay: float) -> None:
        self.reconnects += 1

    def chunk(self, at: float, text: str, thinking: str) -> None:
        self.chunks.append(at)
        if self.answered_at is None:
            self.thought = self.thought or bool(thinking)
            if text or not thinking:
                self.answered_at = at
        if self._also is not None:
            self._also.chunk(at, text, thinking)


class Sample(Struct, gc=False):
    """One request, as a line of the JSON Lines file. `sent_s` counts from the start of the benchmark.

    `index` numbers the prompts of a run, and `call` the requests of a prompt. After `reconnects`, it is timed from when
    it was last sent.
    """

    name: str = ""
    concurrency: int | None = None
    rate: float | None = None
    speed: float | None = None
    index: int = 0
    call: int = 0
    sent_s: float = 0.0
    send_delay_ms: float | None = None
    reconnects: int = 0
    ttft_ms: float | None = None
    first_answer_ms: float | None = None
    tpot_ms: float | None = None
    latency_ms: float = 0.0
    chunks: int = 0
    input_tokens: int | None = None
    max_tokens: int | None = None
    output_tokens: int | None = None
    tokens_estimated: bool = False
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    stop_reason: str | None = None
    request_id: str | None = None
    error: str | None = None
    message: str | None = None

    @classmethod
    def timed(cls, watch: Stopwatch, origin: float) -> Self:
        """A request that has just ended. `succeed` or `fail` completes it."""
        sent, chunks = watch.sent_at, watch.chunks
        return cls(
            sent_s=sent - origin,
            reconnects=watch.reconnects,
            latency_ms=(perf_counter() - sent) * 1000,
            ttft_ms=(chunks[0] - sent) * 1000 if chunks else None,
            first_answer_ms=None if watch.answered_at is None else (watch.answered_at - sent) * 1000,
            chunks=len(chunks),
        )

    def succeed(self, watch: Stopwatch, request: Request, reply: Reply) -> None:
        usage, chunks = reply.usage or Usage(), watch.chunks
        self.max_tokens = cap if isinstance(cap := request.parameters.get("max_tokens"), int) else None
        # Some servers fill in zeros where they did not count.
        self.input_tokens = usage.prompt_tokens or estimate_request(request)
        self.output_tokens = usage.completion_tokens or estimate_tokens(_output(reply))
        self.tokens_estimated = not (usage.prompt_tokens and (usage.completion_tokens or not self.output_tokens))
        if chunks:
            # What follows is no output: the server's closing events, a wait for our loop, and building the reply.
            self.latency_ms = (chunks[-1] - watch.sent_at) * 1000
        self.cached_tokens, self.reasoning_tokens = usage.cached_tokens, usage.reasoning_tokens
        self.cost_usd, self.stop_reason = usage.cost_usd, reply.stop_reason
        self.request_id = reply.request_id and mask_secrets(reply.request_id)
        # Reasoning that was not streamed took place before the first chunk.
        streamed = self.output_tokens - (0 if watch.thought else usage.reasoning_tokens or 0)
        if streamed > 1 and chunks and chunks[-1] > chunks[0]:
            self.tpot_ms = (chunks[-1] - chunks[0]) * 1000 / (streamed - 1)
        if not (self.output_tokens or reply.embeddings):
            self.error, self.message = EmptyAnswerError.code, "the reply held no output, and counted no token"

    def fail(self, error: BaseException) -> None:
        reason, status = Reason.of(error), error.status if isinstance(error, ProviderError) else None
        self.error = f"{reason.code} ({status})" if status and status >= 300 else reason.code
        self.message = reason.message
        if isinstance(error, ProviderError | LoopError) and error.usage is not None:
            self.cost_usd = error.usage.cost_usd


def _output(reply: Reply) -> str:
    calls = (call.function.name + call.function.arguments for call in reply.message.tool_calls)
    return "".join((reply.message.thinking or "", reply.text, *calls))


class Target(Resource):
    """A model's bare endpoints, priced but neither retried nor paced. Several URLs or keys take requests in turn.

    `prompt_seconds` is how long its prompts took of late, and `answered` whether any request has succeeded.
    """

    def __init__(self, name: str | None, model: str | Model, options: TargetOptions) -> None:
        stack = get_model(model, **_given(options, ModelOptions.__struct_fields__))
        assert isinstance(stack, RetryingModel)
        self._stack = stack
        self.name = name or stack.name
        self.parameters = options.request_parameters()
        self.streams = options.stream
        self.metrics = ServerMetrics(options.server_metrics) if options.server_metrics else None
        self.prompt_seconds: float | None = None
        self.answered = self.is_priced = False
        self.description = {
            "model": stack.name,
            "urls": [each.url for each in stack.endpoints if each.url is not None],
            "parameters": hide_credentials(self.parameters),
        }

    async def open(self, stack: AsyncExitStack) -> None:
        await stack.enter_async_context(self._stack)
        if self.metrics is not None:
            await stack.enter_async_context(self.metrics)
        # Looked up now, since loading the price list beside a request would delay its chunks.
        price = await asyncio.to_thread(lambda: self._stack.price)
        self.is_priced = price is not None
        self.routes = cycle([Metered(endpoint, price) for endpoint in self._stack.endpoints])


class TimedModel:
    """The model that one prompt talks to. It keeps each call's sample, and its chunks' times.

    `error` is what ended the prompt, if it failed.
    """

    def __init__(self, target: Target, meter: Meter, origin: float) -> None:
        self.meter = meter
        self.calls: list[tuple[Sample, list[float]]] = []
        self.error: BaseException | None = None
        self.began = self.ended = perf_counter()
        self._target, self._origin = target, origin

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        target = self._target
        stream = target.streams and not request.embed
        if target.parameters or request.stream != stream:
            request = replace(request, parameters={**request.parameters, **target.parameters}, stream=stream)
        watch = Stopwatch(listen)
        try:
            reply = await self._deliver(request, watch)
        except (BudgetError, ConfigError):
            raise  # nothing was sent
        except Exception as error:
            self._sample(watch).fail(error)
            raise
        self._sample(watch).succeed(watch, request, reply)
        target.answered = True
        return reply

    def fail(self, error: BaseException) -> None:
        """If a tool or a check failed, so does the last request, or one that stands for those never made."""
        self.error = error
        if isinstance(error, BudgetError | ConfigError):
            return
        if not self.calls:
            self.calls.append((Sample(sent_s=self.began - self._origin), []))
        if (last := self.calls[-1][0]).error is None:
            last.fail(error)

    def end(self) -> None:
        self.ended = perf_counter()

    async def _deliver(self, request: Request, watch: Stopwatch) -> Reply:
        """A request that met a closed connection never reached the server, so it is sent again."""
        route, meter = next(self._target.routes), current_meter.get() or self.meter
        while True:
            try:
                return await route.complete(request, watch, meter)
            except ProviderError as error:
                if error.code != "stale_connection" or watch.reconnects == _MOST_RECONNECTS:
                    raise
                watch.retried(error, 0.0)

    def _sample(self, watch: Stopwatch) -> Sample:
        sample = Sample.timed(watch, self._origin)
        self.calls.append((sample, watch.chunks))
        return sample


def make_targets(model: str | Model | None, options: TargetOptions, fallback: Model | None) -> list[Target]:
    """The named endpoints, or else the one model. `fallback` is the pipeline's own."""
    model = model or options.model
    if not options.endpoints:
        if (chosen := model or fallback) is None:
            raise ConfigError("name what to measure with --model, or several endpoints with --endpoint")
        return [Target(None, chosen, options)]
    shared: dict[str, Any] = asdict(options) | {"endpoints": {}}
    if credentials := _given(options, _CREDENTIALS):
        raise ConfigError(f"{min(credentials)} would go to every endpoint: give it inside each one that needs it")
    return [_named(name, {"model": model} | own, shared) for name, own in options.endpoints.items()]


def _named(name: str, own: dict[str, Any], shared: dict[str, Any]) -> Target:
    try:
        if (model := own.pop("model")) is None:
            raise ConfigError("it needs a model")
        options = TargetOptions.parse(shared | own)
        return Target(name, model, replace(options, parameters=shared["parameters"] | options.parameters))
    except ConfigError as error:
        raise ConfigError(f"the endpoint {name!r}: {error}") from None


def _given(options: TargetOptions, names: Iterable[str]) -> dict[str, Any]:
    """Those of `names` that are not at their defaults."""
    return {name: getattr(options, name) for name in names if getattr(options, name) != getattr(_DEFAULTS, name)}
