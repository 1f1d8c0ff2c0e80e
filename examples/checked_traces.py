"""Traces of Pi, each marked with whether the project's check passes afterwards. It needs Pi, Node and bubblewrap.

streamflow run examples/checked_traces.py examples/tasks.jsonl -o traces.jsonl --workspace-from examples/project
"""

from streamflow import PiTracePipeline, Record, RunContext


class Check:
    async def after_run(self, context: RunContext, record: Record) -> None:
        assert context.environment  # every row of a job has one
        checked = await context.environment.run("sh check.sh", timeout=60)
        record.metadata["passed"] = checked.exit_code == 0


pipeline = PiTracePipeline("mock:demo", hooks=Check())
