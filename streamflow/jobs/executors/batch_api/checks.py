"""What is refused before any request: a job that cannot run in batches, and a run that would waste earlier ones."""

from streamflow.errors import ConfigError, ConflictError
from streamflow.jobs.environments import CurrentDirectory, Environment
from streamflow.jobs.executors.batch_api.saved import Batch, Table, read_note
from streamflow.jobs.journal.reader import JournalReader
from streamflow.jobs.journal.resume import Plan
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.pipelines.chat import ChatPipeline
from streamflow.providers.batches import BatchService, service_for


def batch_service(pipeline: Pipeline, environment: Environment) -> BatchService:
    """The service for a job's rows, which must be able to wait for it as data."""
    if type(pipeline).respond is not ChatPipeline.respond:
        raise ConfigError(
            f"the pipeline {pipeline.name!r} cannot be paused between batches, since it runs code of its own: "
            "use a ChatPipeline, or drop --batch-api"
        )
    if type(environment) is not CurrentDirectory:
        raise ConfigError("a workspace cannot be kept between batches: drop either the environment or --batch-api")
    return service_for(pipeline.model)


def check_resume(
    journal: JournalReader, start: Plan, options: JobOptions, pipeline: Pipeline, environment: Environment
) -> bool:
    """Refuse a run that would leave batches running or buy their rows again. It blocks.

    Returns whether the journal holds work from batches that this run must take up.
    """
    path = batch_service(pipeline, environment).codec.path if options.batch_api else None
    note, old = read_note(journal), journal.job
    if note is None or old is None or len(old.settings) != note.settings:  # the last: a change was accepted since
        return False
    same = not start.afresh and len(start.note.settings) == note.settings
    paid = Table(journal.db).paid()
    if same and (paid or note.sent) and path is None:
        try:
            path = batch_service(pipeline, environment).codec.path
        except ConfigError:
            same = False
    same = same and path in (None, note.path)
    if note.sent and not (same and options.batch_api):
        how = "with --batch-api" if same else "with the settings that sent them"
        raise ConflictError(
            f"this job has {described(note.sent)} at the provider. Run it {how} to collect the answers, or stop the "
            "work with `streamflow cancel`"
        )
    if paid and not (same or options.allow_changes or options.overwrite):
        raise ConflictError(
            f"the settings have changed, and {paid:,} unfinished rows hold replies from batches. Run the job with its "
            "old settings to use them, or pass --allow-changes to buy those rows again"
        )
    return same and bool(paid or note.open)


def described(batches: list[Batch]) -> str:
    rows = sum(batch.rows for batch in batches)
    return f"{len(batches)} batch{'es' * (len(batches) > 1)} of {rows:,} request{'s' * (rows > 1)}"
