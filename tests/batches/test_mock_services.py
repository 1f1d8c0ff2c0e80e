"""The mock's batch services, with the official SDKs as clients. They check each reply against their own types."""

import json

import pytest

from tests.batches.support import NEVER

pytestmark = pytest.mark.full


def asking(text):
    return {"model": "m", "max_tokens": 50, "messages": [{"role": "user", "content": text}]}


async def test_the_openai_sdk_runs_lists_and_cancels_batches(mock):
    from openai import AsyncOpenAI

    async def submit():
        url = "/v1/chat/completions"
        lines = [{"custom_id": text, "method": "POST", "url": url, "body": asking(text)} for text in ("a", "bad", "c")]
        file = await client.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
        return await client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")

    async def lines_of(file):
        return [json.loads(line) for line in (await client.files.content(file)).text.splitlines()]

    mock.configure(fail_prompts=["bad"], fail_status=400, batch_expire_after=2, batch_order="reversed")
    async with AsyncOpenAI(base_url=mock.url, api_key="key", _strict_response_validation=True) as client:
        ended = await client.batches.retrieve((await submit()).id)
        assert (ended.status, ended.request_counts.completed, ended.request_counts.failed) == ("expired", 1, 1)
        (good,) = await lines_of(ended.output_file_id)
        assert good["response"]["body"]["choices"][0]["message"]["content"] == "You said: a"
        expired, refused = await lines_of(ended.error_file_id)
        assert (expired["error"]["code"], refused["response"]["status_code"]) == ("batch_expired", 400)
        assert (await client.files.delete(ended.input_file_id)).deleted

        mock.configure(batch_delay=NEVER, batch_queue=4)
        running, full = await submit(), await submit()
        assert full.errors.data[0].code == "token_limit_exceeded"
        assert (await client.batches.cancel(running.id)).status == "cancelling"
        listed = [batch.status async for batch in client.batches.list(limit=2)]
        assert listed == ["failed", "cancelled", "expired"]


async def test_the_anthropic_sdk_runs_lists_and_cancels_batches(mock):
    from anthropic import AsyncAnthropic, RateLimitError

    requests = [{"custom_id": text, "params": asking(text)} for text in ("a", "bad", "c")]
    mock.configure(fail_prompts=["bad"], fail_status=400, batch_expire_after=2, batch_order="input")
    url = mock.url.removesuffix("/v1")
    async with AsyncAnthropic(base_url=url, api_key="key", max_retries=0, _strict_response_validation=True) as client:
        batches = client.messages.batches
        first = await batches.create(requests=requests)
        good, refused, expired = [line.result async for line in await batches.results(first.id)]
        assert good.message.content[0].text == "You said: a"
        assert (refused.error.error.type, expired.type) == ("invalid_request_error", "expired")

        mock.configure(batch_delay=NEVER, batch_queue=4)
        running = await batches.create(requests=requests)
        with pytest.raises(RateLimitError):
            await batches.create(requests=requests)
        assert (await batches.cancel(running.id)).processing_status == "canceling"
        assert [batch.request_counts.canceled async for batch in batches.list(limit=1)] == [2, 0]
