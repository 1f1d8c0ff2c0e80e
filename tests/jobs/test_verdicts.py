import tracemalloc

import pytest

from streamflow import ChatPipeline, ConfigError, accept, reject, run_job
from streamflow.testing import ScriptedModel


async def test_a_rejection_with_no_reason_is_still_a_rejection(tmp_path):
    result = await run_job(["a"], tmp_path / "out", ChatPipeline("mock:m"), validators=[lambda _: reject(None)])
    assert (result.records, result.rejected) == (0, 1)


async def test_a_verdict_cannot_rewrite_where_a_row_came_from(tmp_path):
    pipeline = ChatPipeline("mock:m")
    with pytest.raises(ConfigError, match="judge_model"):
        await run_job(["a"], tmp_path / "out", pipeline, validators=[lambda _: accept(model="judge")])
    with pytest.raises(ConfigError, match="judge_usage"):
        reject("dull", usage=3)


async def test_long_answers_are_judged_again_a_few_at_a_time(tmp_path):
    prompts, pipeline = [f"p{i}" for i in range(200)], ChatPipeline(ScriptedModel(lambda _: "a" * 200_000))
    await run_job(prompts, tmp_path / "out", pipeline)
    tracemalloc.start()
    try:
        again = {"validators": [lambda _: True], "revalidate": True, "concurrency": 4}
        assert (await run_job(prompts, tmp_path / "out", pipeline, **again)).records == 200
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
