"""Made the journals in the folders of `1/`. Run it there with the Python of release 0.1.0, and only to add a case."""

import asyncio
import gzip
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

from streamflow import AbortedError, CancelToken, ChatPipeline, StreamflowError, get_model, run_job, tool
from streamflow.jobs.validators import unique_answers
from streamflow.testing import MockProvider, ScriptedModel

OUT = "/proc/self/cwd/out.jsonl"  # a journal notes its folder, and this name for it is the same on every machine


async def answer(request):
    if (prompt := request.messages[-1].content) == "hangs":
        await asyncio.sleep(60)
    return "The same" if prompt.startswith("twin") else f"Answer to {prompt}"


def judge(record):
    if record.answer.endswith("unjudged"):
        raise StreamflowError("the judge is away")
    return not record.answer.endswith("rejected")


async def finished():
    """Two samples of each prompt, with every kind of verdict, and rows of two settings."""
    prompts = [{"prompt": text, "tag": 1} for text in ("first", "twin 1", "twin 2", "rejected", "unjudged", "later")]
    options = {"samples": 2, "validators": [judge, unique_answers], "on_failure": "skip"}
    await run_job(prompts[:-1], OUT, ChatPipeline(ScriptedModel(answer)), **options)
    await run_job(prompts, OUT, ChatPipeline(ScriptedModel(answer), system="Be brief."), allow_changes=True, **options)


async def killed():
    """Rows on both sides of one that hangs. All of them are in the write-ahead log."""

    async def die():
        await asyncio.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)

    prompts = [*(f"p{i}" for i in range(10)), "hangs", *(f"p{i}" for i in range(11, 20))]
    await asyncio.gather(run_job(prompts, OUT, ChatPipeline(ScriptedModel(answer))), die())


async def batches():
    """Three rows whose first round called a tool, with their second round out. `batch.json` is that batch."""
    async with MockProvider() as mock:
        drain = CancelToken()

        @tool
        async def look_up(order: str) -> str:
            """Say where an order is."""
            mock.configure(batch_delay=10_000)
            return "shipped"

        model = get_model("m", base_url=mock.url, price=(1e6, 1e6))
        pipeline = ChatPipeline(model, tools=[look_up])
        job = asyncio.create_task(run_job(["a", "b", "c"], OUT, pipeline, batch_api=True, drain=drain))
        while len(mock.batches) < 2 and not job.done():
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)
        drain.cancel()
        with suppress(AbortedError):
            await job
        out = mock.batches[-1]
        requests = [{"custom_id": each.custom_id, "body": json.loads(bytes(each.body))} for each in out.items]
        return {"id": out.id, "file": out.file, "metadata": out.metadata, "requests": requests}


def main():
    if sys.argv[1:]:
        if batch := asyncio.run(globals()[sys.argv[1]]()):
            Path("batch.json").write_text(json.dumps(batch, indent=1) + "\n")
        return
    for case in ("finished", "killed", "batches"):
        if not (kept := Path(case).absolute()).exists():
            kept.mkdir()
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                subprocess.run([sys.executable, __file__, case], check=case != "killed")
                for file in Path().glob("[!.]*"):
                    if ".journal" not in file.name:
                        (kept / file.name).write_bytes(file.read_bytes())
                    elif not file.name.endswith("-shm"):
                        (kept / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))


if __name__ == "__main__":
    main()
