"""Validators, one of which asks a second model for its verdict.

streamflow generate examples/prompts.jsonl -o judged.jsonl --model mock:echo --validators examples/judge.py
"""

from streamflow import Record, accept, get_model, reject
from streamflow.jobs.validators import Verdict, unique_answers

judge = get_model("mock:judge")  # it echoes the question, so every answer passes; try "openai:gpt-4o-mini"


async def helpful(record: Record) -> Verdict:
    reply = await judge.generate(f"Is this answer helpful? Reply GOOD or BAD.\n\n{record.answer}", max_tokens=200)
    return accept(verdict=reply.text) if "GOOD" in reply.text else reject(f"the judge said: {reply.text}")


validators = [helpful, unique_answers]
