"""Three jobs in a chain: answer each question, criticise the answer, then rewrite it. Each one resumes on its own."""

import asyncio

from streamflow import ChatPipeline, run_job
from streamflow.datasets import read_row

QUESTIONS = [{"prompt": "Why is the sky blue?", "reader": "child"}, {"prompt": "What is a prime?", "reader": "poet"}]

# `prompt` and `answer` are those of the job before; `input` leads one job further back.
CRITIQUE = """A {{ reader }} asked: {{ prompt }}
List the faults in this answer: {{ answer }}"""
REWRITE = """A {{ reader }} asked: {{ input.prompt }}
Draft: {{ input.answer }}
Critique: {{ answer }}
Write a better answer."""


async def main() -> None:
    writer, critic = ChatPipeline("mock:writer"), ChatPipeline("mock:critic", system="You are a strict editor.")
    await run_job(QUESTIONS, "drafts.jsonl", writer)
    await run_job("drafts.jsonl", "critiques.jsonl", critic, template=CRITIQUE)
    await run_job("critiques.jsonl", "rewrites.jsonl", writer, template=REWRITE)
    print((await read_row("rewrites.jsonl", 0))["messages"][-1]["content"])


if __name__ == "__main__":
    asyncio.run(main())
