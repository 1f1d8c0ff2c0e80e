"""What model calls used, and the meter that adds it up for the row that made them."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Protocol

from msgspec import Struct

from streamflow.flow import CancelToken


class Usage(Struct, frozen=True, omit_defaults=True, gc=False):
    """Token counts and cost. What is unknown is None, never zero.

    `prompt_tokens` includes the cached and cache-write tokens, and `completion_tokens` the reasoning tokens.
    `web_searches` are those that the vendor ran itself, and charges for.
    """

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    web_searches: int | None = None

    def __add__(self, other: "Usage | None") -> "Usage":
        if other is None:
            return self
        # Written out, since every reply is added to its job's total, and a loop over the fields is slower.
        return Usage(
            self.prompt_tokens if (n := other.prompt_tokens) is None else n + (self.prompt_tokens or 0),
            self.completion_tokens if (n := other.completion_tokens) is None else n + (self.completion_tokens or 0),
            self.total_tokens if (n := other.total_tokens) is None else n + (self.total_tokens or 0),
            self.cached_tokens if (n := other.cached_tokens) is None else n + (self.cached_tokens or 0),
            self.cache_write_tokens if (n := other.cache_write_tokens) is None else n + (self.cache_write_tokens or 0),
            self.reasoning_tokens if (n := other.reasoning_tokens) is None else n + (self.reasoning_tokens or 0),
            self.cost_usd if (usd := other.cost_usd) is None else usd + (self.cost_usd or 0.0),
            self.web_searches if (n := other.web_searches) is None else n + (self.web_searches or 0),
        )


class Account(Protocol):
    """What a job tells the models that its rows call."""

    stall_timeout: float
    """Seconds that throttling or an outage may last, with no success, before the job stops."""

    concurrency: int | None
    """The most requests that each model may have in flight for this job, or None to leave that to the model."""

    draining: CancelToken
    """Cancelled when the job admits no more rows. A row that has paid for nothing stops waiting then."""

    @property
    def remaining(self) -> float | None:
        """USD left of the budget, or None with no budget, in which case nothing is reserved."""

    async def reserve(self, usd: float) -> None:
        """Return once `usd` is set aside and journalled. Raises `BudgetError` if it can never fit."""

    def settle(self, reserved: float, spent: float) -> None:
        """Release a reservation, of which the attempt cost `spent`."""

    def record(self, usage: Usage) -> None:
        """Count one attempt's usage toward the job's total."""


class Meter:
    """Hears of every attempt, on any model, made while it is the `current_meter`.

    A model awaits `wait_for_turn(meter)`, if there is one, before it takes up any of its limits for a call.
    """

    __slots__ = ("_by_model", "_model", "account", "usage", "wait_for_turn")

    def __init__(
        self, account: Account | None = None, wait_for_turn: "Callable[[Meter], Awaitable[None]] | None" = None
    ) -> None:
        self.account, self.wait_for_turn = account, wait_for_turn
        self.usage: Usage | None = None
        self._model = ""
        self._by_model: dict[str, Usage] | None = None  # made only when a second model is heard of

    @property
    def by_model(self) -> dict[str, Usage]:
        """`usage`, by the name of each model."""
        return self._by_model or ({} if self.usage is None else {self._model: self.usage})

    def has_others_than(self, model: str | None) -> bool:
        """Whether it has heard of any other model."""
        return self._by_model is not None or self._model != model

    def record(self, usage: Usage, model: str) -> None:
        self.record_replayed(usage, model)
        if self.account is not None:
            self.account.record(usage)

    def record_replayed(self, usage: Usage, model: str = "") -> None:
        """Count toward the row what the job has counted already."""
        if self.usage is None:
            self.usage, self._model = usage, model
            return
        if self._by_model is not None or model != self._model:
            by_model = self._by_model = self.by_model
            by_model[model] = usage + by_model.get(model)
        self.usage += usage

    def include(self, inner: "Meter") -> None:
        """Count what was heard by a meter on the same account, which stood in for this one."""
        for model, usage in inner.by_model.items():
            self.record_replayed(usage, model)


def money(usd: float) -> str:
    """A cost for people, with enough decimals that a small one does not read as nothing."""
    return f"${usd:,.{2 if usd >= 1 else 6 if 0 < usd < 0.001 else 4}f}"


current_meter: ContextVar[Meter | None] = ContextVar("current_meter", default=None)
