"""A teacher's answers with its five likeliest tokens at each step, as soft targets for a student.

python examples/recipes/distillation.py [MODEL]
"""

import asyncio
import sys
from pathlib import Path

from streamflow import RunContext, as_pipeline, run_job, run_loop

PROMPTS = Path(__file__).with_name("problems.jsonl")


@as_pipeline("soft targets", parameters={"logprobs": True, "top_logprobs": 5})
async def soft_targets(context: RunContext):
    result = await run_loop(context)
    steps = result.messages[-1].logprobs
    return {
        "prompt": context.prompt,
        "completion": result.answer,
        "tokens": [step.token for step in steps],
        "top_tokens": [[each.token for each in step.top_logprobs] for step in steps],
        "top_logprobs": [[each.logprob for each in step.top_logprobs] for step in steps],
    }


async def main(model: str = "mock:random") -> None:
    result = await run_job(PROMPTS, "soft_targets.jsonl", soft_targets.with_model(model), progress=True)
    print(f"{result.records} answers in soft_targets.jsonl")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
