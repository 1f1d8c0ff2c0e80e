import asyncio
import json
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from streamflow import ChatPipeline, get_model, run_job
from streamflow.errors import ConfigError, Disposition
from streamflow.llm.errors import ProviderError
from streamflow.llm.usage import Meter, current_meter
from streamflow.masking import mask
from tests.providers.raw_server import OK, endpoint, http, raw_server
from tests.wire.frames import ASK

CREATE, DELETE = ("POST", "/v1/keys"), ("DELETE", "/v1/keys/h1")
REPLIES = {CREATE: http({"key": "sk-or-worker-1", "data": {"hash": "h1"}}, 201), DELETE: http({"deleted": True})}


@asynccontextmanager
async def openrouter(before=None):
    """Yields an unopened model, and the requests to /keys. `before` may delay or replace the reply to one."""
    managed = []

    async def answer(request):
        route = request.route = request.method, request.target
        assert request.headers["authorization"] == f"Bearer sk-or-{'manager' if route in REPLIES else 'worker'}-1"
        if route not in REPLIES:
            return OK
        managed.append(request)
        return (before and await before(route)) or REPLIES[route]

    async with raw_server(answer) as server:
        yield endpoint("openrouter:m", base_url=server.url, api_key="sk-or-manager-1", ephemeral_key=True), managed


def routes(requests):
    return [request.route for request in requests]


async def test_a_thousand_first_calls_make_one_key_with_an_expiry_and_the_budget():
    current_meter.set(Meter(SimpleNamespace(remaining=2.5)))
    async with openrouter() as (model, managed), model:
        results = await asyncio.gather(*(model.complete(ASK) if n % 10 == 0 else model.key() for n in range(1000)))
    assert {getattr(result, "text", result) for result in results} == {"ok", "sk-or-worker-1"}
    assert routes(managed) == [CREATE, DELETE]
    asked = json.loads(managed[0].body)
    assert asked["limit"] == 2.5
    assert timedelta(hours=23) < datetime.fromisoformat(asked["expires_at"]) - datetime.now(UTC) <= timedelta(hours=24)
    assert mask("sk-or-worker-1") == "***"


async def test_a_job_gives_the_key_its_whole_budget_and_keeps_it_out_of_its_files(tmp_path):
    async with openrouter() as (bare, managed):
        model = get_model(bare.name, base_url=bare.url, api_key="sk-or-manager-1", ephemeral_key=True, price="1,1")
        pipeline = ChatPipeline(model, parameters={"max_tokens": 100})
        await run_job([f"Question {n}" for n in range(20)], tmp_path / "out.jsonl", pipeline, budget=3.0)
    assert (routes(managed), json.loads(managed[0].body)["limit"]) == ([CREATE, DELETE], 3.0)
    assert not any(b"sk-or-" in path.read_bytes() for path in tmp_path.iterdir())


async def test_no_call_makes_no_key():
    async with openrouter() as (model, managed), model:
        pass
    assert managed == []


async def test_the_key_is_deleted_after_an_error():
    async with openrouter() as (model, managed):
        with pytest.raises(ZeroDivisionError):
            async with model:
                await model.complete(ASK)
                raise ZeroDivisionError
    assert routes(managed) == [CREATE, DELETE]
    assert "limit" not in json.loads(managed[0].body)


@pytest.mark.parametrize("during", [CREATE, DELETE])
async def test_the_key_is_deleted_however_often_the_caller_is_cancelled(during):
    async def cancel(route):
        if route == during:
            for _ in range(3):
                call.cancel()
                await asyncio.sleep(0.005)
            assert not call.done()

    async with openrouter(cancel) as (model, managed):
        call = asyncio.create_task(model.generate("hi"))
        with pytest.raises(asyncio.CancelledError):
            await call
    assert routes(managed) == [CREATE, DELETE]


async def test_creation_and_deletion_survive_a_passing_failure():
    failures = {CREATE: http({}, 500), DELETE: http({}, 500)}

    async def fail_once(route):
        return failures.pop(route, None)

    async with openrouter(fail_once) as (model, managed), model:
        errors = await asyncio.gather(model.complete(ASK), model.complete(ASK), return_exceptions=True)
        assert [error.disposition for error in errors] == [Disposition.RETRY] * 2
        assert (await model.complete(ASK)).text == "ok"
    assert routes(managed) == [CREATE, CREATE, DELETE, DELETE]


async def test_a_refused_management_key_stops_the_job():
    async def refuse(route):
        return http({"error": {"message": "not a management key"}}, 400)

    async with openrouter(refuse) as (model, _):
        with pytest.raises(ProviderError, match="not a management key") as caught:
            await model.generate("hi")
    assert caught.value.disposition is Disposition.STOP_JOB


async def test_the_management_key_has_its_own_variable_and_stays_at_home(monkeypatch):
    monkeypatch.delenv("OPENROUTER_MANAGEMENT_KEY", raising=False)
    with pytest.raises(ConfigError, match="OPENROUTER_MANAGEMENT_KEY"):
        await endpoint("openrouter:m", ephemeral_key=True).__aenter__()
    with pytest.raises(ConfigError, match="api_key_env"):
        endpoint("openrouter:m", ephemeral_key=True, base_url="http://elsewhere.example/v1")
