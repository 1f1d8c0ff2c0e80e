import asyncio
import json
import logging
import pickle
import sys
from base64 import urlsafe_b64encode
from contextlib import asynccontextmanager
from itertools import count
from types import SimpleNamespace

import pytest

from streamflow import ChatPipeline, get_model, run_job
from streamflow.errors import ConfigError, Disposition
from streamflow.masking import mask
from streamflow.providers import credentials
from streamflow.providers.batches import Upload, service_for
from tests.providers.raw_server import OK, endpoint, failure, http, raw_server
from tests.wire.frames import ASK


class Issuer:
    """Hands out tokens, of which only the latest is good, and only until `revoke`."""

    def __init__(self):
        self.calls, self.good, self.error = 0, None, None

    def __call__(self):
        self.calls += 1
        if self.error:
            raise self.error
        self.good = f"tok-4f9Qz7Lp2Xw8-{self.calls:04}"
        return self.good + "\n"

    def revoke(self):
        self.good = None


@asynccontextmanager
async def guarded(status=401, reply=OK):
    issuer = Issuer()

    async def answer(request):
        sent = request.headers["authorization"]
        return reply if sent == f"Bearer {issuer.good}" else http({"message": f"{sent} has expired"}, status)

    async with raw_server(answer) as server:
        yield issuer, server


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1e9)
    monkeypatch.setattr(credentials, "time", lambda: clock.now)
    return clock


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("is_async", [False, True])
async def test_one_fetch_serves_all_the_requests_that_were_refused(status, is_async, tmp_path):
    async with guarded(status) as (issuer, server):

        async def fetch():
            await asyncio.sleep(0.01)
            return issuer()

        urls, log = [server.url, server.url + "/other"], tmp_path / "log"
        model = get_model("m", base_url=urls, api_key=fetch if is_async else issuer, max_retries=0, log_requests=log)
        async with model:
            issuer.revoke()
            replies = await asyncio.gather(*(model.complete(ASK) for _ in range(50)))
    assert ({reply.text for reply in replies}, issuer.calls, len(server.requests)) == ({"ok"}, 2, 100)
    assert "has expired" in log.read_text()
    assert "tok-" not in log.read_text()


@pytest.mark.parametrize(("changes", "requests"), [(False, 1), (True, 2)])
async def test_a_key_that_stays_refused_stops_the_job(changes, requests):
    numbers = count()
    async with guarded() as (_, server):
        key = lambda: f"bad-7Hq2Lm9Zx4Vb-{next(numbers) * changes}"  # noqa: E731
        async with endpoint(base_url=server.url, api_key=key) as model:
            error = await failure(model)
    assert (error.code, error.disposition, len(server.requests)) == ("auth", Disposition.STOP_JOB, requests)
    assert "Bearer *** has expired" in str(error)
    assert "none was sent" not in str(error)


@pytest.mark.parametrize(("stated", "life"), [(None, 600), (3600, 3600), (-5, 600)])
async def test_a_key_is_replaced_in_the_background_halfway_through_its_life(clock, stated, life):
    given, may_return = [], asyncio.Event()

    async def fetch():
        claims = urlsafe_b64encode(json.dumps({"exp": clock.now + (stated or 0)}).encode()).decode().rstrip("=")
        given.append(f"eyJhbGciOiJ9.{claims}.c2ln" if stated else f"ya29.opaque{len(given)}")
        if len(given) > 1:
            await may_return.wait()
        return given[-1]

    async with credentials.ExpiringKey(fetch) as key:
        for seconds, calls in ((life / 2 - 1, 1), (2, 2)):
            clock.now += seconds
            assert await key.current() == given[0]
            await asyncio.sleep(0)
            assert len(given) == calls
        clock.now += life / 2
        may_return.set()
        assert (await key.current(), len(given)) == (given[1], 2)


async def test_the_old_key_serves_while_no_new_one_can_be_had(clock, caplog):
    async with guarded() as (issuer, server), endpoint(base_url=server.url, api_key=issuer) as model:
        issuer.error, clock.now = OSError("the vault is down"), clock.now + 1000
        assert [(await model.complete(ASK)).text for _ in range(3)] == ["ok"] * 3
        assert (issuer.calls, "the vault is down" in caplog.text) == (2, True)
        issuer.revoke()
        error = await failure(model)
        assert (error.code, str(error)) == ("connect", "could not get a key: the vault is down")
        issuer.error = None
        assert (await model.complete(ASK)).text == "ok"


async def test_a_job_outlives_its_keys_and_keeps_them_out_of_its_files(tmp_path):
    async with guarded() as (issuer, server):

        async def prompts():
            for number in range(30):
                yield f"Question {number}"
                while len(server.requests) <= number + number // 10:
                    await asyncio.sleep(0.001)
                if number % 10 == 9:
                    issuer.revoke()

        model = get_model("m", base_url=server.url, api_key=issuer, max_retries=0)
        await run_job(prompts(), tmp_path / "out.jsonl", ChatPipeline(model))
    assert (len((tmp_path / "out.jsonl").read_text().splitlines()), issuer.calls) == (30, 3)
    assert not any(b"tok-4f9" in path.read_bytes() for path in tmp_path.iterdir())


async def test_only_the_latest_keys_are_kept_for_masking():
    async with credentials.ExpiringKey(Issuer()) as key:
        for _ in range(20):
            latest = await key.after_refusal(float("inf"))
        assert (mask(latest), mask("tok-4f9Qz7Lp2Xw8-0001")) == ("***", "tok-4f9Qz7Lp2Xw8-0001")


async def test_a_pickled_model_holds_no_fetched_key(monkeypatch):
    monkeypatch.setenv("TOKEN", "tok-9Vx2Qm7Lz4Hb")
    async with get_model("m", base_url="http://127.0.0.1:9/v1", api_key_command="echo $TOKEN") as model:
        assert b"tok-9" not in pickle.dumps(model)


async def test_azure_gets_a_commands_token_as_a_bearer(monkeypatch):
    async with raw_server() as server:
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.origin)
        monkeypatch.setenv("AZURE_OPENAI_API_KEY", "is-not-sent")
        async with endpoint("azure:d", api_key_command="echo entra-Zk29x7Qp") as model:
            await model.complete(ASK)
    [request] = server.requests
    assert (request.target, "api-key" in request.headers) == ("/openai/v1/chat/completions", False)
    assert request.headers["authorization"] == "Bearer entra-Zk29x7Qp"


async def test_a_batch_is_uploaded_again_with_a_new_key(tmp_path):
    async def committing(file):
        pass

    made = {"id": "b1", "processing_status": "in_progress", "created_at": "2026-01-01T00:00:00Z", "request_counts": {}}
    async with guarded(reply=http(made)) as (issuer, server):
        service = service_for([endpoint("anthropic:m", base_url=server.url, api_key=issuer)], 10)
        (path := tmp_path / "entries").write_bytes(b"{}")
        async with service:
            issuer.revoke()
            with path.open("rb") as file:
                assert (await service.submit(Upload("tag", file, 2, committing))).id == "b1"
    assert [request.body for request in server.requests] == [b'{"requests":[{}]}'] * 2
    assert server.requests[1].headers["x-api-key"] == issuer.good


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"api_key": lambda: None}, "must return a str, not NoneType"),
        ({"api_key": lambda: " "}, "is empty"),
        ({"api_key": lambda: "a\nb"}, "one line"),
        ({"api_key": 5}, "a str or a function"),
        ({"api_key": "k", "api_key_command": "true"}, "not both"),
        ({"api_key_command": f'"{sys.executable}" -c "exit(\'log in first\')"'}, "exited with 1: log in first$"),
    ],
)
async def test_a_key_that_cannot_be_had_is_refused_before_any_request(options, said):
    async with raw_server() as server:
        with pytest.raises(ConfigError, match=said):
            await get_model("m", base_url=server.url, **options).generate("hi")
    assert not server.requests


async def test_debug_lines_tell_of_each_attempt_retry_and_change_of_pace(caplog):
    caplog.set_level(logging.DEBUG, "streamflow")
    replies = iter([http({"message": "sk-Zk29x7Qp4Lm8 is busy"}, 500, b"Retry-After: 0\r\n"), OK])

    async def answer(request):
        return next(replies)

    async with raw_server(answer) as server:
        await get_model("m", base_url=server.url, api_key="sk-Zk29x7Qp4Lm8").generate("hi")
    parts = ("request 1 (attempt 1) took", "is up, 16 at once", "attempt 2 follows", "request 2 (attempt 2) took")
    assert [part in line for part, line in zip(parts, caplog.messages, strict=True)] == [True] * 4
    assert "*** is busy" in caplog.messages[0]
