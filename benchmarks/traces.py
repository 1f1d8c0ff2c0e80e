"""What `streamflow trace` adds to starting Pi directly for the same rows.

    python -m benchmarks.traces [--rows 32] [--repeats 3]

Each row gets a copy of one small project, and makes a tool call and an answer against an instant mock, so nothing
hides the overhead. Both sides have one core and a warm compile cache, and are timed as whole commands.
It needs Pi on PATH, or in `.tools`, where `.ci/run` installs it.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter, process_time

from benchmarks.harness import ROOT, STREAMFLOW, Run, Server, Table, interleave, isolate, mock_server, run_client
from streamflow import PiTracePipeline
from streamflow.llm.messages import ToolCall
from streamflow.testing import ScriptedModel, call

MOST_OVERHEAD = 0.15
AT_ONCE = 4
SEED = ROOT / "examples" / "project"
DIRECT_ROW = """
set -e; mkdir -p "$OUT/$0"; cp -R "$SEED" "$OUT/$0/workspace"; cd "$OUT/$0/workspace"
pi --mode json --no-session --provider mock --model any --no-approve --no-extensions --no-skills \
   --no-prompt-templates --no-themes --no-context-files "Task $0" < /dev/null > ../events.jsonl
rm -r "$OUT/$0/workspace"
"""


def direct(folder: Path, server: Server, rows: int) -> Run:
    provider = {"baseUrl": server.url, "api": "openai-completions", "apiKey": "none", "models": [{"id": "any"}]}
    (folder / "models.json").write_text(json.dumps({"providers": {"mock": provider}}))
    with tempfile.TemporaryDirectory() as out:
        env = {"PI_OFFLINE": "1", "PI_CODING_AGENT_DIR": str(folder), "OUT": out, "SEED": str(SEED), "ROW": DIRECT_ROW}
        run = run_client(["sh", "-c", f'seq {rows} | xargs -n 1 -P {AT_ONCE} sh -c "$ROW"'], server, env)
        check(rows, [file.read_text() for file in Path(out).glob("*/events.jsonl")])
    return run


def traced(environment: str, folder: Path, server: Server, rows: int) -> Run:
    prompts, out = folder / "prompts.jsonl", folder / "traces.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": f"Task {row + 1}"}) + "\n" for row in range(rows)))
    model = ["--model", "any", "--base-url", server.url, "--stream"]
    job = ["--environment", environment, "--workspace-from", SEED, "--concurrency", AT_ONCE, "--overwrite"]
    run = run_client([STREAMFLOW, "trace", prompts, "-o", out, *model, *job], server)
    check(rows, out.read_text().splitlines())
    return run


def long_work(table: Table) -> None:
    """Our own CPU time for one row. Pi sends its whole conversation at each step, so a long one costs more a step."""

    async def cost(calls: list[ToolCall], **options: object) -> str:
        began, busy = perf_counter(), process_time()
        await PiTracePipeline(ScriptedModel([*calls, "Done."])).run("Work.", **options)
        return f"{process_time() - busy:.2f} s of our CPU in {perf_counter() - began:.1f} s"

    megabyte = "yes 吾輩は猫である。名前はまだ無い。 | head -c 1000000"
    for steps in (15, 60):
        for case, command in (("a word", "echo word"), ("1 MB", megabyte)):
            calls = [call("bash", command=command) for _ in range(steps)]
            table.row(f"{steps} commands that each print {case}", asyncio.run(cost(calls)))
    large = ROOT / ".tools" / "pi"
    table.row(f"a seed of {len(list(large.rglob('*'))):,} files", asyncio.run(cost([], workspace_from=large)))


def check(rows: int, traces: list[str]) -> None:
    if (answered := sum("read said:" in trace for trace in traces)) != rows:
        raise SystemExit(f"only {answered} of {rows} rows used a tool and were answered")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    isolate()
    os.environ["PATH"] = f"{ROOT}/.tools/node/bin:{ROOT}/.tools/pi/node_modules/.bin:{os.environ['PATH']}"
    ways = {"direct": direct, **{name: partial(traced, name) for name in ("sandbox", "filesystem")}}
    with tempfile.TemporaryDirectory() as folder, mock_server() as server:
        os.environ |= {"XDG_CACHE_HOME": folder, "NODE_COMPILE_CACHE": f"{folder}/node"}
        for way in ways.values():
            way(Path(folder), server, 1)
        contenders = {name: partial(way, Path(folder), server, given.rows) for name, way in ways.items()}
        runs, table = interleave(contenders, given.repeats), Table()
        long_work(table)
    base = runs.pop("direct").wall
    table.row(f"Pi started directly, {given.rows} rows", f"{base:.1f} s")
    for name, run in runs.items():
        overhead = run.wall / base - 1
        figure = f"{run.wall:.1f} s, {overhead:+.1%}"
        table.row(f"streamflow trace, {name}", figure, f"under +{MOST_OVERHEAD:.0%}", overhead < MOST_OVERHEAD)
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
