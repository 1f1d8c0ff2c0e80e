"""A FastAPI service on one shared model: it streams answers, embeds small requests in batches, and stops cleanly.

Run it with `uvicorn service:app`. MODEL names a real model, and BASE_URL a server of your own.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import anyio
from fastapi import FastAPI, Query
from fastapi.responses import StreamingResponse

from streamflow import CancelToken, ChatSession, Flow, get_model
from streamflow.flow import Channel

Waiting = tuple[str, asyncio.Future[list[float]]]

model = get_model(os.environ.get("MODEL", "mock:demo"), base_url=os.environ.get("BASE_URL", ()))
waiting = Channel[Waiting](capacity=1024)


async def embed_batch(batch: list[Waiting]) -> None:
    vectors = await model.embed([text for text, _ in batch])
    for (_, reply), vector in zip(batch, vectors, strict=True):
        if not reply.done():  # its client may have gone
            reply.set_result(vector)


def fail_batch(error: Exception, batch: list[Waiting]) -> None:
    for _, reply in batch:
        if not reply.done():
            reply.set_exception(error)


async def embed_batches(stopping: CancelToken) -> None:
    flow = Flow(waiting).batch(64, timeout=0.02).tap(embed_batch, concurrency=4).catch(fail_batch)
    async with flow.open(drain=stopping) as batches:
        async for _ in batches:
            pass


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    stopping = CancelToken()
    async with model, anyio.create_task_group() as tasks:
        tasks.start_soon(embed_batches, stopping)
        yield
        stopping.cancel()  # the texts that were accepted are still embedded, and then the model closes


app = FastAPI(lifespan=lifespan)


@app.get("/embed")
async def embed(text: Annotated[str, Query(min_length=1, max_length=8000)]) -> list[float]:
    # A text that the provider refuses would fail the other requests of its batch too.
    reply: asyncio.Future[list[float]] = asyncio.get_running_loop().create_future()
    await waiting.send((text, reply))
    return await reply


@app.get("/ask")
async def ask(question: str) -> StreamingResponse:
    async def words() -> AsyncIterator[str]:
        async with ChatSession(model) as chat, chat.stream(question) as events:
            async for event in events:
                if event.type == "text.delta":
                    yield event.text

    return StreamingResponse(words(), media_type="text/plain")
