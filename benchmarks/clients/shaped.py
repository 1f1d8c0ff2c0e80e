"""The pipeline that the variable SHAPE describes. `streamflow run` takes this file, and so does Python."""

import asyncio
import json
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

from streamflow import ChatPipeline, Tool, get_model, run_job

EMAIL = re.compile(r"@\w+\.\w+")


class EveryHook:
    def before_run(self, *subject: object) -> None:
        pass

    on_message = prepare_step = on_tool_call = on_tool_result = after_run = on_event = before_run


def fields(count: int) -> dict[str, Any]:
    properties = {f"field_{n}": {"type": "string", "description": "What the customer wrote."} for n in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def settings(
    tools: int = 0, found: int = 1, schema: int = 0, hooks: bool = False, redact: bool = False, **options: Any
) -> dict[str, Any]:
    """There are so many `tools`, each of which returns `found` orders, and so many fields in the answer's `schema`."""
    orders = [{"id": n, "status": "shipped", "note": "Left with a neighbour at number 12."} for n in range(found)]

    async def search(arguments: dict[str, Any]) -> Any:
        return orders

    return options | {
        "tools": [Tool(f"search_{n}", "Search the orders. " * 10, fields(5), search) for n in range(tools)],
        "output_schema": fields(schema) if schema else None,
        "hooks": [EveryHook()] if hooks else [],
        "redact": partial(EMAIL.sub, "@") if redact else None,
    }


async def chat(prompts: str, out: str, concurrency: str) -> None:
    """Each row is a chat of its own, saved when it is over."""
    from streamflow import ChatSession

    async def worker() -> None:
        for line in lines:
            session = ChatSession(model, **chosen)
            for turn in json.loads(line)["prompt"]:
                await session.send(turn)
            file.write(session.to_json().replace("\n", "") + "\n")

    with Path(prompts).open("rb") as lines, Path(out).open("w") as file:
        async with model:
            await asyncio.gather(*[worker() for _ in range(int(concurrency))])


shape = json.loads(os.environ["SHAPE"])
model = get_model("m", base_url=shape.pop("url"), context_window=shape.pop("context_window", None))
chosen = settings(**shape)
pipeline = ChatPipeline(model, max_steps=10_000, **chosen)

if __name__ == "__main__":
    if sys.argv[1] == "chat":
        asyncio.run(chat(*sys.argv[2:]))
    else:
        prompts, out, concurrency, *events = sys.argv[2:]
        asyncio.run(run_job(prompts, out, pipeline, concurrency=int(concurrency), events=events[1] if events else None))
