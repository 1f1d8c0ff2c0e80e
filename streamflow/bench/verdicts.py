"""Whether a run's figures can be trusted, in sentences."""

from collections.abc import Iterator

from streamflow.bench.monitor import Monitor
from streamflow.bench.report import Client, Figures, Run
from streamflow.datasets.page import number

# The client sets a figure once it may account for this share of it.
_SHARE = 0.1
# A reply waits behind the others that the loop has found, and is found only after the loop has come round.
_WAITS = 3
# Timers on an idle machine are this late, and at their worst this late.
_USUAL_MS, _RARE_MS = 2.0, 20.0
_SATURATED = 0.9
_ADVICE = "lower the load, or give the client a core of its own"


def check_client(monitor: Monitor, figures: dict[str, Figures], delay: Figures, peak: int, cap: int) -> Client:
    lag = Figures.of(monitor.lag_ms)
    first = figures["ttft_ms"] if figures["ttft_ms"].count else figures["latency_ms"]
    reasons = []
    core = f"using {monitor.cpu:.0%} of a core"
    if _matters(lag.mean, first.p50, 0 if monitor.cpu > _SATURATED else _USUAL_MS, _WAITS):
        reasons.append(
            f"its event loop ran {number(lag.mean)} ms late on average, {core}, "
            f"against a median TTFT of {number(first.p50)} ms; {_ADVICE}"
        )
    elif _matters(lag.p99, first.p99, _RARE_MS, 0.5):
        reasons.append(
            f"its event loop stalled for {number(lag.p99)} ms at p99, {core}, "
            f"against a p99 TTFT of {number(first.p99)} ms, so the high percentiles are its own; {_ADVICE}"
        )
    if _matters(delay.p90, first.p90, _RARE_MS, 1):
        cause = f"--max-concurrency held it to {cap} in flight" if peak >= cap else "it could not keep the rate"
        reasons.append(
            f"a tenth of the requests left over {number(delay.p90)} ms late, because {cause}; "
            "the scheduled figures include that wait"
        )
    if monitor.held_by_budget:
        reasons.append("requests waited for room in the budget, so the load was less than asked; raise --budget")
    return Client(bool(reasons), reasons, round(monitor.cpu, 3), lag, delay, peak)


def warnings_for(run: Run, tokens_asked: int | None) -> Iterator[str]:
    """What else a reader must know about `run`."""
    succeeded, written, lag = run.latency_ms.count, run.output_tokens.mean or 0, run.client.loop_lag_ms.mean
    if not run.complete:
        yield "this run was cut short"
    if run.failed:
        yield f"{run.failed:,} of {run.requests:,} requests failed, and the percentiles cover only the others"
    if run.estimated_requests:
        yield (
            f"the server reported no token counts for {run.estimated_requests:,} of {succeeded:,} requests, "
            "so their tokens, TPOT and token rates are estimates, at four bytes a token"
        )
    if succeeded and tokens_asked and written < 0.9 * tokens_asked:
        yield (
            f"replies averaged {number(written)} of the {tokens_asked:,} tokens asked for; "
            "vLLM, SGLang and llama.cpp write them all with --param ignore_eos=true"
        )
    if written > 1 and not run.tpot_ms.count:
        yield "each reply came in one piece, so TTFT is the whole latency and there is no TPOT"
    elif run.gap_ms.count and (chunks := 1 + run.gap_ms.count / succeeded) < min(written / 2, 10):
        yield f"replies came in about {number(chunks)} large chunks, so TPOT may be {1 / chunks:.0%} too low"
    if _matters(lag, run.gap_ms.mean, _USUAL_MS, 0.4) and not run.client.limited:
        yield f"the client's event loop ran {number(lag)} ms late on average, which blurs the gaps between chunks"
    if run.complete and run.concurrency and (most := min(run.client.peak_in_flight, run.requests)) < run.concurrency:
        yield f"at most {most:,} measured requests were in flight; raise --requests to reach this load"


def _matters(own_ms: float | None, figure_ms: float | None, floor_ms: float, weight: float) -> bool:
    return own_ms is not None and figure_ms is not None and own_ms > floor_ms and own_ms * weight > _SHARE * figure_ms
