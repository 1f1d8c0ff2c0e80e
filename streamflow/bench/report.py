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
    "latency_ms": "last chunk - sent; for a reply that is not streamed, its end - sent",
    "scheduled_ttft_ms": "first chunk of any output - the time that the request was due (rates and traces)",
    "scheduled_latency_ms": "last chunk - the time that the request was due (rates and traces)",
    "conversation_ms": "end of a prompt's last reply - its start, tools included (follow-ups and pipelines only)",
    "seconds": "the steady window, from the start of the first measured request until sending stops, "
    "less any part in which a rate was still filling; "
    "if that is under 1.5 times the mean request, until the last one ends",
    "requests_per_s": "requests that succeeded within the window / seconds",
    "output_tokens_per_s": "their output tokens, reasoning included / seconds",
    "total_tokens_per_s": "their input and output tokens / seconds",
    "goodput_per_s": "requests_per_s * the share of successful requests within every time limit of the SLO",
    "queue_growth": "under a rate, the seconds by which the wait for the first chunk, and the writing of a mean reply, "
    "grew each second; each counts if over 0.02, three standard errors and 0.1 s in all, and writing if by half",
    "error_rate": "failed requests / requests",
    "percentiles": "nearest rank among successful requests, within 0.2%; an SLO ranks failures as the slowest",
    "ci95": "for a percentile p of n values, those at the ranks n * p ± 1.96 * sqrt(n * p * (1 - p)); "
    "for throughput, Student's t over four to eight slices of each window",
    "loop_lag_ms": "how late the client's own timer fires, sampled every 10 ms",
    "send_delay_ms": "sent - the time that the request was due (rates and traces)",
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
    """One objective at one load. `reason` says why it was not `met`, which is None if requests were too few to judge.

    `value` is None if nothing was measured, or the percentile falls among failures.
    """

    objective: str
    value: float | None
    met: bool | None
    reason: str | None = None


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


class Turn(Struct, frozen=True):
    """The successful requests that came at one place in their sessions, counted from 1."""

    turn: int
    ttft_ms: Figures
    latency_ms: Figures
    input_tokens: Figures
    cached_tokens: Figures


class Change(Struct, frozen=True):
    """One figure beside the baseline's. `ci95` bounds `new / old - 1`, where both have samples enough."""

    run: str
    figure: str
    old: float
    new: float
    ci95: Interval | None
    regressed: bool


class Run(Struct, frozen=True, kw_only=True):
    """One endpoint at one load, without its warm-up. `FORMULAS` defines the figures.

    It is not `complete` if the benchmark stopped during it. `speed` is that of a trace on its own clock. `reconnects`
    are requests that met a closed connection and were sent again. `server` is what its metrics said. `slo_met` is None
    with no SLO, or no verdict on it.
    """

    name: str
    concurrency: int | None
    rate: float | None
    speed: float | None = None
    complete: bool
    rounds: int
    seconds: float
    requests: int
    failed: int
    reconnects: int = 0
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
    requests_per_s_ci95: Interval | None = None
    output_tokens_per_s: float | None
    output_tokens_per_s_ci95: Interval | None
    total_tokens_per_s: float | None
    goodput_per_s: float | None
    queue_growth: float | None = None
    turns: list[Turn] = []
    server: dict[str, Figures] = {}
    slo: list[ObjectiveResult]
    slo_met: bool | None
    client: Client
    warnings: list[str]

    @property
    def level(self) -> float:
        return self.speed or self.rate or self.concurrency or 0

    @property
    def load(self) -> str:
        """The load in words."""
        if self.speed:
            return f"{self.speed:g}x speed"
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency} at once"

    @property
    def overloaded(self) -> bool:
        """Whether it missed an objective other than a floor on throughput, which more load may yet meet."""
        return any(each.met is False and "_per_s" not in each.objective for each in self.slo)


class Report(Struct, frozen=True, kw_only=True):
    """`runs` are by endpoint and then by load. `stopped` says why the benchmark ended early, if it did.

    `highest_load` is, for each endpoint, the highest that met the SLO with none below it overloaded. `passed` is
    whether it ran to its end, its `changes` could be judged and none regressed, every run had a success, and
    every run met the SLO; in a sweep, some run of each endpoint. `cost_usd` includes the warm-up.
    """

    schema_version: int = 1
    created_at: str
    passed: bool
    stopped: str | None
    highest_load: dict[str, float | None]
    cost_usd: float | None
    runs: list[Run]
    changes: list[Change] = []
    endpoints: dict[str, dict[str, Any]]
    settings: dict[str, Any]
    formulas: dict[str, str]

    def label(self, run: Run) -> str:
        """What tells `run` from the others."""
        return f"{run.name}, {run.load}" if len(self.endpoints) > 1 else run.load


def _interval(values: Histogram, share: float) -> Interval | None:
    count = values.count
    margin = _Z95 * math.sqrt(count * share * (1 - share))
    low, high = math.floor(count * share - margin), math.ceil(count * share + margin) + 1
    if low < 1 or high > count:
        return None
    return round(values.percentile(100 * low / count), 6), round(values.percentile(100 * high / count), 6)
