"""`run_bench`: every endpoint at every load, and the report."""

import os
from asyncio import to_thread
from collections.abc import Callable
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter
from typing import Any

from msgspec.structs import asdict

from streamflow.bench.files import open_files
from streamflow.bench.load import Load, Rig
from streamflow.bench.options import FileOptions, LoadOptions, TargetOptions, WorkOptions
from streamflow.bench.prompts import Prompts, Replayed, Synthetic
from streamflow.bench.report import FORMULAS, Report, Run
from streamflow.bench.slo import parse_objectives
from streamflow.bench.sweep import highest_met, next_level
from streamflow.bench.tally import Tally
from streamflow.bench.targets import Target, make_targets
from streamflow.bench.work import PipelineWork, Work
from streamflow.errors import AbortedError, ConfigError
from streamflow.flow import CancelToken
from streamflow.jobs.budget import Budget, Spend
from streamflow.jobs.inputs import InputOptions, PromptSource
from streamflow.jobs.pipeline import Pipeline
from streamflow.jobs.rows import Reason
from streamflow.llm.hooks import resolved
from streamflow.llm.model import Model
from streamflow.options import refuse_unknown

_INPUT_TOKENS, _OUTPUT_TOKENS = 512, 128
_STRUCTS = (TargetOptions, WorkOptions, LoadOptions, InputOptions, FileOptions)
_STALL_SECONDS = 600.0  # for a pipeline's other models, which do retry

Results = dict[str, list[tuple[Run, Tally]]]


async def run_bench(
    model: str | Model | None = None,
    *,
    prompts: PromptSource | None = None,
    pipeline: Pipeline | None = None,
    token: CancelToken | None = None,
    on_run: Callable[[Run], object] | None = None,
    **options: Any,
) -> Report:
    """Measure `model`, or each of `endpoints`. `options` are the flags of `streamflow bench`, as keywords.

    `on_run`, sync or async, gets each run as it ends. If the budget, a refused key or `token` stops the benchmark, the
    report holds what was measured and says why in `stopped`; if nothing was measured, the error is raised.
    """
    refuse_unknown(options, (name for struct in _STRUCTS for name in struct.__struct_fields__))
    targets = make_targets(model, TargetOptions.take(options), pipeline.model if pipeline else None)
    shape, plan, reading = WorkOptions.take(options), LoadOptions.take(options), InputOptions.take(options)
    paths = FileOptions.take(options)
    parse_objectives(plan.slo)
    token = token or CancelToken()
    budget = Budget(plan.budget, Spend(), stall_timeout=_STALL_SECONDS, draining=token, concurrency=None)
    with token.scope():
        asked = await _prompts(prompts, shape, reading)
    synthetic = prompts is None and pipeline is None
    length = shape.output_tokens or (_OUTPUT_TOKENS if synthetic else None)
    work = Work(length) if pipeline is None else PipelineWork(pipeline, length, budget, token)
    created_at = datetime.now(UTC).isoformat(timespec="seconds")
    async with AsyncExitStack() as stack:
        inputs = [Path(prompts)] if isinstance(prompts, str | os.PathLike) else []
        files = await stack.enter_async_context(open_files(paths, inputs))
        for resource in (*targets, work):
            await stack.enter_async_context(resource)
        rig = Rig(plan, asked, work, budget, token, files.log if paths.jsonl else None, perf_counter())
        results = await _measure(rig, targets, length if synthetic else None, on_run)
        if rig.stop is not None and not any(run.latency_ms.count for done in results.values() for run, _ in done):
            raise rig.stop
        ordered = [pair for done in results.values() for pair in sorted(done, key=lambda pair: pair[0].level)]
        runs = [run for run, _ in ordered]
        highest = {name: highest_met([run for run, _ in done]) for name, done in results.items()} if plan.slo else {}
        sound = (
            all(highest.values()) if plan.sweep else all(r.latency_ms.count and r.slo_met is not False for r in runs)
        )
        described = asked.description | {"output_tokens": length, "pipeline": pipeline.name if pipeline else None}
        report = Report(
            created_at=created_at,
            passed=rig.stop is None and sound,
            stopped=None if rig.stop is None else Reason.of(rig.stop).message,
            highest_load=highest,
            cost_usd=budget.spend.usage.cost_usd,
            runs=runs,
            endpoints={target.name: target.description for target in targets},
            settings={"work": described, "load": asdict(plan)},
            formulas=FORMULAS,
        )
        await to_thread(files.finish, report, [tally for _, tally in ordered])
    return report


async def _prompts(source: PromptSource | None, shape: WorkOptions, reading: InputOptions) -> Prompts:
    if source is None:
        if shape.reuse_prompts or reading != InputOptions():
            raise ConfigError("--reuse-prompts and the input's flags need --prompts")
        return Synthetic(shape.input_tokens or _INPUT_TOKENS, shape.prefix_tokens)
    if shape.input_tokens or shape.prefix_tokens:
        raise ConfigError("--input-tokens and --prefix-tokens shape synthetic prompts: drop them or --prompts")
    return await Replayed.read(source, reading, tagged=not shape.reuse_prompts)


async def _measure(
    rig: Rig, targets: list[Target], tokens_asked: int | None, on_run: Callable[[Run], object] | None
) -> Results:
    results: Results = {target.name: [] for target in targets}
    while rig.stop is None:
        levels = [next_level(rig.options, [run for run, _ in results[target.name]]) for target in targets]
        loads = [Load(rig, t, level, len(targets) > 1) for t, level in zip(targets, levels, strict=True) if level]
        if not loads:
            break
        try:
            await _interleave(rig, loads)
        except AbortedError as error:
            rig.stop = error
        for load in loads:
            if load.tally.requests or rig.stop is None:
                run = load.run(tokens_asked)
                results[run.name].append((run, load.tally))
                if on_run is not None:
                    await resolved(on_run(run))
    return results


async def _interleave(rig: Rig, loads: list[Load]) -> None:
    """One endpoint at a time, so that none disturbs another, and there and back, so that drift favours none."""
    for turn in range(max(load.rounds for load in loads)):
        for load in loads[:: -1 if turn % 2 else 1]:
            if turn < load.rounds and rig.stop is None:
                await load.send_round()
