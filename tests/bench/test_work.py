from collections import Counter
from statistics import fmean, stdev

import pytest

from streamflow import ChatPipeline, ConfigError, as_pipeline, get_model, run_job, tool
from streamflow.bench import run_bench
from streamflow.providers.scripted import last_prompt, make_up
from streamflow.testing import MockProvider, ScriptedModel
from tests.bench.support import Slotted
from tests.flow.clock import virtual


@tool
async def lookup(order: str) -> str:
    """Look up an order."""
    return "shipped"


async def prompts_sent(**options):
    model = ScriptedModel(make_up)
    await run_bench(model, **options)
    return [last_prompt(request) for request in model.requests]


@pytest.mark.parametrize("length", [1, 10, 16, 300])
async def test_synthetic_prompts_have_the_length_asked_for(length):
    assert {len(text.split()) for text in await prompts_sent(input_tokens=length, requests=3)} == {length}


async def test_a_prefix_is_shared_within_a_run_and_nowhere_else():
    options = {"input_tokens": 100, "prefix_tokens": 60, "concurrency": [1, 2], "requests": 5, "warmup": 2}
    sent = [text.split() for text in await prompts_sent(**options) + await prompts_sent(**options)]
    prefixes = [tuple(words[:60]) for words in sent]
    assert [prefixes.count(prefix) for prefix in dict.fromkeys(prefixes)] == [2, 5] * 4
    assert len({tuple(words[:8]) for words in sent}) == 8
    assert len({tuple(words[60:68]) for words in sent}) == len(sent)


async def test_a_users_prompt_is_sent_as_written_once_and_then_tagged():
    sent = await prompts_sent(prompts=["one", "two"], concurrency=[1, 2], requests=3, warmup=1)
    assert sent[1:3] == ["one", "two"]
    assert [text.split()[-1] for text in sent] == ["one", "one", "two", "one"] * 2
    assert len(set(sent)) == 8
    assert set(await prompts_sent(prompts=["one"], reuse_prompts=True)) == {"one"}


@pytest.mark.parametrize("option", ["prompts", "trace"])
async def test_compared_endpoints_get_prompts_of_equal_length(tmp_path, option):
    dataset = tmp_path / "job.jsonl"
    await run_job(["one", "two"], dataset, ChatPipeline("mock:demo"))
    models = {name: ScriptedModel(lambda request: "Yes.") for name in "ab"}
    work = {"prompts": ["one", "two"], "trace": str(dataset)}
    endpoints = {name: {"model": model} for name, model in models.items()}
    await run_bench(endpoints=endpoints, concurrency=1, requests=2, warmup=0, **{option: work[option]})
    first, second = ([len(each.messages[0].content) for each in model.requests] for model in models.values())
    assert first == second != []


async def test_only_the_prompts_that_a_run_can_use_are_read():
    report = await run_bench("mock:echo", prompts=map(str, range(10**9)), concurrency=[1, 3])
    assert report.settings["work"]["prompts"] == report.runs[-1].requests == 30


async def test_a_bad_line_is_refused_and_the_prompts_are_never_overwritten(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "fine"}\n{"prompt": \n')
    with pytest.raises(ConfigError, match=r"prompts\.jsonl:2"):
        await run_bench("mock:echo", prompts=path)
    with pytest.raises(ConfigError, match="overwritten"):
        await run_bench("mock:echo", prompts=path, limit=1, jsonl=path)


async def test_each_follow_up_is_a_request():
    model = ScriptedModel(make_up)
    (run,) = (await run_bench(model, prompts=[{"prompt": ["a", "b"]}], requests=3, warmup=0)).runs
    assert (run.requests, run.conversation_ms.count) == (6, 3)
    assert [message.content for message in model.requests[1].messages] == ["a", "You said: a", "b"]


async def test_a_pipeline_runs_its_tools_on_its_own_model_streamed_and_unretried():
    async with MockProvider(log=True, fail_prompts=["bad"]) as mock:
        pipeline = ChatPipeline(get_model("m", base_url=mock.url, price="1,1"), system="Be brief.", tools=[lookup])
        report = await run_bench(pipeline=pipeline, prompts=["good", "bad"], concurrency=2, requests=4, warmup=0)
    (run,) = report.runs
    assert (mock.stats.requests, run.requests, run.failed, run.conversation_ms.count) == (6, 6, 2, 2)
    assert all(each.body["stream"] and each.body["messages"][0]["content"] == "Be brief." for each in mock.log)
    assert report.cost_usd == pytest.approx((mock.stats.prompt_tokens + mock.stats.completion_tokens) / 1e6)


async def test_a_model_that_is_named_replaces_the_pipelines():
    own, other = ScriptedModel([]), ScriptedModel(make_up)
    pipeline = ChatPipeline(own)
    report = await run_bench(other, pipeline=pipeline, requests=2, warmup=0, max_tokens=3)
    assert (len(own.requests), len(other.requests), report.runs[0].failed) == (0, 2, 0)
    assert pipeline.model.endpoints[0].inner is own


@pytest.mark.parametrize("asks", [True, False])
async def test_an_exception_in_a_pipeline_is_a_failure(asks):
    @as_pipeline("broken", "mock:echo")
    async def pipeline(context):
        if asks:
            await context.model.generate(context.prompt)
        raise KeyError("oops")

    report = await run_bench(pipeline=pipeline, requests=2)
    assert (report.passed, report.runs[0].errors["exception"].count) == (False, 2)


@pytest.mark.parametrize("tools", [[], [lookup]])
async def test_a_pipelines_reply_that_reaches_its_own_cap_is_no_failure(tools):
    async with MockProvider(answer_tokens=50) as mock:
        pipeline = ChatPipeline(get_model("m", base_url=mock.url), max_tokens=2, tools=tools)
        (run,) = (await run_bench(pipeline=pipeline, requests=3)).runs
    assert (run.failed, run.output_tokens.max) == (0, 2)


@pytest.mark.parametrize("piped", [False, True])
async def test_a_prompts_own_cap_holds_within_that_of_the_flag(tmp_path, piped):
    (path := tmp_path / "prompts.csv").write_text("prompt,max_tokens\na,7\nb,\nc,90\n")
    for flag, caps in ((None, [7, None, 90]), (50, [7, 50, 50])):
        model, pipeline = ScriptedModel(make_up), ChatPipeline("mock:echo") if piped else None
        await run_bench(model, prompts=path, pipeline=pipeline, max_tokens=flag, requests=3, warmup=0)
        assert [request.parameters.get("max_tokens") for request in model.requests] == caps


async def test_lengths_follow_their_distribution_and_are_the_same_in_every_run():
    async def lengths(amount):
        return [len(text.split()) for text in await prompts_sent(input_tokens=amount, requests=300, warmup=0)]

    normal = await lengths("100±20")
    assert (fmean(normal), stdev(normal)) == pytest.approx((100, 20), abs=3)
    assert await lengths("100 +- 20") == normal
    assert set(await lengths("3-6")) == {3, 4, 5, 6}
    assert min(await lengths("2±50")) == 1
    assert Counter(await lengths("10:75%,40:25%")) == pytest.approx({10: 225, 40: 75}, abs=20)


@virtual
async def test_a_session_thinks_between_its_turns_and_is_reported_by_turn(jumping_clock):
    model = Slotted(1, 1)
    (run,) = (await run_bench(model, turns=3, think_time=5, max_tokens="10-90", requests=2, warmup=0)).runs
    assert model.times == pytest.approx([0, 6, 12, 13, 19, 25], abs=0.01)
    assert [len(request.messages) for request in model.requests] == [1, 3, 5] * 2
    assert len({request.parameters["max_tokens"] for request in model.requests}) > 3
    assert [(each.turn, each.ttft_ms.count) for each in run.turns] == [(1, 2), (2, 2), (3, 2)]


@pytest.mark.parametrize(
    ("options", "path", "streamed"),
    [
        ({"api": "completions"}, "/v1/completions", True),
        ({"api": "completions", "stream": False}, "/v1/completions", False),
        ({"stream": False}, "/v1/chat/completions", False),
        ({"embed": 3}, "/v1/embeddings", False),
    ],
)
async def test_other_kinds_of_request(tmp_path, options, path, streamed):
    async with MockProvider(log=True, answer_tokens=128) as mock:
        report = await run_bench("m", base_url=mock.url, input_tokens=20, html=tmp_path / "out.html", **options)
    (run,), texts = report.runs, options.get("embed", 1)
    assert {(each.path, each.body.get("stream", False)) for each in mock.log} == {(path, streamed)}
    assert (run.failed, run.estimated_requests, run.latency_ms.count, run.ttft_ms.count) == (0, 0, 20, 20 * streamed)
    assert 20 * texts <= run.input_tokens.mean < 40 * texts
    assert run.total_tokens_per_s
