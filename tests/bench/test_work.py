import pytest

from streamflow import ChatPipeline, ConfigError, as_pipeline, get_model, tool
from streamflow.bench import run_bench
from streamflow.providers.scripted import last_prompt, make_up
from streamflow.testing import MockProvider, ScriptedModel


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
