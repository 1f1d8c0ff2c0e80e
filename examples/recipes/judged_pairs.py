"""Several models answer, the first of them scores each answer on a rubric, and the best is paired with the worst.

python examples/recipes/judged_pairs.py [MODEL ...]
"""

import asyncio
import sys
from dataclasses import make_dataclass
from typing import Literal

from streamflow import Record, RunContext, accept, as_pipeline, export_dataset, get_model, run_job, run_loop

PROMPTS = ["Explain compound interest to a child.", "How do I mend a bicycle's flat tyre?", "Why does ice float?"]
RUBRIC = "Review the answer. Then mark it from 1 (poor) to 5 (excellent) for being correct, and for being clear."
Mark = Literal[1, 2, 3, 4, 5]
Marks = make_dataclass("Marks", [("review", str), ("correct", Mark), ("clear", Mark)])


async def main(*names: str) -> None:
    models = [get_model(name) for name in names or ("mock:random-a", "mock:random-b")]

    @as_pipeline("answers", parameters={"seed": 0})
    async def answer(context: RunContext):
        async with models[context.sample % len(models)] as model:
            result = await run_loop(context, model=model)
        return {"messages": result.messages, "metadata": {"model": model.name}}

    async def judge(record: Record):
        case = f"Question: {record.messages[0].content}\n\nAnswer: {record.answer}"
        marks = (await models[0].generate(case, system=RUBRIC, output_schema=Marks)).parsed
        return accept(review=marks.review, score=marks.correct + marks.clear)

    await run_job(PROMPTS, "judged.jsonl", answer, samples=max(4, len(models)), validators=[judge], progress=True)
    pairs = await export_dataset("judged.jsonl", "dpo.jsonl", format="dpo", score="score")
    print(f"{pairs.rows} pairs in dpo.jsonl")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
