"""Watches the client's event loop and the server's metrics, and says whether a run's figures can be trusted."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from time import perf_counter, thread_time

from streamflow.bench.report import Client, Figures, Run
from streamflow.errors import ConfigError, MissingExtraError
from streamflow.flow.tasks import background
from streamflow.jobs.budget import BudgetAccount
from streamflow.llm.errors import ProviderError
from streamflow.llm.resource import Resource
from streamflow.masking import mask
from streamflow.providers.http.transport import HTTPTarget, Response
from streamflow.reporting.histogram import Histogram, Thinned
from streamflow.reporting.page import number

_INTERVAL, _SCRAPE_INTERVAL, _SCRAPE_TIMEOUT = 0.01, 0.5, 10
# Timers on an idle machine are usually this late, and at their worst this late.
_USUAL_MS, _RARE_MS = 2.0, 20.0
_SATURATED = 0.9  # of a core
_ADVICE = "lower the load, or give the client a core of its own"

# What vLLM, SGLang and llama.cpp call them.
_GAUGES = {
    "queued": ("vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred"),
    "running": ("vllm:num_requests_running", "sglang:num_running_reqs", "llamacpp:requests_processing"),
    "cache_percent": (
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
        "sglang:token_usage",
        "llamacpp:kv_cache_usage_ratio",
    ),
}
_GAUGE_NAMES = tuple(name for names in _GAUGES.values() for name in names)


class ServerMetrics(Resource):
    """A server's Prometheus endpoint. It is read once on opening, so that a wrong URL is found at the start."""

    def __init__(self, url: str) -> None:
        from streamflow.providers.http.session import SessionTransport

        try:
            from prometheus_client.parser import text_string_to_metric_families
        except ImportError:
            raise MissingExtraError("--server-metrics", "metrics") from None
        if not url.startswith(("http://", "https://")):
            raise ConfigError("--server-metrics takes a URL, such as http://localhost:8000/metrics")
        try:
            self._target = HTTPTarget("GET", url, {}, mask(url))
        except ValueError as error:
            raise ConfigError(f"--server-metrics: {error}") from None
        self._transport, self._parse = SessionTransport(), text_string_to_metric_families

    async def open(self, stack: AsyncExitStack) -> None:
        await stack.enter_async_context(self._transport)
        try:
            await self.read()
        except ProviderError as error:
            advice = "llama.cpp needs --metrics, and SGLang --enable-metrics"
            raise ConfigError(f"--server-metrics: {error}; {advice}") from None

    async def read(self) -> dict[str, float]:
        """The gauges that it has. Over several engines, requests are summed and the fullest cache counts."""
        response, label = Response(), self._target.label
        try:
            async with asyncio.timeout(_SCRAPE_TIMEOUT):
                await self._transport.send(self._target, b"", response)
            # Parsing the thousands of other lines would stall the loop.
            lines = [line for line in response.body().decode().splitlines() if line.startswith(_GAUGE_NAMES)]
            samples = [sample for family in self._parse("\n".join(lines)) for sample in family.samples]
        except (TimeoutError, ValueError) as error:
            raise ProviderError(f"{label} could not be read: {str(error) or 'it timed out'}") from None
        found = {}
        for gauge, names in _GAUGES.items():
            if values := [each.value for each in samples if each.name in names and math.isfinite(each.value)]:
                found[gauge] = 100 * max(values) if gauge == "cache_percent" else sum(values)
        if not found:
            raise ProviderError(f"{label} answered {response.status}, with no gauge of vLLM, SGLang or llama.cpp")
        return found


class Monitor:
    """Covers the measured parts of one run. Each point of `timeline` is a time, the prompts in flight and the lag.

    `gauges` are the server's, by name, and `readings` the same with their times.
    """

    def __init__(self, origin: float, budget: BudgetAccount) -> None:
        self.lag_ms = Histogram()
        self.timeline = Thinned[tuple[float, int, float]]()
        self.gauges: dict[str, Histogram] = {}
        self.readings = Thinned[tuple[float, dict[str, float]]]()
        self.in_flight = self.missed_readings = 0
        self.held_by_budget = False
        self._origin, self._budget = origin, budget
        self._busy = self._passed = 0.0

    @property
    def cpu(self) -> float:
        return min(self._busy / self._passed, 1.0) if self._passed else 0.0

    @asynccontextmanager
    async def watching(self, metrics: ServerMetrics | None) -> AsyncIterator[None]:
        began, busy = perf_counter(), thread_time()
        self._wait(began)
        try:
            async with background(self._follow(metrics), "streamflow server metrics"):
                yield
        finally:
            self._timer.cancel()
            self._note_lag(perf_counter())
            self._busy += thread_time() - busy
            self._passed += perf_counter() - began

    async def _follow(self, metrics: ServerMetrics | None) -> None:
        """Read the server's metrics until cancelled."""
        while metrics is not None:
            try:
                reading = await metrics.read()
            except ProviderError:
                self.missed_readings += 1
            else:
                self.readings.add((perf_counter() - self._origin, reading))
                for name, value in reading.items():
                    self.gauges.setdefault(name, Histogram()).add(value)
            await asyncio.sleep(_SCRAPE_INTERVAL)

    def _wait(self, now: float) -> None:
        self._due = now + _INTERVAL
        self._timer = asyncio.get_running_loop().call_later(_INTERVAL, self._tick)

    def _tick(self) -> None:
        now = perf_counter()
        self._note_lag(now)
        self.timeline.add((now - self._origin, self.in_flight, max(now - self._due, 0.0) * 1000))
        self.held_by_budget = self.held_by_budget or self._budget.waiting > 0
        self._wait(now)

    def _note_lag(self, now: float) -> None:
        # The ticks that a long stall swallowed count too, or it would weigh no more than a short one.
        lag = now - self._due
        while lag >= 0:
            self.lag_ms.add(lag * 1000)
            lag -= _INTERVAL


def check_client(monitor: Monitor, figures: dict[str, Figures], delay: Figures, peak: int, cap: int) -> Client:
    """`delay` is how late requests were sent, `peak` the most in flight, and `cap` the limit on that."""
    lag = Figures.of(monitor.lag_ms)
    first = figures["ttft_ms"] if figures["ttft_ms"].count else figures["latency_ms"]
    reasons = []
    figure = "TTFT" if figures["ttft_ms"].count else "latency"
    core = f"using {monitor.cpu:.0%} of a core"
    # A request waits for the loop about three times, so this lag may account for a tenth of its TTFT.
    if _exceeds(lag.mean, 0 if monitor.cpu > _SATURATED else _USUAL_MS, share=0.1 / 3, of=first.p50):
        reasons.append(
            f"its event loop ran {number(lag.mean)} ms late on average, {core}, "
            f"against a median {figure} of {number(first.p50)} ms; {_ADVICE}"
        )
    elif _exceeds(lag.p99, _RARE_MS, share=0.2, of=first.p99):
        reasons.append(
            f"its event loop stalled for {number(lag.p99)} ms at p99, {core}, "
            f"against a p99 {figure} of {number(first.p99)} ms, so the high percentiles are its own; {_ADVICE}"
        )
    if _exceeds(delay.p90, _RARE_MS, share=0.1, of=first.p90):
        cause = f"--max-concurrency held it to {cap} in flight" if peak >= cap else "it could not keep the rate"
        reasons.append(
            f"a tenth of the requests left over {number(delay.p90)} ms late, because {cause}; "
            "the scheduled figures include that wait"
        )
    if monitor.held_by_budget:
        reasons.append("requests waited for room in the budget, so the load was less than asked; raise --budget")
    return Client(bool(reasons), reasons, round(monitor.cpu, 3), lag, delay, peak)


def warnings_for(run: Run, monitor: Monitor, tokens_asked: float | None) -> Iterator[str]:
    """What else a reader must know about `run`. `tokens_asked` is the mean length set for replies."""
    succeeded, written, lag = run.latency_ms.count, run.output_tokens.mean or 0, run.client.loop_lag_ms.mean
    if not run.complete:
        yield "this run was cut short"
    if run.failed:
        yield f"{run.failed:,} of {run.requests:,} requests failed, and the percentiles cover only the others"
    if run.reconnects:
        yield f"{run.reconnects:,} requests met a connection that the server had closed, and were sent again"
    if run.queue_growth and not run.slo:
        yield f"the queue grew by {number(run.queue_growth * 1000)} ms a second, so this load cannot be sustained"
    if monitor.missed_readings:
        yield f"{monitor.missed_readings:,} readings of the server's metrics failed"
    if run.estimated_requests:
        yield (
            f"the server reported no token counts for {run.estimated_requests:,} of {succeeded:,} requests, "
            "so their tokens, TPOT and token rates are estimates, at four bytes a token"
        )
    if succeeded and tokens_asked and written < 0.9 * tokens_asked:
        yield (
            f"replies averaged {number(written)} of the {number(tokens_asked)} tokens asked for; "
            "vLLM, SGLang and llama.cpp write them all with --param ignore_eos=true"
        )
    if written > 1 and run.ttft_ms.count and not run.tpot_ms.count:
        yield "each reply came in one piece, so TTFT is the whole latency and there is no TPOT"
    elif run.gap_ms.count and (chunks := 1 + run.gap_ms.count / succeeded) < min(written / 2, 10):
        yield f"replies came in about {number(chunks)} large chunks, so TPOT may be {1 / chunks:.0%} too low"
    if _exceeds(lag, _USUAL_MS, share=0.25, of=run.gap_ms.mean) and not run.client.limited:
        yield f"the client's event loop ran {number(lag)} ms late on average, which blurs the gaps between chunks"
    if run.complete and run.concurrency and (most := min(run.client.peak_in_flight, run.requests)) < run.concurrency:
        yield f"at most {most:,} measured requests were in flight; raise --requests to reach this load"


def _exceeds(delay_ms: float | None, floor_ms: float, *, share: float, of: float | None) -> bool:
    """Whether a delay in the client is over both a floor and a share of a figure."""
    return delay_ms is not None and of is not None and delay_ms > max(floor_ms, share * of)
