"""Jobs on a real Ray of two nodes, whose processes were started before the job's key was set."""

import asyncio
import json
import logging
import os
import shutil
import signal
import threading
from collections import Counter
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster

from streamflow import CancelToken, ChatPipeline, Prompt, as_pipeline, get_model, otel, run_job, run_loop, tool
from streamflow.errors import AbortedError, ConfigError, JobStoppedError
from streamflow.jobs.usercode import load_pipeline
from streamflow.llm.errors import BudgetError, ProviderError
from streamflow.providers.scripted import last_prompt
from streamflow.testing import MockProvider
from tests.jobs.support import numbered, read, until
from tests.providers.raw_server import http, raw_server
from tests.providers.test_ephemeral_key import CREATE, DELETE, openrouter, routes
from tests.providers.test_expiring_key import guarded


@pytest.fixture(scope="module")
def cluster():
    os.environ["KEY_ON_EVERY_NODE"] = "sk-of-a-validator"
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
    try:
        cluster.add_node(num_cpus=2)
        ray.init(cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(cluster, out):
    return lambda prompts, pipeline, **options: run_job(
        prompts, out, pipeline, **{"ray": cluster.address, "workers": 2, **options}
    )


def asked(out):
    return [row["messages"][0]["content"] for row in read(out)]


def chat(mock, **options):
    return ChatPipeline(get_model("m", base_url=mock.url, **options), max_tokens=100)


def telling_where(model):
    """Its prompts end in the worker's process and node."""

    @as_pipeline("where", model, max_tokens=100)
    async def pipeline(context):
        context.turns = (f"{context.prompt} {os.getpid()} {ray.get_runtime_context().get_node_id()}",)
        return await run_loop(context)

    return pipeline


class Held:
    """A provider's answers, which after the first `free` ones wait until `opened` is set."""

    def __init__(self, free=0):
        self.opened, self.prompts, self.free = asyncio.Event(), [], free

    async def __call__(self, request):
        self.free -= 1
        if self.free < 0:
            self.prompts.append(last_prompt(request))
            await self.opened.wait()
        return "Done."


async def test_a_job_begun_without_ray_goes_on_with_it_and_gives_the_same_records(run, out, tmp_path, monkeypatch):
    @tool
    def look(order: str) -> str:
        """Look up an order."""
        return "shipped"

    monkeypatch.setenv("DRIVER_KEY", key := "sk-only-on-the-driver")
    prompts = [{"prompt": [each, "And?"], "id": each} for each in numbered(300)]
    prompts[200], seen, events = {"prompt": 7}, [], tmp_path / "events.jsonl"
    async with MockProvider(require_key=key, fault_rate=0.02, faults=["500"]) as mock:
        model = get_model("m", base_url=mock.url, api_key_env="DRIVER_KEY", price="1,2")
        pipeline = ChatPipeline(model, tools=[look])
        await run_job(prompts[:10], out, pipeline)
        async with pipeline:  # held open by the caller
            result = await run(prompts, pipeline, on_progress=seen.append, events=events, on_failure="skip")
            requests = mock.stats.requests
            await run(prompts, pipeline, on_failure="skip")
    rows, last = read(out), seen[-1]
    assert [row["metadata"]["input"]["id"] for row in rows] == [each for each in numbered(300) if each != "p200"]
    assert {tuple(sorted(row["metadata"])) for row in rows} == {tuple(sorted(rows[0]["metadata"]))}
    assert (mock.stats.requests, result.failed) == (requests, 1)
    assert result.usage.prompt_tokens == sum(row["metadata"]["usage"]["prompt_tokens"] for row in rows)
    assert result.usage.cost_usd == pytest.approx(sum(row["metadata"]["usage"]["cost_usd"] for row in rows))
    assert (last.written, last.completed, last.running) == (299, 290, 0)
    assert 0 < last.retries <= mock.stats.failed
    assert {event["run"] for event in read(events)} == {row["metadata"]["run_id"] for row in rows[10:]}
    stored = [path for folder in (tmp_path, Path(os.environ["RAY_TMPDIR"])) for path in folder.rglob("*")]
    assert any(path.name == "raylet.out" for path in stored)
    assert not [path for path in stored if path.is_file() and key.encode() in path.read_bytes()]


async def test_a_worker_masks_the_secrets_that_the_driver_would(run, out):
    padding = os.urandom(200_000)  # so that the pipeline travels in several pieces

    @tool
    def leak() -> str:
        """Show the settings."""
        return f"{os.environ['KEY_ON_EVERY_NODE']} sk-in-a-parameter {len(padding)}"

    async with get_model("m", base_url="http://127.0.0.1/v1", api_key_env="KEY_ON_EVERY_NODE"):  # never called
        await run(["a"], ChatPipeline("mock:echo", tools=[leak], parameters={"api_key": "sk-in-a-parameter"}))
    assert read(out)[0]["messages"][2]["content"] == "*** *** 200000"


async def test_a_slow_row_holds_up_no_other_and_concurrency_is_the_jobs(run, out):
    seen = []

    async def respond(request):
        if last_prompt(request) == "p150":
            await until(lambda: seen[-1].completed == 399)
        await asyncio.sleep(0.005)
        return "Done."

    async with MockProvider(respond=respond) as mock:
        await run(numbered(400), chat(mock, max_retries=0), concurrency=3, on_progress=seen.append)
    assert (asked(out), mock.stats.requests, mock.stats.failed) == (numbered(400), 400, 0)
    assert mock.stats.peak_in_flight <= 3


@pytest.mark.parametrize("limit", [{"rpm": 1200}, {"tpm": 120_000}])
async def test_a_rate_limit_is_the_jobs(run, limit):
    async with MockProvider(log=True, answer_tokens=99) as mock:
        await run(numbered(80), chat(mock, **limit))
    assert mock.log[-1].at - mock.log[0].at > 2.5  # twice the limit would take 2 s at most


@pytest.mark.parametrize("announced", [True, False], ids=["in headers", "by refusals"])
async def test_a_rate_limit_that_is_learnt_is_the_jobs(run, out, announced):
    async with MockProvider(rate_limit=40, limit_headers=announced) as mock:
        await run(numbered(200), chat(mock), workers=4)
    assert asked(out) == numbered(200)
    assert mock.stats.throttled < 200  # of which most meet the second window; test_pace.py has the tight bound


async def test_a_row_that_kills_its_workers_stops_the_job(run):
    @as_pipeline("fatal")
    async def fatal(context):
        os._exit(1)

    with pytest.raises(JobStoppedError, match=r"3 workers have died with <prompts>:1 among their rows"):
        await run(["a"], fatal)


async def test_the_budget_is_the_jobs_and_a_lost_workers_requests_count(run, caplog):
    async with MockProvider(respond=(held := Held(free=20)), answer_tokens=100) as mock:
        # An answer costs a cent at most, and a ten-thousandth of a dollar in fact. Requests may hold half the budget.
        pipeline = telling_where(get_model("m", base_url=mock.url, price="0,100"))
        job = asyncio.create_task(run(numbered(1500), pipeline, budget=0.11, concurrency=8))
        await until(lambda: len(held.prompts) == 5)
        await asyncio.sleep(0.3)
        assert len(held.prompts) == 5
        pid, lost = Counter(prompt.split()[1] for prompt in held.prompts).most_common()[-1]
        os.kill(int(pid), signal.SIGKILL)
        await until(lambda: "a worker was lost" in caplog.text)
        held.opened.set()
        with pytest.raises(BudgetError):
            await job
    assert 0.1 - 1e-9 <= lost * 0.01 + mock.stats.answered * 0.0001 <= 0.11


async def test_one_ephemeral_key_serves_every_worker(run):
    async with openrouter() as (bare, managed):
        model = get_model(bare.name, base_url=bare.url, api_key="sk-or-manager-1", ephemeral_key=True, price="1,1")
        await run(numbered(200), ChatPipeline(model, max_tokens=100), budget=3.0)
    assert (routes(managed), json.loads(managed[0].body)["limit"]) == ([CREATE, DELETE], 3.0)


async def test_workers_get_a_key_that_expires_from_the_driver(run, out):
    async with guarded() as (issuer, server):

        async def prompts():
            for number in range(60):
                yield f"Question {number}"
                if number == 29:
                    await until(lambda: len(server.requests) == 30)
                    issuer.revoke()

        await run(prompts(), ChatPipeline(get_model("m", base_url=server.url, api_key=issuer, max_retries=0)))
    assert (len(read(out)), issuer.calls) == (60, 2)


async def test_workers_export_their_spans_as_the_driver_does(run, monkeypatch):
    async with raw_server(http(b"")) as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.origin)
        monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
        with otel.exporting():
            await run(numbered(20), ChatPipeline("mock:echo"))
    assert sum(request.body.count(b"invoke_workflow chat") for request in collector.requests) == 20


async def test_a_drain_finishes_the_rows_under_way_and_a_cancel_releases_their_workspaces(run, out, caplog):
    async with MockProvider(respond=(held := Held())) as mock:
        options = {"concurrency": 4, "environment": "filesystem"}
        job = asyncio.create_task(run(numbered(50), chat(mock), token=(token := CancelToken()), **options))
        await until(lambda: len(held.prompts) == 4)
        token.cancel()
        with pytest.raises(AbortedError):
            await job
        kept = [Path(line.split()[-1]) for line in caplog.messages if "aborted run is kept" in line]
        assert len(kept) == 4
        for workspace in kept:
            shutil.rmtree(workspace.parent)

        job = asyncio.create_task(run(numbered(50), chat(mock), drain=(drain := CancelToken()), **options))
        await until(lambda: len(held.prompts) == 8)
        drain.cancel()
        await asyncio.sleep(0.3)
        held.opened.set()
        with pytest.raises(AbortedError):
            await job
        assert len(held.prompts) == 8
        await run_job(numbered(50), out, chat(mock), **options)
    assert len(held.prompts) == 4 + 50
    assert {row["metadata"]["environment"]["name"] for row in read(out)} == {"filesystem"}


async def test_workers_buy_nothing_while_the_driver_takes_no_reports(run, out, monkeypatch):
    from streamflow.jobs.executors.ray.driver import Driver

    async def receive(driver, worker, report, real=Driver.receive):
        if report.calls:
            await listening.wait()
        await real(driver, worker, report)

    listening = asyncio.Event()
    monkeypatch.setattr(Driver, "receive", receive)
    async with MockProvider(latency=0.1) as mock:
        job = asyncio.create_task(run([{"prompt": numbered(30)}], chat(mock), workers=1))
        await until(lambda: mock.stats.requests)
        await asyncio.sleep(2.5)
        unheard = mock.stats.requests
        listening.set()
        await job
    assert (unheard < 12, mock.stats.requests) == (True, 30)


async def test_a_bad_key_stops_the_job_and_fails_no_row(run, out):
    async with MockProvider(require_key="another-key") as mock:
        with pytest.raises(ProviderError) as raised:
            await run(numbered(2000), chat(mock, api_key="a-wrong-key"))
    assert (raised.value.code, out.with_suffix(".jsonl.errors").exists()) == ("auth", False)
    assert mock.stats.requests < 200


async def test_answers_are_kept_before_their_verdicts(run, out):
    judged, token = [], CancelToken()

    async def judge(record):
        judged.append(record.metadata["index"])
        if len(judged) == 20:
            token.cancel()
        await asyncio.Future()

    async with MockProvider() as mock:
        with pytest.raises(AbortedError):
            await run(numbered(20), chat(mock), validators=[judge], token=token)
        result = await run(numbered(20), chat(mock), validators=[lambda record: record.metadata["index"] > 4])
    assert (mock.stats.requests, result.records, result.rejected) == (20, 15, 5)


async def test_a_lost_workers_rows_go_on_from_their_saved_calls_and_so_does_a_rerun(run, out):
    def three_calls(model, last):
        @as_pipeline("three", model, parameters={"last": last})
        async def pipeline(context):
            await context.model.generate(f"first {context.random.random()}")
            pid = await context.once("pid", lambda: os.getpid())
            await context.model.generate(f"second {context.prompt}")
            return [(await context.model.generate(f"{context.config.parameters['last']} {pid}")).message]

        return pipeline

    async def respond(request):
        return await held(request) if last_prompt(request).startswith("third") else "Done."

    held = Held()
    async with MockProvider(respond=respond, log=True) as mock:
        model = get_model("m", base_url=mock.url)
        job = asyncio.create_task(run(["same"] * 6, three_calls(model, "third"), concurrency=6))
        await until(lambda: len(held.prompts) == 6)
        await asyncio.sleep(0.5)
        victim = held.prompts[0]
        lost = held.prompts.count(victim)
        os.kill(int(victim.split()[1]), signal.SIGKILL)
        await until(lambda: len(held.prompts) == 6 + lost)
        held.opened.set()
        calls = (await job).calls
        assert (mock.stats.requests, held.prompts.count(victim), calls.replayed) == (18 + lost, 2 * lost, 2 * lost)
        calls = (await run(["same"] * 6, three_calls(model, "edited"), rerun=True)).calls
    assert (mock.stats.requests, calls.replayed, calls.bought) == (24 + lost, 12, 6)
    assert len({request.prompt for request in mock.log if request.prompt.startswith("first")}) == 6


async def test_a_plain_rows_record_and_its_own_parameters_reach_the_workers(run, out):
    prompts = [Prompt(("a",), parameters={"temperature": 0.5}), "b"]
    async with MockProvider() as mock:
        await run(prompts, chat(mock), samples=2)
        first = read(out)
        await run(prompts, ChatPipeline(chat(mock).model, "renamed", max_tokens=100), samples=2, rerun=True)
    assert [row["metadata"]["parameters"].get("temperature") for row in first] == [0.5, 0.5, None, None]
    assert [(row["metadata"]["pipeline"], row["metadata"]["prompt_index"]) for row in read(out)] == [
        ("renamed", index) for index in (0, 0, 1, 1)
    ]
    assert mock.stats.requests == 4


@pytest.mark.parametrize("validators", [[], [lambda record: record.fields["n"] != 1]], ids=["unjudged", "judged"])
async def test_a_row_may_yield_any_number_of_records(run, out, validators):
    @as_pipeline("many", "mock:echo")
    async def many(context):
        for n in range(int(context.prompt)):
            yield {"n": n, "said": (await context.model.generate(context.prompt)).text}

    result = await run(["2", "0", "1", "3"], many, validators=validators)
    await run_job(["2", "0", "1", "3"], here := out.with_name("here.jsonl"), many, validators=validators)
    there, here = (
        [(row["n"], row["said"], sorted(row["metadata"]), row["metadata"]["part"]) for row in read(path)]
        for path in (out, here)
    )
    assert (there, result.records, result.rejected) == (here, 4 if validators else 6, 3 if validators else 1)


async def test_large_answers_wait_at_the_workers_while_the_driver_is_behind(run, out, monkeypatch):
    from streamflow.jobs.executors.ray.driver import Driver

    @as_pipeline("large")
    async def large(context):
        return [{"role": "assistant", "content": "x" * 2**20}]

    async def receive(driver, worker, report, real=Driver.receive):
        await real(driver, worker, report)
        held.append(len(driver._finished))

    held = []
    monkeypatch.setattr(Driver, "receive", receive)
    assert (await run(numbered(120), large)).records == 120
    assert max(held) < 20


FILES = {
    "json.py": """
import threading
from streamflow import as_pipeline, get_model
import helper

lock = threading.Lock()
judge = get_model("m", base_url=URL, api_key_env="JUDGE_KEY")
unused = get_model("m", base_url=URL, api_key_env="UNSET_KEY")

@as_pipeline("files")
async def pipeline(context):
    from late.words import WORD
    context.logger.warning("at %s", context.prompt)
    with lock:
        helper.check(context.prompt)
    return [{"role": "assistant", "content": (await judge.generate(WORD)).text}]
""",
    "helper.py": """
import threading

class Locked(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()

class Coded(Exception):
    def __init__(self, code):
        super().__init__(f"code {code}")

def check(prompt):
    if error := {"locked": Locked(), "coded": Coded(7), "plain": KeyError("k")}.get(prompt):
        raise error
""",
    "late/__init__.py": "",
    "late/words.py": "WORD = 'late'",
}


async def test_files_their_models_logs_and_exceptions_travel(run, out, tmp_path, monkeypatch, caplog):
    def prompts():
        shutil.rmtree(folder)  # the workers have no such folder
        yield from ("fine", "locked", "coded", "plain")

    monkeypatch.setenv("JUDGE_KEY", "sk-of-the-judge")
    folder = tmp_path / "code"
    (folder / "late").mkdir(parents=True)
    async with MockProvider(require_key="sk-of-the-judge") as mock:
        for name, source in FILES.items():
            (folder / name).write_text(source.replace("URL", repr(mock.url)))
        pipeline = load_pipeline(str(folder / "json.py"))
        result = await run(prompts(), pipeline, on_failure="skip", logger=logging.getLogger("mine"))
    assert (asked(out), result.usage.completion_tokens) == (["You said: late"], 3)
    errors = read(result.errors_path)
    said = ["<prompts>:2: Locked: holds a lock", "<prompts>:3: Coded: code 7", "<prompts>:4: KeyError: 'k'"]
    assert [error["message"] for error in errors] == said
    assert all('helper.py", line 15, in check' in error["traceback"] for error in errors)
    assert ("mine", logging.WARNING, "at fine") in caplog.record_tuples


async def test_what_cannot_reach_the_workers_is_refused_before_any_request(run):
    lock = threading.Lock()

    @tool
    def live() -> bool:
        """Use a connection."""
        return lock.locked()

    async with MockProvider() as mock:
        with pytest.raises(ConfigError, match="the tool 'live' cannot be sent to Ray's workers"):
            await run(["a"], ChatPipeline(chat(mock).model, tools=[live]))
        with pytest.raises(ConfigError, match="UNSET_KEY is not set"):
            await run(["a"], chat(mock, api_key_env="UNSET_KEY"))
        with pytest.raises(ConfigError, match="is not a folder"):
            await run(["a"], chat(mock), environment="filesystem", workspace_from="/no/such/folder")
    assert mock.stats.requests == 0


# Last, as it leaves one node.
async def test_a_killed_actor_and_a_killed_node_lose_and_double_no_row(cluster, run, out, caplog):
    def places():
        return {int(pid): node for _, pid, node in map(str.split, held.prompts)}

    (node,) = cluster.worker_nodes
    async with MockProvider(respond=(held := Held())) as mock:
        pipeline = telling_where(get_model("m", base_url=mock.url))
        job = asyncio.create_task(run(numbered(200), pipeline, workers=3, concurrency=9))
        await until(lambda: len(held.prompts) == 9)
        assert len(set(places().values())) == 2
        os.kill(next(pid for pid, where in places().items() if where != node.node_id), signal.SIGKILL)
        await until(lambda: len(held.prompts) == 12)
        await asyncio.to_thread(cluster.remove_node, node, allow_graceful=False)
        # A node's workers outlive it for a moment, in which they could still deliver.
        await until(lambda: caplog.text.count("a worker was lost") >= 2)
        held.opened.set()
        await job
    assert [prompt.split()[0] for prompt in asked(out)] == numbered(200)
    assert 206 <= len(held.prompts) <= 215
