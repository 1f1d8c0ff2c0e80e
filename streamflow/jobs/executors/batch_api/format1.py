"""Rows that streamflow 0.1.0 left between two batches. They are in a table of their own, with their loop's state."""

import sqlite3
from collections.abc import AsyncIterable, AsyncIterator, Iterable

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from streamflow.flow import Flow
from streamflow.jobs.executors.base import Executor, ExecutorSetup, ExecutorStatus
from streamflow.jobs.executors.batch_api.backlog import BLOCK
from streamflow.jobs.journal.database import transaction
from streamflow.jobs.pipelines.runner import PAUSED
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.scope import RowScope
from streamflow.llm.saved_calls import BatchResult
from streamflow.masking import mask_secrets
from streamflow.providers.batches import saved_result
from streamflow.providers.retry import RetryingModel
from streamflow.wire.batches import Result

_IS_WORTH_KEEPING = "(paid OR status IS NOT NULL)"


def paid_rows(db: sqlite3.Connection) -> int:
    """How many of the rows have a reply that was bought. It blocks."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'batch_rows'").fetchone():
        return 0
    return int(db.execute(f"SELECT count(*) FROM batch_rows WHERE {_IS_WORTH_KEEPING}").fetchone()[0])


def store_results(db: sqlite3.Connection, results: Iterable[tuple[int, BatchResult]]) -> None:
    """Save the results of a batch that 0.1.0 sent, by their rows' ids. It blocks."""
    values = [
        (each.status, mask_secrets(each.body).encode(), mask_secrets(each.request_id or ""), row)
        for row, each in results
    ]
    with transaction(db):
        db.executemany("UPDATE batch_rows SET status = ?, result = ?, request_id = ? WHERE id = ?", values)


def with_paused_rows(setup: ExecutorSetup, rows: Flow[Row]) -> Flow[Row]:
    """`rows`, each with the state that it was left in, if any. No batch that 0.1.0 sent may still be out."""
    journal = setup.journal

    async def adopt(chunk: list[Row]) -> list[Row]:
        logs = [None if row.retry or row.prompt.error or row.saved_record else journal.call_log(row) for row in chunk]
        await journal.commit()  # a number must be its row's for good before an entry bears it
        return await journal.work(_claim, setup, chunk, logs)

    return rows.batch(BLOCK, timeout=0.01).flat_map(adopt)


class AfterFormat1:
    """An executor that sends no batches, for a job that has such rows."""

    def __init__(self, setup: ExecutorSetup, executor: Executor) -> None:
        self._setup, self._executor = setup, executor

    async def run(self, rows: AsyncIterable[Row], scope: RowScope) -> AsyncIterator[Outcome]:
        adopted = with_paused_rows(self._setup, Flow(rows))
        async with adopted.pipe(lambda rows: self._executor.run(rows, scope)).open() as outcomes:
            async for outcome in outcomes:
                yield outcome

    def status(self) -> ExecutorStatus:
        return self._executor.status()


def _claim(setup: ExecutorSetup, rows: list[Row], logs: list[int | None]) -> list[Row]:
    """An entry goes to the first row that asks the same, and from then on has that row's log number for its key."""
    db, model, claimed = setup.journal.store.db, setup.pipeline.model, []
    assert isinstance(model, RetryingModel)
    codec, by_metadata = model.endpoints[0].codec, setup.pipeline.reads_metadata
    assert codec is not None
    query = f"""SELECT id, paused, status, result, request_id FROM batch_rows
                WHERE (key = ?1 OR (key = ?2 AND input = coalesce(?3, input))) AND {_IS_WORTH_KEEPING}
                ORDER BY key = ?1 DESC, id LIMIT 1"""
    with transaction(db):
        db.execute("CREATE INDEX IF NOT EXISTS batch_row_keys ON batch_rows (key)")
        for row, log in zip(rows, logs, strict=True):
            columns = msgspec.json.encode(row.prompt.metadata, order="sorted") if by_metadata else None
            if log is None or (found := db.execute(query, (log, row.key, columns)).fetchone()) is None:
                claimed.append(row)
                continue
            entry, paused, status, body, request_id = found
            db.execute("UPDATE batch_rows SET key = ? WHERE id = ?", (log, entry))
            result = None if status is None else saved_result(Result(status, body, request_id), codec, model.price)[0]
            claimed.append(
                replace(row, calls={**(row.calls or {}), PAUSED: msgspec.json.encode((Raw(paused), result))})
            )
    return claimed
