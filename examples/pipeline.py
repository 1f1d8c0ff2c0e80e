"""A pipeline that drafts an answer, revises it, and keeps only the revision.

streamflow run examples/pipeline.py examples/prompts.jsonl -o revised.jsonl
"""

from streamflow import RunContext, as_pipeline, run_loop


@as_pipeline("revised", "mock:demo", system="Be brief.")
async def pipeline(context: RunContext) -> dict[str, object]:
    draft = await run_loop(context)
    revision = await run_loop(context, turns=["Improve your last answer. Reply with only the new one."])
    return {"messages": [*draft.messages[:-1], revision.messages[-1]], "metadata": {"draft": draft.answer}}
