"""Topics to questions to exactly 30 answers. Near-duplicates and test questions go before any answer is bought.

python examples/recipes/topics_to_answers.py [MODEL]
"""

import asyncio
import sys
from itertools import count
from pathlib import Path

from streamflow import ChatPipeline, Flow, RunContext, as_pipeline, as_stage, distinct

TOPICS = ["tides", "bees", "bread", "bridges"]
TEST_SET = Path(__file__).with_name("test_set.jsonl")


@as_pipeline("questions")
async def questions(context: RunContext):
    topic, seed = context.metadata["topic"], context.metadata["round"]
    ask = f"Write five varied questions that a curious adult might ask about {topic}. Each must stand on its own."
    reply = await context.model.generate(ask, output_schema=list[str], seed=seed)
    for question in reply.parsed:
        yield {"prompt": question, "topic": topic}


async def main(model: str = "mock:random") -> None:
    answers = await (
        Flow({"topic": topic, "round": number} for number in count() for topic in TOPICS)
        .pipe(as_stage(questions.with_model(model), "questions.jsonl", concurrency=4))
        .pipe(distinct("prompt", near=0.8, against=TEST_SET))
        .pipe(as_stage(ChatPipeline(model), "answers.jsonl", target=30, progress=True))
        .collect()
    )
    print(f"{len(answers)} answers in answers.jsonl")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
