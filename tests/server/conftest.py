"""Each of the endpoint's tests runs on aiohttp, on uvicorn, and mounted in FastAPI."""

from contextlib import asynccontextmanager

import openai
import pytest

from tests.server.clients import in_fastapi, on_aiohttp, on_uvicorn


@pytest.fixture(params=[on_aiohttp, *(pytest.param(each, marks=pytest.mark.full) for each in (on_uvicorn, in_fastapi))])
def serve(request):
    """Takes the arguments of `create_app`, and serves them for a block that gets the URL."""
    return request.param


@pytest.fixture
def client_of(serve):
    @asynccontextmanager
    async def open_client(model=None, key="none", **settings):
        async with (
            serve(model, **settings) as url,
            openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0) as client,
        ):
            yield client

    return open_client
