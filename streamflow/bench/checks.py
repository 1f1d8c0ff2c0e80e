"""Whether a run's figures can be trusted, in sentences."""

from collections.abc import Iterator

from streamflow.bench.monitor import Monitor
from streamflow.bench.report import Client, Figures, Run
from streamflow.reporting.page import number

# Timers on an idle machine are usually this late, and at their worst this late.
_USUAL_MS, _RARE_MS = 2.0, 20.0
_SATURATED = 0.9  # of a core
_ADVICE = "lower the load, or give the client a core of its own"


def check_client(monitor: Monitor, figures: dict[str, Figures], delay: Figures, peak: int, cap: int) -> Client:
    """`delay` is how late requests were sent, `peak` the most in flight, and `cap` the limit on that."""
    lag = Figures.of(monitor.lag_ms)
    first = figures["ttft_ms"] if figures["ttft_ms"].count else figures["latency_ms"]
    reasons = []
    core = f"using {monitor.cpu:.0%} of a core"
    # A request waits for the loop about three times, so this lag may account for a tenth of its TTFT.
    if _exceeds(lag.mean, 0 if monitor.cpu > _SATURATED else _USUAL_MS, share=0.1 / 3, of=first.p50):
        reasons.append(
            f"its event loop ran {number(lag.mean)} ms late on average, {core}, "
            f"against a median TTFT of {number(first.p50)} ms; {_ADVICE}"
        )
    elif _exceeds(lag.p99, _RARE_MS, share=0.2, of=first.p99):
        reasons.append(
            f"its event loop stalled for {number(lag.p99)} ms at p99, {core}, "
            f"against a p99 TTFT of {number(first.p99)} ms, so the high percentiles are its own; {_ADVICE}"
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
    if _exceeds(lag, _USUAL_MS, share=0.25, of=run.gap_ms.mean) and not run.client.limited:
        yield f"the client's event loop ran {number(lag)} ms late on average, which blurs the gaps between chunks"
    if run.complete and run.concurrency and (most := min(run.client.peak_in_flight, run.requests)) < run.concurrency:
        yield f"at most {most:,} measured requests were in flight; raise --requests to reach this load"


def _exceeds(delay_ms: float | None, floor_ms: float, *, share: float, of: float | None) -> bool:
    """Whether a delay in the client is over both a floor and a share of a figure."""
    return delay_ms is not None and of is not None and delay_ms > max(floor_ms, share * of)
