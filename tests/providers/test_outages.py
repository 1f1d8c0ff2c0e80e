"""Whole jobs on the virtual clock, at the default timeouts, against bad rows and bad endpoints."""

import asyncio
import json
import math
import random
import selectors
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from unittest.mock import patch

import pytest

from streamflow import ChatPipeline, run_job
from streamflow.errors import StreamflowError
from streamflow.jobs.options import JobOptions
from streamflow.jobs.progress import RowsFailedError
from streamflow.providers.options import ModelOptions
from streamflow.wire.errors import incomplete, refused
from tests.flow.clock import VirtualLoop, now
from tests.providers.simulated import Server, no_connection, server_error, stacked, throttled

TIMEOUT, STALL, RETRIES = ModelOptions().timeout, JobOptions().stall_timeout, ModelOptions().max_retries
TEST = "Say OK."
FOR_EVER = 1e9


def job_loop(model, servers):
    """A virtual loop for a whole job.

    It waits for the disk while the model is idle, and lets timers run a little late, so that hours take few turns.
    """
    loop, last = VirtualLoop(), [0, 0.0, 0]
    jump = loop.selector.select

    def select(timeout=None):
        load = model.load()
        if timeout and not (load.in_flight or load.waiting):
            last[2] += 1
            assert last[2] < 300, f"the job is idle at {loop.time()}"
            return selectors.DefaultSelector.select(loop.selector, min(timeout, 0.005)) or jump(min(timeout, 0.02))
        if (events := sum(len(each.arrivals) + each.answered + each.errors for each in servers)) != last[0]:
            last[:] = events, loop.time(), 0
        assert loop.time() < 30 * 24 * 3600, "the job does not end"
        return jump(timeout and max(timeout, min((loop.time() - last[1]) / 2, loop.time() / 50, 10)))

    loop.selector.select = select
    return loop


def submit_inline(executor, function, *arguments):
    future = Future()
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


@dataclass
class Ending:
    seconds: float
    error: StreamflowError | None
    written: list
    failed: dict
    bought: Counter


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(ThreadPoolExecutor, "submit", submit_inline)

    def run(servers, prompts, max_retries=RETRIES, **options):
        prompts = [str(n) for n in range(prompts)] if isinstance(prompts, int) else prompts
        out, errors = tmp_path / "out.jsonl", tmp_path / "out.jsonl.errors"
        for server in servers:
            server.timeout = TIMEOUT

        model = stacked(*servers, max_retries=max_retries)

        async def source():
            for prompt in prompts:
                yield prompt

        async def main():
            try:
                await run_job(source(), out, ChatPipeline(model), **options)
            except RowsFailedError:
                pass
            except StreamflowError as error:
                return now(), error
            return now(), None

        seeded_jitter = patch("streamflow.flow.limiters._random", random.Random(0))
        with seeded_jitter, asyncio.Runner(loop_factory=lambda: job_loop(model, servers)) as runner:
            seconds, error = runner.run(main())
        rows, failures = ([*map(json.loads, f.read_text().splitlines())] if f.exists() else [] for f in (out, errors))
        bought = sum((server.prompts - server.refused for server in servers), Counter())
        del bought[TEST]
        assert {prompt for server in servers for prompt in server.cancelled} <= {TEST}
        failed = {prompts[line["index"]]: line for line in failures}
        return Ending(seconds, error, [row["messages"][-1]["content"] for row in rows], failed, bought)

    return run


def only_for(bad, error):
    return lambda prompt: error() if prompt in bad else None


def but_the_test(error):
    return lambda prompt: None if prompt == TEST else error()


def after(seconds, error, until=math.inf):
    return lambda prompt: error() if seconds <= now() < until else None


def silent_after(seconds, until=math.inf):
    return Server(lambda prompt: FOR_EVER if seconds <= now() < until else 1)


def page(status):
    return lambda: refused(status, b"<html><title>Attention required</title>", None, {})


def gateway_timeout():
    return server_error(status=504)


def unavailable():
    return server_error(status=503)


@pytest.mark.parametrize("refusal", [throttled, unavailable, no_connection])
def test_a_slow_server_that_refuses_what_it_has_no_room_for_finishes(run, refusal):
    server = Server(12 * 60, fault=lambda prompt: refusal() if server.active >= 8 else None)
    ending = run([server], 24)
    assert (ending.error, len(ending.written), max(ending.bought.values())) == (None, 24, 1)
    assert ending.seconds < (4 if refusal is throttled else 5) * 12 * 60


def test_rows_that_timed_out_in_a_slow_servers_queue_do_not_join_it_again(run):
    ending = run([Server(700, slots=1)], 20)
    assert (ending.error, len(ending.written)) == (None, 20)
    assert max(ending.bought.values()) < RETRIES


def test_the_rows_of_an_endpoint_that_answers_only_the_test_go_to_the_other(run):
    ending = run([Server(1, fault=but_the_test(server_error)), Server(5)], 60, max_retries=0)
    assert (ending.error, len(ending.written), max(ending.bought.values())) == (None, 60, 2)


def test_a_wait_of_a_day_that_one_prompt_is_given_does_not_hold_the_job(run):
    ending = run([Server(1, fault=only_for({"3"}, lambda: server_error(retry_after=86400)))], 10, max_retries=1)
    assert (ending.error, list(ending.failed), ending.seconds < STALL + 60) == (None, ["3"], True)


@pytest.mark.parametrize("max_retries", [0, RETRIES])
def test_the_rows_of_an_endpoint_that_never_answers_go_to_the_other(run, max_retries):
    ending = run([silent_after(0), Server(1)], 100, max_retries)
    assert (ending.error, len(ending.written)) == (None, 100)
    assert ending.seconds < TIMEOUT + 60
    assert max(ending.bought.values()) == 2


@pytest.mark.parametrize("concurrency", [1, "auto"])
@pytest.mark.parametrize("after_seconds", [0, 2])
def test_a_job_whose_only_server_goes_silent_stops_after_one_timeout(run, after_seconds, concurrency):
    ending = run([silent_after(after_seconds)], 200, concurrency=concurrency)
    assert ending.error.code == ("stalled" if after_seconds else "unreachable")
    assert ending.seconds < TIMEOUT + 30
    assert (ending.failed, max(ending.bought.values())) == ({}, 1)


@pytest.mark.parametrize("bad", ["0", "20", "39"])
@pytest.mark.parametrize("error", [page(403), page(405), page(302), throttled, lambda: throttled(30)])
def test_a_prompt_that_is_always_refused_fails_alone(run, error, bad):
    ending = run([Server(1, fault=only_for({bad}, error))], 40)
    assert (ending.error, len(ending.written), list(ending.failed)) == (None, 39, [bad])
    assert "refused, although the endpoint answers others" in ending.failed[bad]["message"]
    assert ending.seconds < (150 if error().status == 429 else 5)


def test_a_blocked_prompt_does_not_stop_the_job_at_a_server_that_is_slow_to_answer_the_test(run):
    ending = run([Server(100, fault=only_for({"1"}, page(403)))], 5)
    assert (ending.error, len(ending.written), list(ending.failed)) == (None, 4, ["1"])


def test_a_firewall_that_blocks_everything_stops_the_job_at_once(run):
    ending = run([Server(1, fault=after(0, page(403)))], 40)
    assert (ending.error.code, ending.failed) == ("auth", {})
    assert ending.seconds < 2


@pytest.mark.parametrize("refusal", [throttled, unavailable])
def test_a_limit_that_lets_only_the_test_request_through_fails_no_row(run, refusal):
    ending = run([Server(1, fault=but_the_test(refusal))], 12)
    assert (ending.error.code, ending.failed) == ("stalled", {})
    assert ending.seconds < STALL + 30


@pytest.mark.parametrize("refusal", [throttled, unavailable])
def test_a_crowd_of_prompts_that_are_always_refused_can_be_failed(run, refusal):
    bad = {str(n) for n in range(10, 22)}
    assert "--max-retries 0" in str(run([Server(1, fault=only_for(bad, refusal))], 22).error)
    ending = run([Server(1, fault=only_for(bad, refusal))], 22, max_retries=0)
    assert (ending.error, set(ending.failed), len(ending.written)) == (None, bad, 10)


def test_a_job_of_one_row_at_a_time_stops_early_if_every_prompt_times_out(run):
    ending = run([Server(lambda prompt: 1 if prompt == TEST else FOR_EVER)], 500, concurrency=1)
    assert (ending.error.code, ending.bought.total() <= 18) == ("hopeless", True)


@pytest.mark.parametrize("server", [lambda: silent_after(2), lambda: Server(1, fault=after(2, server_error))])
def test_an_outage_is_probed_with_test_requests_and_not_with_prompts(run, server):
    ending = run([server()], 200, max_retries=0)
    assert (ending.error.code, ending.failed, max(ending.bought.values())) == ("stalled", {}, 1)


@pytest.mark.parametrize("error", [no_connection, unavailable, server_error])
def test_rows_that_met_an_outage_are_written_after_it(run, error):
    ending = run([Server(1, fault=after(2, error, until=300))], 200, max_retries=0)
    assert (ending.error, len(ending.written)) == (None, 200)
    assert max(ending.bought.values()) == (2 if error is server_error else 1)


@pytest.mark.parametrize(
    ("server", "cause", "most"),
    [
        (lambda: Server(lambda prompt: 1 if prompt == TEST else FOR_EVER), "--max-tokens", 50),
        (lambda: Server(1, fault=but_the_test(gateway_timeout)), "--stream", 100),
        (lambda: Server(1, fault=but_the_test(server_error)), "HTTP 500", 48 * (RETRIES + 1)),
    ],
)
def test_a_job_whose_every_prompt_fails_stops_early_and_says_why(run, server, cause, most):
    ending = run([server()], 500)
    assert ending.error.code == "hopeless"
    assert all(ending.bought[prompt] == RETRIES + 1 for prompt in ending.failed)
    assert cause in str(ending.error)
    assert ending.bought.total() <= most
    assert ending.seconds < 3 * TIMEOUT + 60
    assert cause == "HTTP 500" or f"may have been billed: {ending.bought.total()}" in str(ending.error)


def test_a_block_of_bad_prompts_does_not_stop_the_job(run):
    bad = {str(n) for n in range(40)}
    ending = run([Server(30, fault=only_for(bad, server_error))], 60)
    assert (ending.error, set(ending.failed), len(ending.written)) == (None, bad, 20)


def test_slow_prompts_that_are_left_at_the_end_fail(run):
    slow = {str(n) for n in range(0, 100, 5)}
    ending = run([Server(lambda prompt: FOR_EVER if prompt in slow else 1)], 100, max_retries=1)
    assert (ending.error, set(ending.failed), max(ending.bought.values())) == (None, slow, 2)


def test_a_prompt_that_kills_its_server_ends_as_failed(run):
    back_at = [0.0]

    def fault(prompt):
        if now() < back_at[0]:
            return no_connection()
        if prompt == "3":
            back_at[0] = now() + 60
            return server_error(code="connection_lost", status=None)
        return None

    ending = run([Server(1, fault=fault)], 20)
    assert (ending.error, list(ending.failed), ending.bought["3"]) == (None, ["3"], RETRIES + 2)


def random_endpoint(kind, chance, poison):
    """`poison` gives some prompts an error at every endpoint, or None for no answer."""
    start = chance.choice([0, chance.uniform(0, 5)])
    end = chance.choice([math.inf, start + chance.uniform(5, 2 * STALL)])
    usual = chance.uniform(300, 1200) if kind == "slow" else chance.uniform(0.2, 5)
    trouble = chance.choice([throttled, no_connection, unavailable, server_error])

    def latency(prompt):
        hangs = (kind == "silent" and start <= now() < end) or (kind == "too slow" and prompt != TEST)
        return FOR_EVER if hangs or prompt in poison else usual

    def fault(prompt):
        if kind == "refusing" and start <= now() < end:
            return trouble()
        if kind == "lying" and prompt != TEST:
            return incomplete("the reply has no choices", None)
        return poison.get(prompt) and poison[prompt]()

    return Server(latency, fault=fault)


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(n, marks=pytest.mark.full) for n in range(20, 300))])
def test_any_mix_of_endpoints_and_rows_ends_in_time_and_buys_no_more_than_it_may(run, seed):
    chance = random.Random(seed)
    prompts, max_retries = [str(n) for n in range(chance.randint(1, 40))], chance.choice([0, 1, RETRIES])
    errors = [server_error, gateway_timeout, unavailable, throttled, page(403), None]
    poison = {prompt: chance.choice(errors) for prompt in chance.sample(prompts, min(len(prompts) - 1, seed % 4))}
    kinds = chance.choices(
        ["healthy", "slow", "too slow", "silent", "refusing", "lying"], [3, 1, 1, 2, 2, 1], k=chance.randint(1, 3)
    )
    concurrency = chance.choice(["auto", 4, 32])
    servers = [random_endpoint(kind, chance, poison) for kind in kinds]
    ending = run(servers, prompts, max_retries, concurrency=concurrency)

    # `run` has checked that no row's request was cancelled.
    # Each attempt ends within its timeout, and each wait for an endpoint within the stall timeout.
    waves = math.ceil(len(prompts) / (16 if concurrency == "auto" else concurrency))
    turns = waves + (max_retries + 2) * (waves if "too slow" in kinds else 1)
    assert ending.seconds < (turns + ("slow" in kinds)) * (TIMEOUT + STALL)  # a slow server's tests are slow too
    assert max(ending.bought.values(), default=0) <= max_retries + (1 if kinds == ["healthy"] else 2)
    if "healthy" in kinds:
        assert ending.error is None
        assert ending.written == [prompt for prompt in prompts if prompt not in poison]
        assert set(ending.failed) == set(poison)
