"""Magpie: a chat model that is given only the start of a user's turn invents the question. Then it answers it.

python examples/recipes/magpie.py [MODEL]
"""

import asyncio
import sys
from itertools import count

from streamflow import ChatPipeline, Flow, RunContext, as_pipeline, as_stage, distinct, get_model

# The model's own chat template, up to where the user speaks. This is ChatML, as Qwen and SmolLM use it.
OPENING = "<|im_start|>system\nYou answer short questions about science.<|im_end|>\n<|im_start|>user\n"
END_OF_TURN = "<|im_end|>"


@as_pipeline("questions")
async def questions(context: RunContext):
    seed = context.metadata["seed"]
    reply = await context.model.generate(OPENING, stop=[END_OF_TURN], max_tokens=40, temperature=1.0, seed=seed)
    if reply.stop_reason == "stop" and reply.text.strip():  # one that was cut off is no question
        yield {"prompt": reply.text.strip()}


async def main(model: str = "mock:random") -> None:
    asker = questions.with_model(get_model(model, api="completions"))
    answerer = ChatPipeline(model, system="Answer in one or two sentences.", max_tokens=200)
    rows = await (
        Flow({"seed": seed} for seed in count())
        .pipe(as_stage(asker, "questions.jsonl"))
        .pipe(distinct("prompt", near=0.7))
        .pipe(as_stage(answerer, "magpie.jsonl", target=5, progress=True))
        .collect()
    )
    print(f"{len(rows)} conversations in magpie.jsonl")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
