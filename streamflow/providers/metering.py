"""Prices each attempt, reports it to the row's meter, and keeps it inside the job's budget."""

import asyncio
import sys
from collections.abc import Awaitable
from contextlib import AbstractContextManager, nullcontext

from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.flow import ConcurrencyLimiter
from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.usage import Account, Meter, Usage, current_meter
from streamflow.providers.base import Endpoint
from streamflow.providers.prices import Listing, Price, listing, may_be_listed
from streamflow.wire.errors import may_be_billed

# OpenRouter's providers each have a price of their own. Under a budget it may use those up to this many times ours.
_ROUTING_MARGIN = 2
# Some providers bill past the output cap. Until replies have shown what this one bills, little of a budget is at stake.
_FIRST_STAKE = 1 / 16


class Metered:
    """One endpoint's attempts. With no `price`, a thread looks up the list price while the first is in flight."""

    def __init__(self, endpoint: Endpoint, price: Price | None) -> None:
        self._endpoint = endpoint
        self._price = price
        self._unresolved = price is None and may_be_listed(endpoint)
        self._reports_cost = endpoint.vendor == "openrouter"
        self._wraps_user_code = endpoint.runs_user_code
        self._overrun = 0.0  # the most by which an attempt has cost more than its worst was thought to be
        self._at_stake: ConcurrencyLimiter | None = None
        self._lookup: asyncio.Future[Listing] | None = None

    def complete(self, request: Request, listen: Listener | None, meter: Meter | None) -> Awaitable[Reply]:
        if meter is not None and meter.account is not None and meter.account.remaining is not None:
            return self._budgeted(request, listen, meter, meter.account)
        return self._recorded(request, listen, meter)

    async def _recorded(self, request: Request, listen: Listener | None, meter: Meter | None) -> Reply:
        if self._unresolved and not self._reports_cost:
            self._look_up()
        try:
            if self._wraps_user_code and meter is not None:
                # The user's model may call models that meter themselves, and their usage must count only once.
                inner = _Nested(meter)
                binding = current_meter.set(inner)
                try:
                    reply = await self._endpoint.complete(request, listen)
                finally:
                    current_meter.reset(binding)
                    meter = None if inner.heard else meter
            else:
                reply = await self._endpoint.complete(request, listen)
        except ProviderError as error:
            if error.usage is not None:
                if self._unresolved:
                    await self._resolve()
                error.usage = self._priced(error.usage)
                if meter is not None:
                    meter.record(error.usage, self._endpoint.name)
            raise
        if (usage := reply.usage) is not None:
            if usage.cost_usd is None:
                if self._unresolved:
                    await self._resolve()
                if self._price is not None:
                    usage = self._priced(usage)
                    reply = replace(reply, usage=usage)
            if meter is not None:
                meter.record(usage, self._endpoint.name)
        return reply

    async def _budgeted(self, request: Request, listen: Listener | None, meter: Meter, account: Account) -> Reply:
        if self._unresolved:
            await self._resolve()
        if self._price is None:
            raise unpriced(self._endpoint.name)
        worst = self._price.worst(request)
        if self._reports_cost:
            request, worst = _with_max_price(request, self._price), worst * _ROUTING_MARGIN
        if self._at_stake is None:
            stake = (account.remaining or 0.0) * _FIRST_STAKE
            self._at_stake = ConcurrencyLimiter(int(min(max(1, stake / worst), sys.maxsize)) if worst else sys.maxsize)
        if not self._at_stake.try_acquire():
            with abortable(meter):
                await self._at_stake.acquire()
        try:
            reply = await self._reserved(request, listen, meter, account, worst)
        finally:
            self._at_stake.release()
        self._at_stake.resize(self._at_stake.limit + 1)  # which doubles it with each round of replies
        return reply

    async def _reserved(
        self, request: Request, listen: Listener | None, meter: Meter, account: Account, worst: float
    ) -> Reply:
        spent = reserved = worst + self._overrun
        await account.reserve(reserved)
        try:
            reply = await self._recorded(request, listen, meter)
            if reply.usage is not None and reply.usage.cost_usd is not None:
                spent = reply.usage.cost_usd
            return reply
        except ProviderError as error:
            if not may_be_billed(error):
                spent = 0.0
            # What a reply reported before it broke off is a floor, since the model may have gone on.
            spent = max(spent, (error.usage and error.usage.cost_usd) or 0.0)
            raise
        finally:
            account.settle(reserved, spent)
            if spent > reserved:
                self._overrun = max(self._overrun, spent - worst)

    def _priced(self, usage: Usage) -> Usage:
        if usage.cost_usd is not None or self._price is None:
            return usage
        return replace(usage, cost_usd=self._price.cost(usage))

    def _look_up(self) -> asyncio.Future[Listing]:
        if self._lookup is None:
            self._lookup = asyncio.get_running_loop().run_in_executor(None, listing, self._endpoint)
        return self._lookup

    async def _resolve(self) -> None:
        self._price = (await asyncio.shield(self._look_up())).price
        self._unresolved = False


class _Nested(Meter):
    """Passes usage on to the row's meter, and remembers that it did."""

    __slots__ = ("_outer", "heard")

    def __init__(self, outer: Meter) -> None:
        super().__init__(outer.account)
        self.usage = outer.usage
        self.heard = False
        self._outer = outer

    def record_replayed(self, usage: Usage, model: str = "") -> None:
        self._outer.record_replayed(usage, model)
        self.usage, self.heard = self._outer.usage, True


def abortable(meter: Meter | None) -> AbstractContextManager[None, None]:
    """A scope for a wait. A row that has paid for nothing stops waiting when its job drains."""
    if meter is None or meter.account is None or meter.usage is not None:
        return nullcontext()
    return meter.account.draining.scope()


def unpriced(model: str) -> ConfigError:
    return ConfigError(
        f"a budget needs the price of {model}, which is not known: give --price IN,OUT in USD a million tokens"
    )


def _with_max_price(request: Request, price: Price) -> Request:
    if not isinstance(given := request.parameters.get("provider") or {}, dict):
        raise ConfigError("the parameter provider must be a JSON object")
    most = {"prompt": f"{price.input * _ROUTING_MARGIN:f}", "completion": f"{price.output * _ROUTING_MARGIN:f}"}
    return replace(request, parameters={**request.parameters, "provider": {"max_price": most} | given})
