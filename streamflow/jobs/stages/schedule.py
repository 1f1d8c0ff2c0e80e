"""Numbers the prompts, and lets through those that the journal has not finished."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from functools import partial
from hashlib import blake2b, sha256
from itertools import count, islice
from typing import Any

import msgspec
from msgspec.structs import replace

from streamflow.errors import ConflictError
from streamflow.flow import Flow
from streamflow.jobs.job import Job
from streamflow.jobs.journal.format import PASSED, Shard, Status, decode_record
from streamflow.jobs.journal.matching import Saved
from streamflow.jobs.options import JobOptions
from streamflow.jobs.prompt import InputError, Prompt
from streamflow.jobs.rows import Row

# Prompts are looked up in the journal together, and a slow source's wait no longer than this for company.
_BATCH, _BATCH_SECONDS = 1024, 0.005
_BYTES_A_PROMPT = 2**11  # a longer one counts as several, so that a batch stays near 2 MB

_encode = msgspec.json.Encoder().encode

Encoded = tuple[Prompt, bytes, bytes]
"""A prompt, with the JSON of what it asks and of its metadata."""


def schedule(job: Job | None = None) -> Callable[[AsyncIterable[Prompt]], Flow[Row]]:
    """Make rows of prompts, in order. It reads ahead a thousand prompts or two, or a few MB of long ones.

    With a job it applies `samples`, `shard` and `target`, skips finished rows, and pauses while the journal lags.
    """
    stage = _every_row if job is None else partial(_unfinished_rows, job)
    return lambda prompts: (
        Flow(prompts).map(_encoded).batch(_BATCH, timeout=_BATCH_SECONDS, weigh=_weight, name="read").pipe(stage)
    )


def _encoded(prompt: Prompt) -> Encoded:
    asked = str(prompt.error) if prompt.error else (prompt.turns, prompt.messages, prompt.system)
    return prompt, _encode(asked), _encode(prompt.metadata)


def _weight(encoded: Encoded) -> int:
    return 1 + (len(encoded[1]) + len(encoded[2])) // _BYTES_A_PROMPT


class Numbering:
    """Gives each prompt its rows. `length` is how many there have been, in all shards."""

    def __init__(self, options: JobOptions) -> None:
        self.length = 0
        self._samples = [None] if options.samples == 1 else range(options.samples)
        self._first, self._step = options.stride
        self._serials = count()
        self._whole = sha256(b"%d" % options.samples) if options.shard else None

    def rows(self, prompts: list[Encoded]) -> Iterator[Row]:
        for prompt, asked, given in prompts:
            if self._whole is not None:  # without the text of an error, whose path may differ among machines
                self._whole.update(given if prompt.error else asked + given)
            for sample in self._samples:
                index, self.length = self.length, self.length + 1
                if index % self._step == self._first:
                    key = blake2b(b"%b%d" % (asked, sample) if sample else asked, digest_size=16).digest()
                    yield Row(key, index, prompt, sample, None, next(self._serials), given)

    def shard(self, settings: dict[str, Any]) -> Shard | None:
        """What identifies this shard, if it is one, once the whole input has been numbered."""
        if self._whole is None:
            return None
        shared = sha256(msgspec.json.encode(settings | {"shard": None}, order="sorted"))
        return Shard(self._first, self._step, self.length, self._whole.hexdigest()[:16], shared.hexdigest()[:16])


async def _every_row(batches: AsyncIterable[list[Encoded]]) -> AsyncIterator[Row]:
    numbering = Numbering(JobOptions())
    async for prompts in batches:
        for row in numbering.rows(prompts):
            yield row


async def _unfinished_rows(job: Job, batches: AsyncIterable[list[Encoded]]) -> AsyncIterator[Row]:
    journal, tally, options = job.journal, job.tally, job.options
    numbering, known_length = Numbering(options), journal.note.rows
    journal.holds_output = options.shard is not None  # each line will name the whole input
    async for prompts in batches:
        await job.begin(prompts[0][0].source)
        remaining = numbering.rows(prompts)
        while rows := list(islice(remaining, _BATCH)):
            found = [None] * len(rows) if job.matcher.exhausted else await journal.work(job.matcher.match, rows)
            for row, saved in zip(rows, found, strict=True):
                if options.target is not None and await _target_reached(job, options.target):
                    return
                tally.read += 1
                if saved is not None and _count_if_finished(job, saved):
                    journal.horizon = row.index + 1
                    continue
                if journal.lagging:
                    await journal.commit()
                journal.expect(row.index, saved)
                tally.scheduled += 1
                yield row if saved is None else _again(row, saved)
    if not numbering.length:
        raise InputError("the input has no prompts")
    if numbering.length < known_length and not (options.allow_changes or options.overwrite):
        raise ConflictError(
            f"the input makes {numbering.length:,} rows, but it made {known_length:,} before, so the output was left "
            "as it is. If that is intended, pass --allow-changes"
        )
    journal.note.rows = journal.horizon = numbering.length
    if (shard := numbering.shard(journal.note.settings[-1])) is not None:
        journal.store.line_end, journal.holds_output = shard.ending, False


def _count_if_finished(job: Job, saved: Saved) -> bool:
    if saved.status in PASSED:
        job.tally.written += 1
    elif saved.status == Status.REJECTED:
        job.tally.rejected += 1
    # A job that stops at a failure could never get past one that it kept.
    elif saved.status == Status.FAILED and not (job.options.retry_failed or job.options.on_failure == "stop"):
        job.tally.failed += 1
    else:
        return False
    return True


def _again(row: Row, saved: Saved) -> Row:
    state = None if saved.body is None else decode_record(saved.body)
    if state is not None:
        state.metadata.update(row.place)
    return replace(row, state=state, serial=None if saved.status == Status.FAILED else row.serial)


async def _target_reached(job: Job, target: int) -> bool:
    """Wait until another row is needed, or cannot be. No row is bought while those under way might suffice."""
    journal, tally = job.journal, job.tally
    while tally.written + len(journal.pending) >= target:
        if journal.pending:
            tally.changed.clear()
            await tally.changed.wait()
            continue
        await journal.commit()
        await job.output.catch_up()  # which may find duplicates
        return tally.written >= target
    return False
