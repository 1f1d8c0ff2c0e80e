import pytest

from streamflow import ChatPipeline, ConfigError, accept, reject, run_job


async def test_a_rejection_with_no_reason_is_still_a_rejection(tmp_path):
    result = await run_job(["a"], tmp_path / "out", ChatPipeline("mock:m"), validators=[lambda _: reject(None)])
    assert (result.records, result.rejected) == (0, 1)


async def test_a_verdict_cannot_rewrite_where_a_row_came_from(tmp_path):
    pipeline = ChatPipeline("mock:m")
    with pytest.raises(ConfigError, match="judge_model"):
        await run_job(["a"], tmp_path / "out", pipeline, validators=[lambda _: accept(model="judge")])
    with pytest.raises(ConfigError, match="judge_usage"):
        reject("dull", usage=3)
