"""Lets a job go on without batches, keeping the replies that earlier batches bought."""

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator

from streamflow.flow import Channel, Flow
from streamflow.jobs.executors.batch_api.backlog import needs_model
from streamflow.jobs.executors.batch_api.checks import batch_service
from streamflow.jobs.executors.batch_api.outstanding import Outstanding
from streamflow.jobs.executors.batch_api.saved import Entry
from streamflow.jobs.executors.batch_api.stage import in_chunks, usual_price
from streamflow.jobs.executors.batch_api.steps import Stepper
from streamflow.jobs.job import Job
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.stages.generate import Stage


def after_batches(job: Job, generate: Stage) -> Stage:
    """`generate`, except that a row which has replies from batches goes on from there, in this process.

    No batch may be out. Outcomes come in any order.
    """
    pipeline, journal = job.pipeline, job.journal
    service = batch_service(pipeline, job.environment)

    async def stage(rows: AsyncIterable[Row]) -> AsyncIterator[Outcome]:
        stepper = Stepper(job, service, await usual_price(pipeline), direct=True)
        out = Outstanding(journal, job.ledger, service, job.files.journal.parent)
        begun: Channel[Entry] = Channel(stepper.width)

        async def others(chunks: AsyncIterable[list[Row]]) -> AsyncIterator[Row]:
            attached = False
            async for chunk in chunks:
                if not attached:  # only now has the job begun
                    await out.attach()
                    attached = True
                asking = [row for row in chunk if needs_model(row)]
                claims = await journal.work(out.table.claim, asking, pipeline.reads_metadata)
                ids, taken = deque(claim[0] for claim in claims if claim), set()
                while ids:
                    for entry in await out.load(ids):
                        taken.add(entry.row.index)
                        await begun.send(entry)
                for row in chunk:
                    if row.index not in taken:
                        yield row
            begun.close()

        async def finish(entry: Entry) -> Outcome:
            outcome = await stepper.step(entry)
            assert isinstance(outcome, Outcome)
            return journal.save_answer(outcome) if job.keeps_answers else outcome

        finished = Flow(begun).map(finish, concurrency=stepper.width, ordered=False)
        async with pipeline, in_chunks(rows).pipe(others).pipe(generate).merge(finished).open() as outcomes:
            async for outcome in outcomes:
                yield outcome

    return stage
