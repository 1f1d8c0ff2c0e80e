"""Add two columns to a table of reviews: each one's sentiment, and the reason for it.

python examples/recipes/add_a_column.py [MODEL]
"""

import asyncio
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from streamflow import ChatPipeline, run_job

REVIEWS = Path(__file__).with_name("reviews.csv")
TEMPLATE = "How does the writer of this review feel about the {{ product }}?\n\n{{ text }}"


@dataclass
class Label:
    reason: str
    sentiment: Literal["positive", "mixed", "negative"]


async def main(model: str = "mock:random") -> None:
    labeller = ChatPipeline(model, output_schema=Label)
    result = await run_job(REVIEWS, "labelled.csv", labeller, template=TEMPLATE, progress=True)
    print(f"{result.records} reviews in labelled.csv")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
