"""Brings a journal of format 1, or a damaged one, up to a sound format 2. Everything here blocks.

Both are the same step: all that can be read and matches its checksum is copied to a new file, which then takes the old
one's place. Until that rename the old file is whole, so a kill or a full disk loses nothing.
"""

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from streamflow.atomic import beside, create, publish, sync
from streamflow.jobs.journal.database import connect, create_tables, format_of, insert, is_damage
from streamflow.jobs.journal.schema import (
    PLACE_COLUMNS,
    TABLES,
    Cells,
    DamageError,
    JobNote,
    Version,
    answer_checksum,
    checksum,
    is_sound,
    is_sound_answer,
)

_LOWEST_KEY, _HIGHEST_KEY = -(2**62), 2**62
_CHUNK_ROWS, _CHUNK_BYTES = 1024, 2**22

# Format 1 had the statuses 0 to 3 as now, and 4 for an accepted row whose answer an earlier row has.
_OLD_PLACE = """NULL AS source, {sample} AS sample, digest, NULL AS identity, input, NULL AS cells,
    CASE WHEN status = 4 THEN 1 WHEN status = 3 AND answer THEN 4 ELSE status END AS status,
    coalesce((SELECT settings FROM main.answers WHERE id = old.answer), {version}) AS made, {version} AS judged,
    answer, result, NULL AS parts, CASE WHEN status != 4 THEN problem END AS problem, NULL AS calls"""
_SEAL = f"checksum({PLACE_COLUMNS.removesuffix(', checksum')}) AS checksum"


def view_as_format_2(db: sqlite3.Connection) -> None:
    """Let this connection read a journal of format 1 as if it had format 2. The file is not changed."""
    db.create_function("checksum", -1, lambda *cells: checksum(cells))
    db.create_function("answer_checksum", 2, _checksum_if_json)
    db.execute(f"CREATE TEMP TABLE notes ({TABLES['notes']})")
    db.execute(f"CREATE TEMP TABLE calls ({TABLES['calls']})")
    version = 0
    for name, value in db.execute("SELECT name, value FROM main.notes").fetchall():
        if name == "job":
            note = _upgraded_note(db, value)
            version, value = len(note.versions) - 1, msgspec.json.encode(note)
        with db:
            insert(db, "temp.notes", [(name, value, checksum((name, value)))])
    place, shelved = (_OLD_PLACE.format(sample=sample, version=version) for sample in ("sample", "NULL"))
    db.executescript(f"""
        CREATE TEMP VIEW answers AS SELECT id, body, answer_checksum(id, body) AS checksum FROM main.answers;
        CREATE TEMP VIEW places AS SELECT *, {_SEAL} FROM (SELECT position, line, {place} FROM main.places AS old);
        CREATE TEMP VIEW shelf AS
            SELECT *, {_SEAL} FROM (SELECT id, 0 AS position, 0 AS line, {shelved} FROM main.shelf AS old);
        CREATE TEMP VIEW left_out AS SELECT position, 0 AS part, problem FROM main.places WHERE status = 4;
    """)


def _upgraded_note(db: sqlite3.Connection, stored: bytes) -> JobNote:
    try:
        note = msgspec.json.decode(stored, type=JobNote)
    except (msgspec.DecodeError, UnicodeError, TypeError):
        raise DamageError("the job's settings cannot be read") from None
    query = "SELECT coalesce(max(position) + 1, 0), coalesce(max(sample) + 1, 1) FROM main.places"
    try:
        upto, samples = db.execute(query).fetchone()
        if db.execute("SELECT 1 FROM main.shelf LIMIT 1").fetchone():  # a run may have ended while it moved rows
            upto = note.rows
    except sqlite3.DatabaseError as error:
        if not is_damage(error):
            raise
        upto, samples = note.rows, 1
    # The old fingerprint is only of the last run's code, validators included.
    plain = msgspec.json.decode(stored).get("code") == sha256().hexdigest()
    versions = [
        Version(at, plain=_plain_settings(settings) if plain else None, keeps_earlier=True, saves_calls=False)
        for at, settings in enumerate(note.settings)
    ]
    return msgspec.structs.replace(note, versions=versions, committed_upto=upto, samples=samples)


def _plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    routing = {"routing": settings["routing"]} if settings.get("routing") else {}
    return {"model": {"name": settings.get("model"), **routing}, "schema": settings.get("schema")}


def _checksum_if_json(answer: int, body: bytes) -> int | None:
    """Format 1 has no checksums, so the only damage that shows is that which breaks an answer's JSON."""
    try:
        msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, TypeError):
        return None
    return answer_checksum(answer, body)


def rebuild(path: Path, draft: Path, *, salvage: bool = False) -> int:
    """Copy the journal at `path` to a new one at `draft`. Returns how many rows with an answer it holds.

    Damage raises, unless `salvage` says to leave it out. The job's notes must be whole even then.
    """
    create(draft, like=path).close()
    with closing(connect(path)) as old, closing(connect(draft)) as new:
        if salvage:
            old.execute("PRAGMA writable_schema = ON")  # with which SQLite opens a file that was cut short
        if format_of(old, path) == 1:
            view_as_format_2(old)
        new.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        create_tables(new)
        with new:
            _copy_tables(old, new, salvage)
        query = "SELECT (SELECT count(answer) FROM places) + (SELECT count(answer) FROM shelf)"
        return int(new.execute(query).fetchone()[0])


def rebuild_in_place(path: Path, *, keep_damaged_as: Path | None = None) -> int:
    """Replace the journal by its rebuilt copy. With `keep_damaged_as`, damage is left out and the old file kept."""
    target = path.resolve()
    draft = beside(target, ".new")
    try:
        rows = rebuild(target, draft, salvage=keep_damaged_as is not None)
        with draft.open("r+b") as file:
            sync(file)
        if beside(target, "-wal").exists():  # SQLite would apply it to the new file
            with closing(connect(target)) as old:
                old.execute("PRAGMA journal_mode = DELETE")
        if keep_damaged_as is not None:
            keep_damaged_as.unlink(missing_ok=True)
            try:
                os.link(target, keep_damaged_as)
            except OSError:  # not every file system has links
                shutil.copy(target, keep_damaged_as)
        publish(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    return rows


def _copy_tables(old: sqlite3.Connection, new: sqlite3.Connection, salvage: bool) -> None:
    def copy(table: str, key: str, sound: Callable[[Cells], bool], *, salvage: bool = salvage) -> None:
        rows: list[Cells] = []
        size = 0
        for row in _readable(old, table, key) if salvage else old.execute(f'SELECT * FROM "{table}"'):
            if sound(row):
                rows.append(row)
                size += sum(len(cell) for cell in row if type(cell) is bytes)
            elif not salvage:
                raise DamageError(f"an entry in `{table}` is not as it was written")
            if len(rows) == _CHUNK_ROWS or size > _CHUNK_BYTES:
                insert(new, f'"{table}"', rows)
                rows, size = [], 0
        insert(new, f'"{table}"', rows)

    others = old.execute("SELECT type, name, tbl_name, sql FROM main.sqlite_master WHERE sql NOT NULL").fetchall()
    for kind, name, table, definition in others:
        if table not in TABLES:  # of a job that --overwrite has set aside, or of the batches
            new.execute(definition)
            if kind == "table":
                copy(name, "rowid", lambda row: True)
    copy("notes", "rowid", is_sound, salvage=False)
    if salvage and new.execute("SELECT count(*) FROM notes WHERE name IN ('job', 'spend')").fetchone()[0] < 2:
        raise DamageError("the job's settings are lost")
    copy("answers", "id", is_sound_answer)
    copy("calls", "rowid", is_sound)
    copy("places", "position", is_sound)
    copy("shelf", "id", lambda row: is_sound(row[1:]))
    if salvage:
        _drop_lost_answers(new)
    else:
        copy("left_out", "rowid", lambda row: True)


def _drop_lost_answers(db: sqlite3.Connection) -> None:
    """Leave each row whose answer or result is gone with what it still has: its answer, or else its calls."""
    db.create_function("checksum", -1, lambda *cells: checksum(cells))
    kept = "(SELECT id FROM answers WHERE id = {})".format
    for table in ("places", "shelf"):
        db.execute(f"""UPDATE {table} SET answer = {kept("answer")}, result = NULL, problem = NULL, checksum = NULL,
                           status = CASE WHEN {kept("answer")} THEN 0 ELSE 5 END
                       WHERE answer IS NOT {kept("answer")} OR result IS NOT {kept("result")}""")
        db.execute(f"UPDATE {table} SET checksum = {_SEAL.removesuffix(' AS checksum')} WHERE checksum IS NULL")


def _readable(db: sqlite3.Connection, table: str, key: str) -> Iterator[Cells]:
    """The rows of a damaged table, stepping over each stretch of keys that SQLite cannot read."""
    query = f'SELECT {key}, * FROM "{table}" WHERE {key} >= ? ORDER BY {key} LIMIT ?'

    def read(start: int, count: int) -> list[Cells] | None:
        try:
            return db.execute(query, (start, count)).fetchall()
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            return None

    start = _LOWEST_KEY if table.endswith("shelf") else 0
    while start < _HIGHEST_KEY:
        if (rows := read(start, 16) or read(start, 1)) is None:
            # Gallop to a key that can be read, then close in on the first such.
            step = 1
            while start + step < _HIGHEST_KEY and read(start + step, 1) is None:
                step *= 2
            while step := step // 2:
                if read(start + step, 1) is None:
                    start += step
            start += 1
        elif not rows:
            return
        else:
            yield from (row[1:] for row in rows)
            # A key may itself be damaged, so no single one may make this skip far ahead.
            start = max(start + 1, min(rows[-1][0] + 1, rows[0][0] + len(rows)))
