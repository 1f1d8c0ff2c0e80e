"""Three chained stages: each topic gives ten subtopics, each of those ten questions, and each question an answer."""

import asyncio
import sys
from pathlib import Path

from streamflow import ChatPipeline, Flow, as_pipeline, as_stage, get_model

url, topics, folder, concurrency = sys.argv[1:]
model, width = get_model("m", base_url=url), int(concurrency)


@as_pipeline("split", model)
async def split(context):
    reply = await context.model.generate(f"List ten aspects of {context.prompt}")
    for number in range(10):
        yield {"prompt": f"{context.prompt}.{number} {reply.text[-20:]}"}


asyncio.run(
    Flow(f"topic {number}" for number in range(int(topics)))
    .pipe(as_stage(split, Path(folder, "subtopics.jsonl"), concurrency=width))
    .pipe(as_stage(split, Path(folder, "questions.jsonl"), concurrency=width))
    .pipe(as_stage(ChatPipeline(model), Path(folder, "out.jsonl"), concurrency=width))
    .drain()
)
