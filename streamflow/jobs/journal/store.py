"""Writing a journal. Everything here blocks, and each method is one transaction."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import Struct

from streamflow.jobs.journal.bulk import insert
from streamflow.jobs.journal.reader import JournalReader
from streamflow.jobs.journal.schema import PASSED, Problem, Status, decode_record, output_line
from streamflow.jobs.rows import Reason
from streamflow.llm.messages import UserMessage


class Group(Struct):
    """What is committed together. `places` are by position, so that a later status replaces an earlier one."""

    answers: list[tuple[Any, ...]] = []
    places: dict[int, tuple[Any, ...]] = {}
    notes: dict[str, bytes] = {}

    def followed_by(self, later: "Group") -> "Group":
        return Group(self.answers + later.answers, self.places | later.places, self.notes | later.notes)


class Store(JournalReader):
    def last_answer(self) -> int:
        last: int = self.db.execute("SELECT coalesce(max(id), 0) FROM answers").fetchone()[0]
        return last

    def last_settings(self) -> int | None:
        """Which settings made the last answer, if there is one."""
        found = self.db.execute("SELECT settings FROM answers ORDER BY id DESC LIMIT 1").fetchone()
        return int(found[0]) if found else None

    def has_failures(self) -> bool:
        query = "SELECT 1 FROM places WHERE status = ?1 UNION ALL SELECT 1 FROM shelf WHERE status = ?1 LIMIT 1"
        return self.db.execute(query, (Status.FAILED,)).fetchone() is not None

    def bodies(self, answers: Iterable[int], size: int) -> dict[int, bytes]:
        """The first of these answers, by id, until they make up `size` bytes."""
        bodies = {}
        for answer in answers:
            (bodies[answer],) = self.db.execute("SELECT body FROM answers WHERE id = ?", (answer,)).fetchone()
            if (size := size - len(bodies[answer])) <= 0:
                break
        return bodies

    def begin(self, notes: dict[str, bytes], *, afresh: bool, revalidate: bool) -> None:
        with self.db:
            if afresh:
                for table in ("answers", "places", "shelf", "notes"):
                    self.db.execute(f"DELETE FROM {table}")
            if revalidate:
                for table in ("places", "shelf"):
                    query = f"UPDATE {table} SET status = ?, result = NULL, problem = NULL WHERE answer IS NOT NULL"
                    self.db.execute(query, (Status.ANSWERED,))
            insert(self.db, "notes", list(notes.items()))

    def commit(self, group: Group) -> None:
        with self.db:
            insert(self.db, "answers", group.answers)
            insert(self.db, "places", sorted(group.places.values()))
            insert(self.db, "notes", list(group.notes.items()))

    def next_lines(
        self, start: int, stop: int, size: int, seen: set[bytes] | None, ending: bytes
    ) -> tuple[bytes, int, int]:
        """About `size` bytes of the dataset from row `start`, the row to go on from, and the duplicates left out.

        `seen` holds a digest of each answer so far, or is None if duplicates may stay.
        """
        query = """SELECT position, sample, input, body FROM places JOIN answers ON id = result
                   WHERE position >= ? AND position < ? AND status IN (?, ?) ORDER BY position"""
        lines, duplicates = [], []
        for position, sample, given, body in self.db.execute(query, (start, stop, *PASSED)):
            if seen is not None and (problem := _duplicate(body, seen)):
                duplicates.append((Status.DUPLICATE, problem, position))
            else:
                lines.append(output_line(position, sample, given, body, ending))
            size -= len(body) + len(given)
            if size <= 0:
                stop = position + 1
                break
        with self.db:
            forget = "UPDATE places SET status = ?, problem = NULL WHERE status = ? AND position >= ? AND position < ?"
            self.db.execute(forget, (Status.ACCEPTED, Status.DUPLICATE, start, stop))
            self.db.executemany("UPDATE places SET status = ?, problem = ? WHERE position = ?", duplicates)
        return b"".join(lines), stop, len(duplicates)


def _duplicate(body: bytes, seen: set[bytes]) -> bytes | None:
    record = decode_record(body)
    digest = blake2b(record.answer.encode(), digest_size=16).digest()
    if digest not in seen:
        seen.add(digest)
        return None
    asked = next((message.content for message in record.messages if isinstance(message, UserMessage)), None)
    messages, metadata = (msgspec.Raw(msgspec.json.encode(part)) for part in (record.messages, record.metadata))
    reason = Reason("duplicate", "an earlier row has the same answer")
    return msgspec.json.encode(Problem(reason, asked, messages, metadata))
