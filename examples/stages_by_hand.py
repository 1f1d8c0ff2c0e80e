"""The five stages of a job, with a stage of our own between them that strips a sign-off from each answer."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator

from msgspec.structs import replace

from streamflow import ChatPipeline, Flow, Outcome, generate, open_job, read_prompts, schedule, validate, write_ordered
from streamflow.jobs.validators import unique_answers


async def strip_sign_off(outcomes: AsyncIterable[Outcome]) -> AsyncIterator[Outcome]:
    async for outcome in outcomes:
        if record := outcome.record:
            *earlier, last = record.messages
            last = replace(last, content=record.answer.removesuffix("Hope this helps!").rstrip())
            outcome = replace(outcome, record=replace(record, messages=(*earlier, last)))
        yield outcome


async def main() -> None:
    pipeline = ChatPipeline("mock:demo")
    async with open_job("by_hand.jsonl", pipeline) as job:
        rows = Flow(read_prompts(["Name a fruit. Hope this helps!", "Name a bird."])).pipe(schedule(job))
        answers = rows.pipe(generate(pipeline, job)).pipe(strip_sign_off)
        await answers.pipe(validate([unique_answers], job)).pipe(write_ordered(job)).drain()
    print(job.result)


if __name__ == "__main__":
    asyncio.run(main())
