"""Answer each problem eight times, keep the answers that reach its `gold` number, and write SFT and DPO files.

python examples/recipes/rejection_sampling.py [MODEL]
"""

import asyncio
import re
import sys
from pathlib import Path

from streamflow import ChatPipeline, Record, export_dataset, run_job

PROBLEMS = Path(__file__).with_name("problems.jsonl")
SYSTEM = "Work through the problem step by step. End with the result, in digits."


def correct(record: Record) -> str | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", record.answer.replace(",", ""))
    gold = float(record.metadata["input"]["gold"])
    return None if numbers and float(numbers[-1]) == gold else f"it does not end with {gold:g}"


async def main(model: str = "mock:random") -> None:
    solver = ChatPipeline(model, system=SYSTEM, parameters={"seed": 0})
    await run_job(PROBLEMS, "solutions.jsonl", solver, samples=8, validators=[correct], progress=True)
    sft = await export_dataset("solutions.jsonl", "sft.jsonl", format="trl", best=2)
    dpo = await export_dataset("solutions.jsonl", "dpo.jsonl", format="dpo")
    print(f"{sft.rows} solutions in sft.jsonl, and {dpo.rows} pairs in dpo.jsonl")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
