"""Two Flows on one model. They share its connections and its rate limit."""

import asyncio

from streamflow import Flow, get_model

TOPICS = ["rain", "snow", "fog"]


async def main() -> None:
    async with get_model("mock:demo", rpm=6000) as model:

        def ask(kind: str) -> Flow[str]:
            prompts = Flow(f"Write {kind} about {topic}." for topic in TOPICS)
            return prompts.map(model.generate, concurrency=8).map(lambda reply: reply.text)

        poems, jokes = await asyncio.gather(ask("a poem").collect(), ask("a joke").collect())
    print(*poems, *jokes, sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
