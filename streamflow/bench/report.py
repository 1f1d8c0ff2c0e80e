"""What a benchmark finds. Encoded as JSON, these are its files. What is not known is None, never zero."""

import math
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from streamflow.reporting.histogram import Distribution, Histogram

_Z95 = 1.96

Interval = tuple[float, float]

FORMULAS = {
    "ttft_ms": "first chunk of any output (reasoning, text or tool call) - sent",
    "first_answer_ms": "first chunk that is not reasoning - sent",
    "tpot_ms": "(last chunk - first chunk) / (output tokens - 1), less any reasoning tokens that were not streamed",
    "gap_ms": "each chunk - the chunk before it, pooled over all requests",
    "latency_ms": "last chunk - sent",
    "scheduled_ttft_ms": "first chunk of any output - the time that the request was due (rates only)",
    "scheduled_latency_ms": "last chunk - the time that the request was due (rates only)",
    "conversation_ms": "end of a prompt's last reply - its start, tools included (follow-ups and pipelines only)",
    "seconds": "for each round of n requests, n * pace, and at least the sum of their times / most in flight; "
    "pace is (last end - first end) / (n - 1), or (last start - first start) / min(k, n - 1) if that is less "
    "and k, the requests that ended between those starts, is n / 2 or more",
    "requests_per_s": "successful requests / seconds",
    "output_tokens_per_s": "output tokens of successful requests, reasoning included / seconds",
    "total_tokens_per_s": "input and output tokens of successful requests / seconds",
    "goodput_per_s": "successful requests within every time limit of the SLO / seconds",
    "error_rate": "failed requests / requests",
    "percentiles": "nearest rank among successful requests, within 0.2%; an SLO ranks failures as the slowest",
    "ci95": "for a percentile p of n values, those at the ranks n * p ± 1.96 * sqrt(n * p * (1 - p)); "
    "for throughput, Student's t over the rounds",
    "loop_lag_ms": "how late the client's own timer fires, sampled every 10 ms",
    "send_delay_ms": "sent - the time that the request was due (rates only)",
    "cpu": "processor time of the client's event loop / time passed",
}


class Figures(Distribution, frozen=True):
    """A distribution in which `ci95` bounds p50, p90 and p99, where there are enough values to."""

    ci95: dict[str, Interval | None] = {}  # noqa: RUF012 (msgspec copies it)

    @classmethod
    def of(cls, values: Histogram) -> Self:
        intervals = {f"p{percent}": _interval(values, percent / 100) for percent in (50, 90, 99)}
        return replace(super().of(values), ci95=intervals)


class ObjectiveResult(Struct, frozen=True):
    """One objective at one load. `value` is None if nothing was measured, or the percentile falls among failures."""

    objective: str
    value: float | None
    met: bool


class Client(Struct, frozen=True):
    """The benchmark's check on itself. If `limited`, the client and not the server set a figure: see `reasons`."""

    limited: bool
    reasons: list[str]
    cpu: float
    loop_lag_ms: Figures
    send_delay_ms: Figures
    peak_in_flight: int


class ErrorCount(Struct):
    """How often one kind of error came, and the first one's message."""

    count: int
    example: str


class Run(Struct, frozen=True, kw_only=True):
    """One endpoint at one load, without its warm-up. `FORMULAS` defines the figures.

    It is not `complete` if the benchmark stopped during it.
    """

    name: str
    concurrency: int | None
    rate: float | None
    complete: bool
    rounds: int
    seconds: float
    requests: int
    failed: int
    error_rate: float | None
    errors: dict[str, ErrorCount]
    ttft_ms: Figures
    first_answer_ms: Figures
    tpot_ms: Figures
    gap_ms: Figures
    latency_ms: Figures
    scheduled_ttft_ms: Figures
    scheduled_latency_ms: Figures
    conversation_ms: Figures
    input_tokens: Figures
    output_tokens: Figures
    estimated_requests: int
    cached_tokens: int | None
    reasoning_tokens: int | None
    cost_usd: float | None
    requests_per_s: float | None
    output_tokens_per_s: float | None
    output_tokens_per_s_ci95: Interval | None
    total_tokens_per_s: float | None
    goodput_per_s: float | None
    slo: list[ObjectiveResult]
    slo_met: bool | None
    client: Client
    warnings: list[str]

    @property
    def level(self) -> float:
        return self.rate or self.concurrency or 0

    @property
    def load(self) -> str:
        """The load in words."""
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency} at once"


class Report(Struct, frozen=True, kw_only=True):
    """`runs` are by endpoint and then by load. `stopped` says why the benchmark ended early, if it did.

    `highest_load` is, for each endpoint, the highest that met the SLO with none below it missing. `passed` is whether
    it ran to its end, every run had a success, and every run met the SLO; in a sweep, some run of each endpoint.
    `cost_usd` includes the warm-up.
    """

    schema_version: int = 1
    created_at: str
    passed: bool
    stopped: str | None
    highest_load: dict[str, float | None]
    cost_usd: float | None
    runs: list[Run]
    endpoints: dict[str, dict[str, Any]]
    settings: dict[str, Any]
    formulas: dict[str, str]


def _interval(values: Histogram, share: float) -> Interval | None:
    count = values.count
    margin = _Z95 * math.sqrt(count * share * (1 - share))
    low, high = math.floor(count * share - margin), math.ceil(count * share + margin) + 1
    if low < 1 or high > count:
        return None
    return round(values.percentile(100 * low / count), 6), round(values.percentile(100 * high / count), 6)
