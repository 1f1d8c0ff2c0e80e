"""The formulas, on models that tell the listener made-up times, so that no test depends on the machine's speed."""

import asyncio
from itertools import cycle
from time import perf_counter

import pytest

from streamflow.bench import run_bench
from streamflow.bench.report import Figures
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Reply
from streamflow.llm.usage import Usage
from streamflow.reporting.histogram import Histogram
from streamflow.testing import MockProvider
from tests.bench.support import Slotted
from tests.flow.clock import virtual


class Timed:
    """Each chunk is its milliseconds since the request was sent, its text and its reasoning."""

    def __init__(self, chunks, usage=None):
        self.chunks, self.usage = chunks, usage

    async def complete(self, request, listen=None):
        sent = perf_counter() - self.chunks[-1][0] / 1000
        listen.sent(sent)
        for ms, text, thinking in self.chunks:
            listen.chunk(sent + ms / 1000, text, thinking)
        return Reply(AssistantMessage("".join(text for _, text, _ in self.chunks)), usage=self.usage)


async def measure(chunks, usage=None, **options):
    (run,) = (await run_bench(Timed(chunks, usage), requests=3, warmup=0, **options)).runs
    return run


async def test_reasoning_counts_as_the_first_token_but_not_as_the_answer():
    run = await measure([(100, "", "hm"), (2000, "yes", "")], Usage(5, 20, reasoning_tokens=19))
    assert (run.ttft_ms.p50, run.first_answer_ms.p50, run.tpot_ms.p50) == pytest.approx((100, 2000, 100), rel=0.003)
    assert (run.output_tokens.mean, run.reasoning_tokens) == (20, 57)


async def test_latency_ends_at_the_last_chunk_whatever_follows_it():
    class Lingering(Timed):
        async def complete(self, request, listen=None):
            reply = await super().complete(request, listen)
            await asyncio.sleep(0.01)
            return reply

    (run,) = (await run_bench(Lingering([(10, "a", ""), (30, "b", "")]), requests=2, warmup=0)).runs
    assert run.latency_ms.max == pytest.approx(30)


async def test_tpot_counts_tokens_and_gaps_count_chunks():
    run = await measure([(50 + 40 * i, "a b c d", "") for i in range(11)], Usage(5, 41))
    assert (run.tpot_ms.p50, run.gap_ms.p50) == pytest.approx((10, 40), rel=0.003)
    assert (run.tpot_ms.count, run.gap_ms.count) == (3, 30)


async def test_reasoning_that_was_not_streamed_does_not_lower_tpot():
    run = await measure([(900, "a", ""), (1000, "b", "")], Usage(5, 511, reasoning_tokens=500))
    assert run.tpot_ms.p50 == pytest.approx(10, rel=0.003)


async def test_what_is_missing_is_none():
    run = await measure([(100, "", "only thought")], Usage(5, 9))
    assert (run.first_answer_ms.count, run.first_answer_ms.p50, run.tpot_ms.p99, run.gap_ms.mean) == (0, *[None] * 3)
    assert run.cached_tokens is run.cost_usd is run.goodput_per_s is run.slo_met is run.scheduled_ttft_ms.p50 is None
    assert any("one piece" in warning for warning in run.warnings)


async def test_counts_that_the_server_did_not_give_are_called_estimates():
    run = await measure([(10, "four", ""), (20, "more", "")])
    assert (run.estimated_requests, run.output_tokens.mean) == (3, 2)
    assert any("no token counts" in warning for warning in run.warnings)


async def test_short_replies_and_large_chunks_are_noted():
    run = await measure([(10, "a", ""), (20, "b", "")], Usage(5, 40, cached_tokens=2), max_tokens=100)
    assert run.cached_tokens == 6
    assert [("ignore_eos" in each, "large chunks" in each) for each in run.warnings] == [(True, False), (False, True)]


@pytest.mark.parametrize(
    ("load", "slots", "per_second"),
    [
        pytest.param({"concurrency": 4, "warmup": 4}, 99, 4, id="in waves"),
        pytest.param({"concurrency": 4}, 99, 4, id="staggered"),
        pytest.param({"concurrency": 8}, 1, 1, id="queued for one slot"),
        pytest.param({"rate": 2, "requests": 100}, 1, 1, id="a rate past capacity"),
        pytest.param({"rate": 10, "duration": 5, "arrivals": "constant"}, 99, 10, id="a short rate"),
        pytest.param({"requests": 1}, 1, 1, id="alone"),
        pytest.param({"concurrency": 8, "requests": 2, "warmup": 8}, 99, 2, id="too short to be steady"),
    ],
)
@virtual
async def test_throughput_is_what_ended_within_the_steady_window(jumping_clock, load, slots, per_second):
    (run,) = (await run_bench(Slotted(slots, 1.0), **load)).runs
    assert run.requests_per_s == pytest.approx(per_second, rel=0.03)
    assert run.output_tokens_per_s == pytest.approx(run.requests_per_s * 10, rel=0.001)


def test_an_interval_is_given_only_where_there_are_enough_values():
    figures = Figures.of(Histogram(range(1, 101)))
    assert figures.ci95 == {"p50": (40, 61), "p90": (84, 97), "p99": None}


async def test_a_reply_with_no_token_at_all_is_a_failure():
    class Silent:
        async def complete(self, request, listen=None):
            return Reply(AssistantMessage(""), usage=Usage(5, 0))

    report = await run_bench(Silent(), requests=3, slo="latency_p99=100s")
    assert (report.passed, report.runs[0].errors["empty_answer"].count, report.runs[0].latency_ms.p50) == (
        False,
        3,
        None,
    )


@pytest.mark.parametrize(
    ("load", "per_second"), [({"concurrency": 16}, 16), ({"rate": 20, "arrivals": "constant"}, 20)]
)
@virtual
async def test_the_wait_for_the_last_slow_replies_does_not_lower_throughput(jumping_clock, load, per_second):
    """Replies take a second on average, and one in ten takes most of that time."""
    seconds = cycle([*[0.2] * 9, 8.2])

    class Uneven:
        async def complete(self, request, listen=None):
            await asyncio.sleep(next(seconds))
            return Reply(AssistantMessage("a"))

    (run,) = (await run_bench(Uneven(), requests=800, warmup=160, **load)).runs
    assert run.requests_per_s == pytest.approx(per_second, rel=0.05)


async def test_too_few_requests_for_the_load_are_noted_though_the_warm_up_reached_it():
    async with MockProvider() as mock:
        (run,) = (await run_bench("m", base_url=mock.url, concurrency=8, requests=2, warmup=8)).runs
    assert any("at most 2 measured requests" in warning for warning in run.warnings)
