"""Endpoints that make one attempt each, as one model that retries, keeps pace and counts the cost."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from msgspec import Struct

from streamflow.errors import ConfigError
from streamflow.llm import tracing
from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Listener, Load, ManagedModel, Reply, Request
from streamflow.llm.replay import current_calls
from streamflow.llm.saved_calls import BatchResult, model_version
from streamflow.llm.usage import current_meter
from streamflow.providers.base import Endpoint
from streamflow.providers.options import ModelOptions
from streamflow.providers.pacing.limiter import EndpointLimiter
from streamflow.providers.pacing.load_balancer import LoadBalancer
from streamflow.providers.prices import Price, listing
from streamflow.providers.retry import RetryState


class Ending(Struct, frozen=True, gc=False):
    """How a reply was asked for, how it ended and who served it, under the names that a record's metadata has."""

    text: str
    stop_reason: str
    served_model: str | None
    provider: str | None
    request_id: str | None
    parameters: Mapping[str, Any]


current_endings: ContextVar[list[Ending] | None] = ContextVar("current_endings", default=None)
"""A list that gets each reply's ending, for a row whose own code builds its record and might drop that."""


class RetryingModel(ManagedModel):
    """Each attempt passes the load balancer, then one endpoint's limiter. What it learns lasts while it is open.

    Reading `price` or `context_window` may block once, to import the price list.
    """

    _balancer: LoadBalancer | None = None
    _final_load = Load()

    def __init__(self, name: str, endpoints: Sequence[Endpoint], options: ModelOptions) -> None:
        self.name = name
        self.endpoints = tuple(endpoints)
        self.options = options
        self.runs_user_code = self.endpoints[0].runs_user_code
        self._given_price = None if options.price is None else Price.parse(options.price)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_balancer": None}

    @cached_property
    def identity(self) -> dict[str, Any]:
        endpoint, options = self.endpoints[0], self.options
        parameters: dict[str, Any] = {"api": options.api} if options.api else {}
        if not options.replay_reasoning:
            parameters["replay_reasoning"] = False
        known = {"name": self.name, "routing": dict(endpoint.routing), "parameters": parameters}
        return {name: value for name, value in known.items() if value}

    @cached_property
    def version(self) -> bytes:
        return model_version(self.identity)

    @property
    def price(self) -> Price | None:
        """The user's price, or else the list price, if it is known."""
        return self._given_price or next(filter(None, (listing(each).price for each in self.endpoints)), None)

    @property
    def limiters(self) -> Sequence[EndpointLimiter]:
        """One for each endpoint, while it is open."""
        return () if self._balancer is None else self._balancer.limiters

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        windows = (each.context_window or listing(each).context_window for each in self.endpoints)
        return self.options.context_window or min(filter(None, windows), default=None)

    async def open(self, stack: AsyncExitStack) -> None:
        for endpoint in self.endpoints:
            await stack.enter_async_context(endpoint)
        self._balancer = LoadBalancer(self.endpoints, self.options, self._given_price)
        stack.callback(self._close)
        for limiter in self._balancer.limiters:
            stack.push_async_callback(limiter.breaker.close)

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        """Answer `request`: from the saved calls of the row that asks, if they hold it, or else as `buy` does."""
        calls = current_calls.get()
        work = self.buy(request, listen) if calls is None else calls.complete(self, request, listen)
        if tracing.tracer is not None:
            answers = "text_completion" if self.options.api == "completions" else "chat"
            operation = "embeddings" if request.embed else answers
            work = tracing.tracer.model_call(self.name, operation, self.endpoints[0].url, request, work)
        reply = await work
        if (endings := current_endings.get()) is not None:
            served = reply.model, reply.provider, reply.request_id
            endings.append(Ending(reply.text, reply.stop_reason, *served, request.parameters))
        return reply

    async def read(self, result: BatchResult, request: Request) -> Reply:
        from streamflow.providers.batches import read_result

        return await read_result(self.endpoints[0], result, request)

    async def buy(self, request: Request, listen: Listener | None) -> Reply:
        """Answer `request`, with as many attempts as it takes and is allowed. Cancelling it ends any wait at once."""
        if (balancer := self._balancer) is None:
            raise ConfigError(f"{self.name} is not open: call it inside `async with model:`")
        meter = current_meter.get()
        if meter is not None and meter.wait_for_turn is not None:
            await meter.wait_for_turn(meter)
        account, now = None if meter is None else meter.account, balancer.clock()
        limiter, slots = balancer.free(request, account, now), balancer.slots(account)
        if limiter is None or (slots is not None and not slots.try_acquire()):
            return await RetryState(balancer, request, listen, meter, now).finish()
        try:
            return await limiter.complete(request, listen, meter)
        except ProviderError as error:
            failure = error
        finally:
            if slots is not None:
                slots.release()
        call = RetryState(balancer, request, listen, meter, now)
        await call.recover(limiter, failure)
        return await call.finish()

    def load(self) -> Load:
        return self._final_load if self._balancer is None else self._balancer.load()

    def preview(self, request: Request) -> Any:
        return self.endpoints[0].preview(request)

    def _close(self) -> None:
        self._final_load, self._balancer = self.load(), None
