"""`run_bench`: every endpoint at every load, and the report."""

import os
from asyncio import to_thread
from collections.abc import Callable
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter
from typing import Any, Unpack

from msgspec.structs import asdict

from streamflow.bench.files import open_files
from streamflow.bench.load import Load, Rig
from streamflow.bench.options import FileOptions, LoadOptions, TargetOptions, WorkOptions
from streamflow.bench.prompts import make_prompts
from streamflow.bench.report import FORMULAS, Report, Run
from streamflow.bench.slo import parse_objectives
from streamflow.bench.sweep import highest_met, next_level
from streamflow.bench.tally import Tally
from streamflow.bench.targets import Target, make_targets
from streamflow.bench.work import PipelineWork, Work
from streamflow.errors import AbortedError
from streamflow.flow import CancelToken
from streamflow.jobs.budget import BudgetAccount, Spend
from streamflow.jobs.inputs import InputOptions, PromptSource
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.rows import Reason
from streamflow.keywords import BenchKeywords
from streamflow.llm.hooks import resolved
from streamflow.llm.model import Model
from streamflow.options import refuse_unknown

_SYNTHETIC_MAX_TOKENS = 128
_STRUCTS = (TargetOptions, WorkOptions, LoadOptions, InputOptions, FileOptions)
_STALL_SECONDS = 600.0  # for a pipeline's other models, which do retry


async def run_bench(
    model: str | Model | None = None,
    *,
    prompts: PromptSource | None = None,
    pipeline: Pipeline | None = None,
    token: CancelToken | None = None,
    on_run: Callable[[Run], object] | None = None,
    **options: Unpack[BenchKeywords],
) -> Report:
    """Measure `model`, or each of `endpoints`. `options` are the flags of `streamflow bench`, as keywords.

    `on_run`, sync or async, gets each run as it ends. If the budget, a refused key or `token` stops the benchmark, the
    report holds what was measured and says why in `stopped`; if nothing was measured, the error is raised.
    """
    refuse_unknown(options, (name for struct in _STRUCTS for name in struct.__struct_fields__))
    given: dict[str, Any] = {**options}
    targets = make_targets(model, TargetOptions.take(given), pipeline.model if pipeline else None)
    shape, load, reading = WorkOptions.take(given), LoadOptions.take(given), InputOptions.take(given)
    paths = FileOptions.take(given)
    parse_objectives(load.slo)
    token = token or CancelToken()
    budget = BudgetAccount(load.budget, Spend(), stall_timeout=_STALL_SECONDS, draining=token, concurrency=None)
    with token.scope():
        asked = await make_prompts(prompts, shape, load, reading)
    synthetic = prompts is None and pipeline is None
    max_tokens = shape.max_tokens or (_SYNTHETIC_MAX_TOKENS if synthetic else None)
    work = Work(max_tokens) if pipeline is None else PipelineWork(pipeline, max_tokens, budget, token)
    described = asked.description | {"max_tokens": max_tokens, "pipeline": pipeline.name if pipeline else None}
    began = datetime.now(UTC)
    async with AsyncExitStack() as stack:
        inputs = [Path(prompts)] if isinstance(prompts, str | os.PathLike) else []
        files = await stack.enter_async_context(open_files(paths, inputs))
        for resource in (*targets, work):
            await stack.enter_async_context(resource)
        rig = Rig(load, asked, work, budget, token, files.log if paths.jsonl else None, perf_counter())
        results = await _measure(rig, targets, max_tokens if synthetic else None, on_run)
        report = _report(rig, targets, [run for run, _ in results], described, began)
        await to_thread(files.finish, report, [tally for _, tally in results])
    return report


async def _measure(
    rig: Rig, targets: list[Target], tokens_asked: int | None, on_run: Callable[[Run], object] | None
) -> list[tuple[Run, Tally]]:
    """Each run with its tally, by endpoint and then by load."""
    results: dict[str, list[tuple[Run, Tally]]] = {target.name: [] for target in targets}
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
    return [pair for done in results.values() for pair in sorted(done, key=lambda pair: pair[0].level)]


async def _interleave(rig: Rig, loads: list[Load]) -> None:
    """One endpoint at a time, so that none disturbs another, and there and back, so that drift favours none."""
    for turn in range(max(load.rounds for load in loads)):
        for load in loads[:: -1 if turn % 2 else 1]:
            if turn < load.rounds and rig.stop is None:
                await load.send_round()


def _report(rig: Rig, targets: list[Target], runs: list[Run], work: dict[str, Any], began: datetime) -> Report:
    if rig.stop is not None and not any(run.latency_ms.count for run in runs):
        raise rig.stop
    highest = {target.name: highest_met([run for run in runs if run.name == target.name]) for target in targets}
    if rig.options.sweep:
        passed = all(highest.values())
    else:
        passed = all(run.latency_ms.count and run.slo_met is not False for run in runs)
    return Report(
        created_at=began.isoformat(timespec="seconds"),
        passed=passed and rig.stop is None,
        stopped=None if rig.stop is None else Reason.of(rig.stop).message,
        highest_load=highest if rig.options.slo else {},
        cost_usd=rig.budget.spend.usage.cost_usd,
        runs=runs,
        endpoints={target.name: target.description for target in targets},
        settings={"work": work, "load": asdict(rig.options)},
        formulas=FORMULAS,
    )
