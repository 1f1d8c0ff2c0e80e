"""A dry run: everything that can be checked or estimated with nothing sent."""

from collections.abc import Iterable
from contextlib import aclosing
from typing import Any, Unpack

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamflow.atomic import StrPath
from streamflow.jobs.inputs import PromptSource
from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.journal.matching import PromptBatch, in_batches, source_of
from streamflow.jobs.journal.scheduling import Finished, Scheduler
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.pipeline import Pipeline
from streamflow.jobs.rows import Prompt, Row
from streamflow.jobs.run import job_reader, opened_job
from streamflow.jobs.validators import Validator
from streamflow.keywords import RunJobKeywords
from streamflow.llm.errors import StepLimitError
from streamflow.llm.messages import UserMessage
from streamflow.llm.model import OUTPUT_CAPS, Request
from streamflow.llm.request import estimate_message, estimate_request
from streamflow.llm.usage import Usage
from streamflow.masking import mask_all
from streamflow.providers.metering import unpriced
from streamflow.providers.prices import BATCH_SHARE
from streamflow.providers.retry import RetryingModel

_BAD_LINES_SHOWN = 10


class Preview(Struct):
    """Estimates count one request a turn, for the rows that the journal has no answer for.

    `kept` rows need no model. `resumed` ones have saved calls, so they cost less, or nothing. `likely_cost_usd` is what
    the rows to run would cost at the job's average so far. `reading` says which of the input's columns are used.

    Completion tokens, and the part of the cost that they make, are the most that the output cap allows; with no cap
    they are None, and the cost is that of the prompts alone.
    """

    rows: int = 0
    bad_rows: int = 0
    problems: list[str] = []
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    cost_usd: float | None = None
    first_request: Any = None
    kept: int = 0
    resumed: int = 0
    likely_cost_usd: float | None = None
    reading: str | None = None


async def preview_job(
    prompts: PromptSource,
    output: StrPath,
    pipeline: Pipeline,
    *,
    validators: Iterable[Validator] = (),
    **options: Unpack[RunJobKeywords],
) -> Preview:
    """Read the whole input and raise what `run_job` would raise before its first request. It leaves nothing behind."""
    given: dict[str, Any] = {**options}
    reader = job_reader(prompts, output, pipeline, InputOptions.take(given))
    pipeline.config.compile()
    async with opened_job(output, pipeline, given, validators, reader.paths, dry_run=True) as job:
        chosen, journal = job.options, job.journal
        if not chosen.ray:  # there it is for the workers to open
            async with job.environment:
                pass
        estimator, scheduler = _Estimator(pipeline, chosen), Scheduler(journal, chosen)

        async def begin(batch: PromptBatch) -> None:
            if not journal.begun:
                await journal.begin(source_of(batch), job.scope.logger)

        async with in_batches(reader).tap(begin).open() as batches, aclosing(scheduler.plan(batches)) as plan:
            async for steps in plan:
                for step in steps:
                    estimator.add(step)
        scheduler.end(may_be_shorter=chosen.allow_changes or chosen.overwrite or chosen.target is not None)
    return replace(estimator.preview(journal.spend.usage.cost_usd), reading=reader.describe())


class _Estimator:
    def __init__(self, pipeline: Pipeline, options: JobOptions) -> None:
        self._pipeline, self._preview = pipeline, Preview(completion_tokens=0)
        self._price = pipeline.model.price if isinstance(pipeline.model, RetryingModel) else None
        self._share = BATCH_SHARE if options.batch_api else 1.0
        self._budgeted = options.budget is not None and pipeline.model is not None
        if self._budgeted and self._price is None:
            raise unpriced(pipeline.description["model"])
        self._last: tuple[Prompt, list[Usage], bool] | None = None  # the samples of a prompt share an estimate

    def add(self, step: Row | Finished) -> None:
        preview = self._preview
        preview.rows += step.rows if isinstance(step, Finished) else 1
        if isinstance(step, Finished):
            preview.kept += step.rows
        elif step.saved_record is not None or step.saved_parts is not None:
            preview.kept += 1
        elif (error := step.prompt.error or self._too_many_turns(step.prompt)) is not None:
            preview.bad_rows += 1
            if len(preview.problems) < _BAD_LINES_SHOWN and str(error) not in preview.problems:
                preview.problems.append(str(error))
        else:
            preview.resumed += bool(step.calls or step.earlier)
            self._add_requests(step.prompt)

    def preview(self, spent: float | None) -> Preview:
        """`spent` is what the job has cost so far."""
        preview = self._preview
        if self._price is not None:
            preview.cost_usd = (preview.cost_usd or 0.0) * self._share
        if spent and preview.kept:
            preview.likely_cost_usd = spent / preview.kept * (preview.rows - preview.kept - preview.bad_rows)
        return preview

    def _too_many_turns(self, prompt: Prompt) -> str | None:
        try:
            self._pipeline.config.check_turns(len(prompt.turns))
        except StepLimitError as error:
            return f"{prompt.place}: {error}"
        return None

    def _add_requests(self, prompt: Prompt) -> None:
        preview, price = self._preview, self._price
        if self._last is None or self._last[0] is not prompt:
            config = self._pipeline.config.for_row(prompt.tools, prompt.parameters)
            request = config.first_request(prompt.opening, prompt.turns)
            cap: Any = next(filter(None, map(config.parameters.get, OUTPUT_CAPS)), None)
            if self._budgeted and price is not None:
                price.worst(request)  # refuses what has no bound
            preview.first_request = preview.first_request or _shown(self._pipeline, request)
            self._last = prompt, _estimate(prompt, request, cap), bool(cap)
        _, usages, capped = self._last
        for usage in usages:
            preview.requests += 1
            preview.prompt_tokens += usage.prompt_tokens or 0
            if preview.completion_tokens is not None:
                preview.completion_tokens = (
                    preview.completion_tokens + (usage.completion_tokens or 0) if capped else None
                )
            if price is not None:
                preview.cost_usd = (preview.cost_usd or 0.0) + (price.cost(usage) or 0.0)


def _estimate(prompt: Prompt, request: Request, cap: int | None) -> list[Usage]:
    sizes = [estimate_request(request)]
    for turn in prompt.turns[1:]:
        sizes.append(sizes[-1] + (cap or 0) + estimate_message(UserMessage(turn)))
    return [Usage(size, cap or 0) for size in sizes]


def _shown(pipeline: Pipeline, request: Request) -> Any:
    return mask_all(msgspec.to_builtins(request) if pipeline.model is None else pipeline.model.preview(request))
