import asyncio
import json
import sys
from pathlib import Path

from streamflow import ChatPipeline, run_job
from streamflow.providers.scripted import last_prompt
from streamflow.testing import ScriptedModel


def read(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def numbered(count):
    return [f"p{i}" for i in range(count)]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


class Desk:
    """A folder with a job in it, and a model whose every answer is different: "PROMPT#N" for the Nth bought."""

    def __init__(self, folder):
        self.folder = folder
        self.prompts, self.out = folder / "prompts.jsonl", folder / "out.jsonl"
        self.errors, self.partial, self.journal = (
            folder / f"out.jsonl.{end}" for end in ("errors", "partial", "journal")
        )
        self.bought = []
        self.before_answer = None

    def write(self, prompts):
        rows = [{"prompt": each} if isinstance(each, str) else each for each in prompts]
        self.prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def pipeline(self, **options):
        return ChatPipeline(ScriptedModel(self._answer), **options)

    async def run(self, prompts=None, pipeline=None, **options):
        if prompts is not None:
            self.write(prompts)
        return await run_job(self.prompts, self.out, pipeline or self.pipeline(), **options)

    @property
    def rows(self):
        return read(self.out)

    @property
    def answers(self):
        return [row["messages"][-1]["content"] for row in self.rows]

    @property
    def asked(self):
        return [answer.partition("#")[0] for answer in self.answers]

    def files(self):
        return sorted(path.name for path in self.folder.iterdir())

    def command(self, url, *flags):
        return ["generate", str(self.prompts), "-o", str(self.out), "--model", "m", "--base-url", url, *flags]

    async def _answer(self, request):
        prompt = last_prompt(request)
        if self.before_answer is not None and asyncio.iscoroutine(result := self.before_answer(prompt)):
            await result
        self.bought.append(prompt)
        return f"{prompt}#{len(self.bought)}"


def failing(error, *prompts):
    def check(prompt):
        if not prompts or prompt in prompts:
            raise error

    return check


async def start(arguments, prelude="", **options):
    """The CLI in a process of its own, after `prelude` has run there."""
    code = f"{prelude}\nfrom streamflow.cli import main\nmain()"
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    return await asyncio.create_subprocess_exec(sys.executable, "-c", code, *arguments, **pipes | options)


async def cli(arguments, prelude="", **options):
    process = await start(arguments, prelude, **options)
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()
