"""A simulated customer talks to an agent with a tool. A dialogue is kept only if the right booking was made.

python examples/recipes/tool_dialogues.py [MODEL]
"""

import asyncio
import sys

from streamflow import ChatSession, RunContext, ToolContext, as_pipeline, run_job, run_loop, tool

GOALS = [{"guests": guests} for guests in (2, 3, 4, 5)]
CUSTOMER = "You are a customer who wants a table for {guests}. Say how many only if asked. Once booked, say goodbye."


@tool
def book_table(guests: int, context: ToolContext) -> str:
    """Book a table for tonight, in place of any earlier booking."""
    context.run.state["guests"] = guests
    return f"Booked for {guests}."


@as_pipeline("bookings", tools=[book_table], system="You take a restaurant's bookings.", parameters={"seed": 0})
async def dialogue(context: RunContext):
    customer = ChatSession(context.model, CUSTOMER.format(**context.metadata), parameters={"seed": context.sample})
    heard = "Good evening. How can I help?"
    for _ in range(4):
        heard = (await run_loop(context, turns=[said := await customer.send(heard)])).answer
        if "goodbye" in said.lower():
            break
    return {"messages": context.messages, "metadata": {"met": context.state == context.metadata}}


async def main(model: str = "mock:random") -> None:
    agent, checks = dialogue.with_model(model), [lambda record: record.metadata["met"] or "the goal was not met"]
    result = await run_job(GOALS, "dialogues.jsonl", agent, samples=5, validators=checks, progress=True)
    print(f"{result.records} dialogues in dialogues.jsonl")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
