"""The journal's format on disk.

`answers` is an append-only log of the records that were paid for. `places` says which answer stands at which row of the
current input, and `shelf` keeps the places that an edit of the input displaced. So a row moves without its answer being
copied, and nothing that was bought is removed.
"""

import sqlite3
from enum import IntEnum
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from streamflow.errors import ConflictError
from streamflow.jobs.rows import SCHEMA_VERSION, Reason
from streamflow.llm.messages import Record

VERSION = 1
LINE_END = b"}}\n"
_APPLICATION = int.from_bytes(b"sflw")

# `answer` is the record as the pipeline made it, and `result` as it is written: often the same one.
_TABLES = f"""
PRAGMA page_size = 16384;
BEGIN;
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {VERSION};
CREATE TABLE notes (name TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE answers (id INTEGER PRIMARY KEY, settings INTEGER NOT NULL, body BLOB NOT NULL);
CREATE TABLE places (
    position INTEGER PRIMARY KEY, line INTEGER NOT NULL, sample INTEGER, digest BLOB NOT NULL, input BLOB NOT NULL,
    status INTEGER NOT NULL, answer INTEGER, result INTEGER, problem BLOB
);
CREATE TABLE shelf (
    id INTEGER PRIMARY KEY, digest BLOB NOT NULL, input BLOB NOT NULL,
    status INTEGER NOT NULL, answer INTEGER, result INTEGER, problem BLOB
);
COMMIT;
"""


class Status(IntEnum):
    ANSWERED = 0  # paid for, and awaiting a verdict
    ACCEPTED = 1
    REJECTED = 2
    FAILED = 3
    DUPLICATE = 4  # accepted, but an earlier row has the same answer; decided anew on each run


PASSED = (Status.ACCEPTED, Status.DUPLICATE)
"""The statuses of rows that every validator has accepted."""


class JobNote(Struct):
    """The note "job". The last of `settings` is in force, and each answer names the one that made it."""

    job_id: str
    settings: list[dict[str, Any]]
    source: str = ""  # the input's name
    errors: str = ""  # the path of the errors file, which says whose side files this journal may replace
    code: str = ""  # a digest of the user's code
    served_model: str | None = None
    rows: int = 0  # how long the input is known to have been, over all shards
    finished: bool = False
    revalidating: bool = False
    outputs: list[str] = []  # SHA-256 of each output file that may be replaced


class Shard(Struct, frozen=True):
    """The `shard` in the metadata of a shard's records, by which `merge` knows the shards that belong together.

    `rows` is the length of the whole input. `input` and `settings` are digests.
    """

    index: int
    count: int
    rows: int
    input: str
    settings: str

    @property
    def ending(self) -> bytes:
        """How each of its lines ends."""
        return b',"shard":%b%b' % (_encode(self), LINE_END)


class Problem(Struct, frozen=True):
    """Why a row is not in the dataset."""

    reason: Reason
    prompt: Any
    messages: Raw
    metadata: Raw
    source: str | None = None  # if not the job's own


def connect(path: Path, *, writable: bool) -> sqlite3.Connection:
    """Open a journal, making the tables of a new one. Another program's file is refused, untouched."""
    db = sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)
    try:
        application, version, pages = (
            db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version", "page_count")
        )
        if writable and not pages:
            db.executescript(_TABLES)
        elif application != _APPLICATION:
            raise sqlite3.DatabaseError("it is not a streamflow journal")
        elif version > VERSION:
            raise ConflictError(f"{path} has format {version}, which needs a newer streamflow")
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL" if writable else "PRAGMA query_only = ON"
        )
    except BaseException as error:
        db.close()
        if type(error) is sqlite3.DatabaseError:
            raise ConflictError(f"{path} cannot be read ({error}); move it away or choose another journal") from None
        raise
    return db


def encode_answer(record: Record) -> bytes:
    """A record without the metadata that comes from its place, which `output_line` puts back."""
    metadata = {"schema_version": SCHEMA_VERSION, **record.metadata}
    metadata.pop("index", None)
    metadata.pop("input", None)
    metadata.pop("sample", None)
    return _encode(Record(record.messages, metadata))


def output_line(position: int, sample: int | None, given: bytes, answer: bytes, ending: bytes = LINE_END) -> bytes:
    if sample is None:
        return b'%b,"index":%d,"input":%b%b' % (answer[:-2], position, given, ending)
    return b'%b,"index":%d,"sample":%d,"input":%b%b' % (answer[:-2], position, sample, given, ending)


def error_line(source: str, position: int, line: int, given: bytes, status: int, stored: bytes) -> bytes:
    problem = msgspec.json.decode(stored, type=Problem)
    entry = {
        "index": position,
        "line": line,
        "status": "failed" if status == Status.FAILED else "rejected",
        **msgspec.to_builtins(problem.reason),
        "message": f"{problem.source or source}:{line}: {problem.reason.message}",
        "prompt": problem.prompt,
        "input": Raw(given),
        "messages": problem.messages,
        "metadata": problem.metadata,
    }
    return _encode(entry) + b"\n"


_encode = msgspec.json.Encoder().encode
decode_record = msgspec.json.Decoder(Record).decode
