"""Rows of each kind, and jobs in each state."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

from streamflow import ChatPipeline, ProviderError, StreamflowError, accept, as_pipeline, reject, run_job
from streamflow.datasets import inspect_dataset
from streamflow.testing import ScriptedModel

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": {"type": "object"}}}]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def add(name, arguments):
    return {"id": name, "type": "function", "function": {"name": "add", "arguments": arguments}}


def result(name, content, **more):
    return {"role": "tool", "tool_call_id": name, "name": "add", "content": content, **more}


PLAIN = {"messages": [user("Hi"), assistant("Hello")], "metadata": {}}
WITH_TOOLS = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        user("Sum?"),
        assistant(None, thinking="Add.", tool_calls=[add("c1", '{"a": "12"}'), add("c2", "")]),
        result("c1", "12"),
        result("c2", "no a", is_error=True),
        assistant("12"),
    ],
    "metadata": {"tools": TOOLS, "index": 7, "model": "m", "usage": {"prompt_tokens": 3}, "input": {"id": "007"}},
}
IMAGE = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}]
WITH_IMAGE = {"messages": [user(IMAGE), assistant("A cat.")], "metadata": {}}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


async def _answer(request):
    prompt = request.messages[-1].content
    if prompt == "hang":
        await asyncio.Event().wait()
    if prompt.startswith("fail"):
        raise ProviderError(f"request {prompt[5:]} was refused", status=400)
    return f"On {prompt}"


async def job(path, prompts, **options):
    """A job that fails prompts such as "fail 7", rejects "dull" and never finishes "hang"."""
    pipeline = ChatPipeline(ScriptedModel(_answer))
    validators = [lambda record: reject("too dull") if "dull" in record.answer else None]
    return await run_job(prompts, path, pipeline, validators=validators, on_failure="skip", **options)


@as_pipeline("marks", "mock:demo")
async def marks(context):
    """Sample n of the prompt "3 1 x" answers with its nth mark. An "x" fails."""
    mark = context.prompt.split()[context.sample]
    return [user(context.prompt), assistant(f"{int(mark)} points")]


def graded(record):
    mark = int(record.answer.split()[0])
    found = {"mark": mark, "rubric": {"brevity": -mark}, "parity": "odd" if mark % 2 else "even"}
    return accept(**found) if mark >= 5 else reject("too few points", **found)


async def sampled(path, prompts, validators=(graded,), **options):
    """A job of three samples a prompt, which passes the marks from 5 up."""
    return await run_job(prompts, path, marks, samples=3, validators=validators, on_failure="skip", **options)


@as_pipeline("answers", "mock:demo")
async def answers(context):
    """Yields an answer for each mark in the prompt."""
    for mark in context.prompt.split():
        yield [user("Rate it."), assistant(f"{mark} points")]


@asynccontextmanager
async def running(path):
    """A job with two accepted rows behind one that hangs. Leaving stops it."""
    task = asyncio.create_task(job(path, ["hang", "a", "b"]))
    try:
        while not task.done():
            await asyncio.sleep(0.02)
            with suppress(StreamflowError):  # until the journal has been made
                if (await inspect_dataset(path)).accepted == 2:
                    break
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
