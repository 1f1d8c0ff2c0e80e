"""Rows of eight turns with pauses, over several replicas: `conversations.py ROWS LOG sticky|load URL...`."""

import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path

from streamflow import as_pipeline, get_model, run_job, run_loop
from streamflow.providers.pacing import load_balancer

rows, log, routing, *urls = sys.argv[1:]
if routing == "load":
    load_balancer._is_overloaded = lambda home, best, times: True


@as_pipeline("conversations", get_model("m", base_url=urls, log_requests=log))
async def pipeline(context):
    chance = random.Random(context.prompt)
    await run_loop(context)
    for turn in range(7):
        await asyncio.sleep(chance.uniform(0, 0.2))
        await run_loop(context, turns=[f"Question {turn}"])


with tempfile.TemporaryDirectory() as folder:
    began = time.perf_counter()
    prompts = [f"Row {number}" + " document" * 1200 for number in range(int(rows))]
    asyncio.run(run_job(prompts, Path(folder, "out.jsonl"), pipeline))
    print(time.perf_counter() - began)
