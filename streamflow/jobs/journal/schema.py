"""What a journal stores, in format 2, and how the lines of a job's files are made of it. No I/O.

`answers` and `calls` are append-only logs of what was paid for. `places` says which answer and which calls belong to
each row of the present input, and `shelf` keeps the places that an edit of the input displaced. So a row moves without
its answer being copied, and nothing that was bought is removed. The last column of these tables, and of `notes`, is a
checksum of the others. `spans` and `left_out` are derived, and any run can make them again.
"""

from enum import IntEnum
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Raw, Struct

from streamflow.jobs.rows import SCHEMA_VERSION, PlainRecord, Reason
from streamflow.llm.messages import Record

VERSION = 2
LINE_END = b"}}\n"
NEWLINE = ord("\n")

_PLACE = """line INTEGER, source TEXT, sample INTEGER, digest BLOB, identity BLOB, input BLOB, cells BLOB,
    status INTEGER, made INTEGER, judged INTEGER, answer INTEGER, result INTEGER, parts INTEGER, problem BLOB,
    calls INTEGER, checksum INTEGER"""

TABLES = {
    "notes": "name TEXT UNIQUE, value BLOB, checksum INTEGER",
    "answers": "id INTEGER PRIMARY KEY, body BLOB, checksum INTEGER",
    "calls": "log INTEGER, key BLOB, value BLOB, checksum INTEGER",
    "places": f"position INTEGER PRIMARY KEY, {_PLACE}",
    "shelf": f"id INTEGER PRIMARY KEY, position INTEGER, {_PLACE}",
    "spans": "start INTEGER PRIMARY KEY, stop INTEGER, digest BLOB",
    "left_out": "position INTEGER, part INTEGER, problem BLOB, PRIMARY KEY (position, part)",
}

Cells = tuple[Any, ...]
"""A row of a table."""


class Status(IntEnum):
    ANSWERED = 0  # paid for, and awaiting a verdict
    ACCEPTED = 1  # for a row of several records: at least one of them
    REJECTED = 2
    FAILED = 3  # in the pipeline; any answer is the one that this run of the row was to replace
    UNJUDGED = 4  # failed after it was answered, as when a validator raises
    STARTED = 5  # only its calls are saved


class Place(Struct, frozen=True, gc=False):
    """A row of `places`: one row of the input, and how far it has come."""

    position: int
    line: int
    source: str | None  # the input file, if it is not the job's first
    sample: int | None
    digest: bytes  # of what it asks
    identity: bytes | None
    input: bytes  # its other columns, as JSON
    cells: bytes | None
    status: int
    made: int  # the version of the job that made its answer
    judged: int  # the version under which it last ended
    answer: int | None = None  # its records as the pipeline made them
    result: int | None = None  # its accepted records as they are written: often the same answer
    parts: int | None = None  # how many those are, if the pipeline yields
    problem: bytes | None = None  # a `Problem` on a line of its own for each of the others
    calls: int | None = None  # the log of its saved calls


PLACE_COLUMNS = ", ".join((*Place.__struct_fields__, "checksum"))


class Version(Struct, frozen=True):
    """The code and settings of a job for some of its runs.

    `settings` is an index into `JobNote.settings`. `code` and `validators` are fingerprints, which a journal of format
    1 lacks until its job next runs. `plain` is the pipeline's `plain_settings`. `keeps_earlier` says that the user has
    let rows of earlier versions stand. `admitted` says that it has been let start with no flag. A restart then is too,
    though an edit of the input may have brought back rows of earlier versions, which run again.
    """

    settings: int
    code: dict[str, str] | None = None
    validators: dict[str, str] | None = None
    plain: dict[str, Any] | None = None
    keeps_earlier: bool = False
    saves_calls: bool = True
    admitted: bool = False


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


class JobNote(Struct):
    """The note "job". The last of `settings` and of `versions` are in force."""

    job_id: str
    settings: list[dict[str, Any]]
    versions: list[Version] = []
    source: str = ""  # the input's name
    errors: str = ""  # the path of the errors file, which says whose side files this journal may replace
    samples: int = 1
    shard: Shard | None = None
    served_model: str | None = None
    rows: int = 0  # how long the input is known to have been, over all shards
    committed_upto: int = 0  # no row in the partial file has this index or a higher one
    filtered_upto: int | None = None  # if rows are also judged in input order, how far that has come
    call_logs: int = 0  # how many logs of calls have been started
    judged_since: int = 0  # verdicts from before this version are made again
    finished_with: int = 0  # the version with which the job last finished
    finished: bool = False
    revalidating: bool = False
    outputs: list[str] = []  # SHA-256 of each output file that may be replaced
    replaces: tuple[int, int] | None = None  # the last answer and log of a job that goes at this one's first answer


class Problem(Struct, frozen=True):
    """Why a record is not in the dataset."""

    reason: Reason
    prompt: Any
    messages: Raw
    metadata: Raw
    fields: Raw = Raw(b"null")  # of a plain row


class DamageError(Exception):
    """Something in the journal is not as it was written."""


def checksum(cells: Cells) -> int:
    return crc32(_pack(cells))


def sealed(cells: Cells) -> Cells:
    return (*cells, crc32(_pack(cells)))


def is_sound(stored: Cells) -> bool:
    return bool(crc32(_pack(stored[:-1])) == stored[-1])


def answer_checksum(answer: int, body: bytes) -> int:
    """Like `checksum`, without copying what may be megabytes."""
    return crc32(body, answer)


def is_sound_answer(stored: Cells) -> bool:
    answer, body, check = stored
    return type(body) is bytes and crc32(body, answer) == check


def read_place(stored: Cells) -> Place:
    if not is_sound(stored):
        raise DamageError("a row's entry does not match its checksum")
    return Place(*stored[:-1])


def encode_answer(record: Record) -> bytes:
    """A record without the metadata that comes from its place, which `output_line` puts back."""
    metadata = record.metadata
    if "index" in metadata or "input" in metadata or "sample" in metadata or "schema_version" not in metadata:
        placed = ("index", "input", *(("sample", "prompt_index") if "sample" in metadata else ()))
        metadata = {"schema_version": SCHEMA_VERSION, **metadata}
        for name in placed:
            metadata.pop(name, None)
    if type(record) is PlainRecord:
        return _encode({**record.fields, "metadata": metadata})
    return _encode(Record(record.messages, metadata))


def decode_record(body: bytes) -> Record:
    if body.startswith(b'{"messages":'):
        return _decode_conversation(body)
    fields = msgspec.json.decode(body)
    return PlainRecord((), fields.pop("metadata"), fields)


def split_answer(body: bytes) -> list[bytes]:
    """The records of an answer, which has a line for each."""
    if NEWLINE in body:  # a search is far quicker than a split that finds nothing
        return body.split(b"\n")
    return [body] if body else []


def output_line(place: Place, samples: int, record: bytes, ending: bytes = LINE_END) -> bytes:
    if place.sample is None:
        return b'%b,"index":%d,"input":%b%b' % (record[:-2], place.position, place.input, ending)
    numbers = b'"index":%d,"sample":%d,"prompt_index":%d' % (place.position, place.sample, place.position // samples)
    return b'%b,%b,"input":%b%b' % (record[:-2], numbers, place.input, ending)


def error_line(place: Place, source: str, stored: bytes) -> bytes:
    problem = msgspec.json.decode(stored, type=Problem)
    entry = {
        "index": place.position,
        "line": place.line,
        "status": "failed" if place.status in (Status.FAILED, Status.UNJUDGED) else "rejected",
        **msgspec.to_builtins(problem.reason),
        "message": f"{place.source or source}:{place.line}: {problem.reason.message}",
        "prompt": problem.prompt,
        "input": Raw(place.input),
        "messages": problem.messages,
        **({} if problem.fields == Raw(b"null") else {"fields": problem.fields}),
        "metadata": problem.metadata,
    }
    return _encode(entry) + b"\n"


def encode_problem(reason: Reason, asked: Any, record: Record) -> bytes:
    """`record` is as much as there is of the row. What cannot be written of it is left out."""
    metadata = {name: value for name, value in record.metadata.items() if name not in ("index", "input")}
    try:
        fields = record.fields if isinstance(record, PlainRecord) else None
        details = Raw(_encode(record.messages)), Raw(_encode(metadata)), Raw(_encode(fields))
    except UNENCODABLE:
        details = Raw(b"[]"), Raw(b"{}"), Raw(b"null")
    return _encode(Problem(reason, asked, *details))


UNENCODABLE = (TypeError, ValueError, RecursionError, msgspec.EncodeError)
_encode = msgspec.json.Encoder().encode
_pack = msgspec.msgpack.Encoder().encode
_decode_conversation = msgspec.json.Decoder(Record).decode
