"""`run_bench`: every endpoint at every load, the report and its files."""

import os
import sqlite3
from asyncio import to_thread
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path
from time import perf_counter
from typing import Any, BinaryIO, Unpack

import msgspec
from msgspec.structs import asdict, replace

from streamflow.atomic import atomic_write, same_file
from streamflow.bench.load import LoadGenerator, PipelineWork, Rig, Work
from streamflow.bench.options import FileOptions, LoadOptions, TargetOptions, WorkOptions
from streamflow.bench.page import render
from streamflow.bench.prompts import Replayed, Source, Synthetic
from streamflow.bench.report import FORMULAS, Report, Run
from streamflow.bench.tally import Tally
from streamflow.bench.targets import Sample, Target, make_targets
from streamflow.bench.traces import Trace
from streamflow.bench.verdicts import Baseline, highest_met, next_level, parse_objectives
from streamflow.errors import AbortedError, ConfigError, ConflictError
from streamflow.flow import CancelToken
from streamflow.jobs.budget import BudgetAccount, Spend
from streamflow.jobs.inputs import InputOptions, PromptSource
from streamflow.jobs.pipelines.pipeline import Pipeline
from streamflow.jobs.rows import InputError, Reason
from streamflow.keywords import BenchKeywords
from streamflow.llm.config import resolved
from streamflow.llm.model import Model
from streamflow.options import refuse_unknown

_MOST_PROMPTS = 20_000
_STRUCTS = (TargetOptions, WorkOptions, LoadOptions, InputOptions, FileOptions)
_STALL_SECONDS = 600.0  # for a pipeline's other models, which do retry
_BLOCK = 1 << 18
_MARK = b"send_delay_ms"  # near the end of every kind of file: among the formulas, or on the last line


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
    _check(shape, load, reading, targets, has_prompts=prompts is not None, has_pipeline=pipeline is not None)
    baseline = await to_thread(Baseline, load.baseline, load, [t.name for t in targets]) if load.baseline else None
    token = token or CancelToken()
    budget = BudgetAccount(load.budget, Spend(), stall_timeout=_STALL_SECONDS, draining=token, concurrency=None)
    work = Work(embed=bool(shape.embed)) if pipeline is None else PipelineWork(pipeline, budget, token)
    async with AsyncExitStack() as stack:
        with token.scope():
            source = await _source(stack, prompts, shape, load, reading, capped=not (pipeline or shape.embed))
        described = source.description | {"embed": shape.embed, "pipeline": pipeline.name if pipeline else None}
        inputs = [Path(name) for name in (prompts, load.trace, load.baseline) if isinstance(name, str | os.PathLike)]
        files = await stack.enter_async_context(open_files(paths, inputs))
        for resource in (*targets, work):
            await stack.enter_async_context(resource)
        log, began = files.log if paths.jsonl else None, datetime.now(UTC)
        rig = Rig(load, source, shape.embed, work, budget, token, log, perf_counter())
        results = await _measure(rig, targets, on_run)
        report = _report(rig, targets, [run for run, _ in results], described, began)
        if baseline is not None:
            report = baseline.compared(report)
        await to_thread(files.finish, report, [tally for _, tally in results])
    return report


def _check(
    work: WorkOptions,
    load: LoadOptions,
    reading: InputOptions,
    targets: list[Target],
    *,
    has_prompts: bool,
    has_pipeline: bool,
) -> None:
    """Refuse options that would be ignored."""
    has_file, is_streamed = has_prompts or load.trace, not work.embed and all(each.streams for each in targets)
    needs_stream = any(each.metric in ("ttft_ms", "first_answer_ms", "tpot_ms") for each in parse_objectives(load.slo))
    problems = {
        "--reuse-prompts and the input's flags need --prompts or --trace": (
            not has_file and (work.reuse_prompts or reading != InputOptions())
        ),
        "--input-tokens, --prefix-tokens and --turns shape synthetic prompts: drop them, or the file": (
            has_file and (work.input_tokens or work.prefix_tokens or work.turns != 1)
        ),
        "a --trace is the whole work: drop --prompts, --pipeline and --embed": (
            load.trace and (has_prompts or has_pipeline or work.embed)
        ),
        "embeddings have no replies: drop --max-tokens, --turns and --pipeline": (
            work.embed and (work.max_tokens or work.turns != 1 or has_pipeline)
        ),
        "a pipeline takes its turns at its own pace: drop --think-time": has_pipeline and work.think_time,
        "only a streamed reply has a TTFT or a TPOT: set the --slo on latency": needs_stream and not is_streamed,
    }
    if problem := next((text for text, found in problems.items() if found), None):
        raise ConfigError(problem)


async def _source(
    stack: AsyncExitStack,
    prompts: PromptSource | None,
    work: WorkOptions,
    load: LoadOptions,
    reading: InputOptions,
    capped: bool,
) -> Source:
    """A trace, synthetic prompts, or as many of `prompts` as the longest run can use."""
    try:
        if load.trace:
            trace = Trace(stack.enter_context(closing(sqlite3.connect(""))), work, load.seed)
            await trace.read(load.trace, reading)
            return trace
        if prompts is None:
            return Synthetic(work, load.seed, capped)
        usable = _MOST_PROMPTS if load.duration or load.slo else load.requests_at(max(load.levels)) * (work.embed or 1)
        limit = reading.limit or min(usable, _MOST_PROMPTS)
        return await Replayed.read(prompts, replace(reading, limit=limit), work, load.seed)
    except InputError as error:
        raise ConfigError(str(error)) from None


async def _measure(rig: Rig, targets: list[Target], on_run: Callable[[Run], object] | None) -> list[tuple[Run, Tally]]:
    """Each run with its tally, by endpoint and then by load."""
    results: dict[str, list[tuple[Run, Tally]]] = {target.name: [] for target in targets}
    while rig.stop is None:
        levels = [next_level(rig.options, [run for run, _ in results[target.name]]) for target in targets]
        compared = len(targets) > 1
        loads = [LoadGenerator(rig, t, level, compared) for t, level in zip(targets, levels, strict=True) if level]
        if not loads:
            break
        try:
            await _interleave(rig, loads)
        except AbortedError as error:
            rig.stop = error
        for load in loads:
            if load.tally.requests or rig.stop is None:
                run = load.run()
                results[run.name].append((run, load.tally))
                if on_run is not None:
                    await resolved(on_run(run))
    return [pair for done in results.values() for pair in sorted(done, key=lambda pair: pair[0].level)]


async def _interleave(rig: Rig, loads: list[LoadGenerator]) -> None:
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
        passed = all(run.latency_ms.count and (run.slo_met or not run.slo) for run in runs)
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


class Files:
    """`opened` is by the option's name. Samples are written a block at a time, off the loop."""

    def __init__(self, opened: dict[str, BinaryIO]) -> None:
        self._opened = opened
        self._lines = bytearray()
        self._encode = msgspec.json.Encoder().encode

    async def log(self, sample: Sample) -> None:
        self._lines += self._encode(sample) + b"\n"
        if len(self._lines) >= _BLOCK:
            block, self._lines = self._lines, bytearray()
            await to_thread(self._opened["jsonl"].write, block)

    def finish(self, report: Report, tallies: list[Tally]) -> None:
        """Write the rest. `tallies` are in the order of the report's runs. It blocks."""
        if file := self._opened.get("jsonl"):
            file.write(self._lines)
        if file := self._opened.get("json"):
            file.write(msgspec.json.format(self._encode(report)) + b"\n")
        if file := self._opened.get("html"):
            file.write(render(report, tallies).encode(errors="replace"))


@asynccontextmanager
async def open_files(options: FileOptions, inputs: Iterable[Path]) -> AsyncIterator[Files]:
    paths = {kind: Path(name) for kind, name in asdict(options).items() if name}
    for one, other in combinations([*inputs, *paths.values()], 2):
        if same_file(one, other):
            raise ConflictError(f"{other} is named twice, and would be overwritten; choose another name")
    with ExitStack() as stack:
        opened = {}
        for kind, path in paths.items():
            try:
                _check_ours(path)
                opened[kind] = stack.enter_context(atomic_write(path))
            except OSError as error:
                raise ConfigError(f"{path} cannot be written: {error.strerror}") from None
        yield Files(opened)
        await to_thread(stack.pop_all().close)


def _check_ours(path: Path) -> None:
    """`--jsonl` is easily taken for the input's flag."""
    if path.is_file() and (size := path.stat().st_size):
        with path.open("rb") as file:
            file.seek(max(size - _BLOCK, 0))
            if _MARK not in file.read():
                raise ConflictError(f"{path} exists and is not from a benchmark; move it, or choose another name")
