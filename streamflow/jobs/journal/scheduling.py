"""Sorts the input's rows into those that earlier runs finished and those that this run must work on."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import aclosing
from hashlib import sha256
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConflictError
from streamflow.jobs.journal.matching import (
    BATCH_BYTES,
    BATCH_ROWS,
    Numbering,
    PromptBatch,
    encode_prompts,
    prompt_key,
)
from streamflow.jobs.journal.schema import Place, Status, decode_record, split_answer
from streamflow.jobs.journal.writer import Journal
from streamflow.jobs.options import JobOptions
from streamflow.jobs.rows import InputError, Row

_SPAN_PROMPTS = 1024


class Finished(Struct, frozen=True, gc=False):
    """Consecutive `rows` that need no work, the last just before index `upto`, with the verdicts of their records."""

    upto: int
    rows: int
    written: int
    rejected: int
    failed: int


class Scheduler:
    def __init__(self, journal: Journal, options: JobOptions) -> None:
        self._journal, self._plan, self._options = journal, journal.plan, options
        self._numbering, self._known_rows = Numbering(options), journal.note.rows
        # A job that stops at a failure could never get past one that it kept.
        self._retries = options.retry_failed or options.on_failure == "stop"

    async def plan(self, batches: AsyncIterable[PromptBatch]) -> AsyncGenerator[list[Row | Finished]]:
        """The input's rows in order, a few MB at a time. A row to work on carries what the journal holds for it."""
        journal, matcher = self._journal, self._journal.matcher
        async with aclosing(self._skipping_spans(batches)) as pieces:
            async for prompts in pieces:
                if isinstance(prompts, Finished):
                    yield [prompts]
                    continue
                remaining = await self._rows(prompts)
                while rows := list(islice(remaining, BATCH_ROWS)):
                    if matcher.exhausted:
                        yield [*rows]
                        continue
                    places = await journal.work(matcher.match, rows, journal.note.source)
                    unread = iter(zip(rows, places, strict=True))
                    while steps := await journal.work(self._steps, unread):
                        yield [self._offered(*step) if isinstance(step, tuple) else step for step in steps]

    def end(self, *, may_be_shorter: bool) -> int:
        """Call it when the input has run out. Returns how many fewer rows it has than before."""
        journal, rows = self._journal, self._numbering.length
        if not rows:
            raise InputError("the input has no prompts")
        if rows < self._known_rows and not may_be_shorter:
            raise ConflictError(
                f"the input makes {rows:,} rows, but it made {self._known_rows:,} before, so the output was left "
                "as it is. If that is intended, pass --allow-changes"
            )
        journal.mark_input_ended(rows, self._numbering.shard(journal.note.settings[-1]))
        return max(0, self._known_rows - rows)

    async def _rows(self, prompts: PromptBatch) -> Iterator[Row]:
        journal = self._journal
        if not journal.matcher.by_metadata:
            return self._numbering.rows(prompts)
        keys = [prompt_key(prompt) for prompt in prompts]
        copies = await journal.work(journal.matcher.count_copies, keys)
        return self._numbering.rows(prompts, list(zip(keys, copies, strict=True)))

    async def _skipping_spans(self, batches: AsyncIterable[PromptBatch]) -> AsyncGenerator[PromptBatch | Finished]:
        """The prompts, with each span that is finished and unchanged as one step, which saves matching its rows.

        The journal keeps a digest of each span of the input, unless its prompts are so long that reading them is most
        of the work. A span that might be skipped is held back until its digest is known.
        """
        journal, matcher, numbering, options = self._journal, self._journal.matcher, self._numbering, self._options
        if matcher.by_metadata or options.shard or options.target:  # each of these has to count every row
            async for prompts in batches:
                yield prompts
            return
        finished = None
        held: PromptBatch = []
        count = 0
        async for prompts in batches:
            if finished is None:  # only now has the job begun
                finished = await journal.work(journal.store.finished_spans, self._plan.made, self._plan.judged)
            while prompts:
                if not count:
                    start, size = numbering.length, 0
                    stop = start + _SPAN_PROMPTS * options.samples
                    digest = sha256(b"%d %a" % (options.samples, journal.note.source))
                    known = finished.pop(start, None) if matcher.in_place else None
                piece, prompts = prompts[: _SPAN_PROMPTS - count], prompts[_SPAN_PROMPTS - count :]
                count = (count + len(piece)) % _SPAN_PROMPTS
                held += piece
                if size <= BATCH_BYTES and (size := size + len(packed := encode_prompts(piece))) <= BATCH_BYTES:
                    digest.update(packed)
                    if known and count:
                        continue
                    if known and known[:2] == (stop, digest.digest()):
                        numbering.skip(stop - start)
                        matcher.pass_over(stop)
                        held = []
                        yield Finished(stop, stop - start, stop - start - known[2], known[2], 0)
                        continue
                ready, held = held, []
                yield ready
                if not count and size <= BATCH_BYTES:
                    journal.save_span(start, stop, digest.digest())
        if held:
            yield held

    def _steps(self, unread: Iterator[tuple[Row, Place | None]]) -> list[Row | Finished | tuple[Row, Place, bytes]]:
        """The next of `unread`, until their saved answers and calls make up a few MB. It blocks."""
        store = self._journal.store
        steps: list[Row | Finished | tuple[Row, Place, bytes]] = []
        size = 0
        for row, place in unread:
            if place is None:
                steps.append(row)
            elif self._is_finished(place):
                steps.append(_finished(place))
            else:
                answer = b"" if place.answer is None else store.answer(place.answer)
                calls = None if place.calls is None else store.calls([place.calls])[place.calls]
                steps.append((replace(row, calls=calls), place, answer))
                if (size := size + len(answer) + sum(map(len, (calls or {}).values()))) > BATCH_BYTES:
                    break
        return steps

    def _is_finished(self, place: Place) -> bool:
        plan, status = self._plan, place.status
        if status == Status.FAILED:
            return place.judged in plan.made and not self._retries
        if status in (Status.ANSWERED, Status.STARTED) or (status == Status.UNJUDGED and self._retries):
            return False
        return place.made in plan.made and place.judged in plan.judged

    def _offered(self, row: Row, place: Place, answer: bytes) -> Row:
        """`row` with its saved answer: for the validators if it stands, and otherwise as what is to be replaced."""
        plan, note = self._plan, self._journal.note
        if place.status in (Status.FAILED, Status.UNJUDGED):
            row = replace(row, retry=True, serial=None)
        records = tuple(map(decode_record, split_answer(answer)))
        stands = place.answer is not None and place.made in (plan.same if place.status == Status.FAILED else plan.made)
        self._journal.offer(place, answer if stands else None)
        if stands:
            for record in records:
                record.metadata.update(row.position_metadata)
            return replace(row, saved_record=records[0]) if place.parts is None else replace(row, saved_parts=records)
        if records and (plain := note.versions[place.made].plain) is not None:
            return replace(row, earlier=(records[0], plain))
        return row


def _finished(place: Place) -> Finished:
    if place.status in (Status.FAILED, Status.UNJUDGED):
        return Finished(place.position + 1, 1, 0, 0, 1)
    written = 0 if place.result is None else place.parts or 1
    return Finished(place.position + 1, 1, written, place.problem.count(b"\n") + 1 if place.problem else 0, 0)
