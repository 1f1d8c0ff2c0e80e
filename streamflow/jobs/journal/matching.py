"""From prompts to rows, with their indexes, samples, shards and identities; and what the journal holds for each.

Rows are matched by position for as long as that works. At the first row that differs or is missing, the places from
there on go to the shelf, which is then indexed by what was asked. Equal prompts take their answers in their old order,
unless user code can tell them apart: then each copy takes only its own.
"""

import sqlite3
from collections.abc import AsyncIterable, Iterator
from hashlib import blake2b, sha256
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from streamflow.flow import Flow
from streamflow.jobs.journal.database import insert, transaction
from streamflow.jobs.journal.schema import PLACE_COLUMNS, Place, Shard, Status, read_place, sealed
from streamflow.jobs.options import JobOptions
from streamflow.jobs.rows import Prompt, Row

BATCH_ROWS, BATCH_BYTES = 1024, 2**21
_BYTES_PER_ROW = BATCH_BYTES // BATCH_ROWS
_BATCH_SECONDS = 0.005

# What a job fills into a record's metadata that differs when the same answer is written again.
_PASSING = frozenset(
    {"index", "prompt_index", "shard", "job_id", "run_id", "request_id", "created_at", "duration_ms", "usage"}
    | {"schema_version", "served_model", "provider", "environment", "tool_ms"}
)

_encode = msgspec.json.Encoder().encode
_prompt_encoder = msgspec.json.Encoder(enc_hook=str)  # MessagePack has no integer past 64 bits
_encode_prompt, encode_prompts = _prompt_encoder.encode, _prompt_encoder.encode_lines

PromptBatch = list[Prompt]

_GENERATION = 2**40  # more than any position: the places shelved last sort first

# Inserting a row into `wanted` gives it the first shelved place with its identity, or else with its key. The index is
# temporary, since its pages change at random and the journal would write out each one.
_TAKEN = "(SELECT id FROM found WHERE wanted = new.position)"
_INDEX = (
    "CREATE TEMP TABLE keys (key BLOB, id INTEGER, PRIMARY KEY (key, id)) WITHOUT ROWID",
    "CREATE TEMP TABLE found (wanted INTEGER PRIMARY KEY, id INTEGER)",
    "CREATE TEMP VIEW wanted (position, key, identity) AS VALUES (NULL, NULL, NULL)",
    f"""CREATE TEMP TRIGGER take INSTEAD OF INSERT ON wanted BEGIN
        INSERT INTO found VALUES (new.position, coalesce(
            (SELECT min(id) FROM keys WHERE key = new.identity), (SELECT min(id) FROM keys WHERE key = new.key)));
        DELETE FROM keys WHERE key = new.identity AND id = {_TAKEN};
        DELETE FROM keys WHERE key = new.key AND id = {_TAKEN};
    END""",
)
_JUDGED = (Status.ACCEPTED, Status.REJECTED, Status.UNJUDGED)


def in_batches(prompts: AsyncIterable[Prompt]) -> Flow[PromptBatch]:
    """Prompts in the batches in which the journal looks them up. A slow source's partial batch is flushed soon."""
    return Flow(prompts).batch(BATCH_ROWS, timeout=_BATCH_SECONDS, weigh=_weight)


def source_of(batch: PromptBatch) -> str:
    return batch[0].source


def _weight(prompt: Prompt) -> int:
    """A long prompt counts as several."""
    return 1 + len(_encode_prompt(prompt)) // _BYTES_PER_ROW


def own_columns(metadata_json: bytes) -> bytes:
    """A row's columns in a canonical form, without what an earlier job filled in, at any depth."""
    metadata = msgspec.json.decode(metadata_json)
    return msgspec.json.encode(_own(metadata) if b'"run_id"' in metadata_json else metadata, order="sorted")


def _own(value: Any) -> Any:
    if isinstance(value, dict):
        filled_in = _PASSING if "run_id" in value and "schema_version" in value else ()
        return {name: _own(each) for name, each in value.items() if name not in filled_in}
    return [_own(each) for each in value] if isinstance(value, list) else value


def key_with_columns(key: bytes, metadata_json: bytes) -> bytes:
    """What equal rows share, if user code can read their columns."""
    return _digest(key + own_columns(metadata_json))


def prompt_key(prompt: Prompt) -> bytes:
    """What the copies of a prompt share, likewise."""
    return key_with_columns(_digest(_asked(prompt)), _encode(prompt.metadata))


def _asked(prompt: Prompt) -> bytes:
    if prompt.error:
        return _encode(str(prompt.error))
    asked = _encode((prompt.turns, prompt.messages, prompt.system))
    if prompt.tools or prompt.parameters:
        return asked + msgspec.json.encode((prompt.tools, prompt.parameters), order="sorted")
    return asked


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


class Numbering:
    """Gives each prompt its rows. `length` is how many there have been, in all shards."""

    def __init__(self, options: JobOptions) -> None:
        self.length = 0
        self._samples = [None] if options.samples == 1 else range(options.samples)
        self._first, self._step = options.stride
        self._whole = sha256(b"%d" % options.samples) if options.shard else None

    def rows(self, prompts: PromptBatch, copies: list[tuple[bytes, int]] | None = None) -> Iterator[Row]:
        """`copies` gives rows an identity: for each prompt, its `prompt_key` and how often that has come before."""
        for at, prompt in enumerate(prompts):
            asked, given = _asked(prompt), _encode(prompt.metadata)
            if self._whole is not None:  # without the text of an error, whose path may differ among machines
                self._whole.update(given if prompt.error else asked + given)
            for sample in self._samples:
                index, self.length = self.length, self.length + 1
                if index % self._step == self._first:
                    key = _digest(b"%b%d" % (asked, sample) if sample else asked)
                    identity = _digest(b"%b%d %d" % (*copies[at], sample or 0)) if copies else b""
                    serial, number = index // self._step, index // len(self._samples)
                    yield Row(key, index, prompt, sample, None, serial, given, identity, prompt_index=number)

    def skip(self, rows: int) -> None:
        self.length += rows

    def shard(self, settings: dict[str, Any]) -> Shard | None:
        """What identifies this shard, if it is one, once the whole input has been numbered."""
        if self._whole is None:
            return None
        shared = sha256(msgspec.json.encode(settings | {"shard": None}, order="sorted"))
        return Shard(self._first, self._step, self.length, self._whole.hexdigest()[:16], shared.hexdigest()[:16])


class Matcher:
    """Its methods block. `by_metadata` says that a row with other columns is another row."""

    def __init__(self, db: sqlite3.Connection, by_metadata: bool) -> None:
        self._db = db
        self.by_metadata = by_metadata
        self._judges = False
        self._next = 0
        self._shelved: int | None = None  # None while positions still match

    @property
    def in_place(self) -> bool:
        """Whether every row so far was where an earlier run left it."""
        return self._shelved is None

    @property
    def exhausted(self) -> bool:
        """Whether every later row is new."""
        return self._shelved == 0

    def rejudge_edited_rows(self) -> None:
        """Have a saved answer judged again if its row's columns have changed, since validators can read them."""
        self._judges = True

    def pass_over(self, upto: int) -> None:
        """Go on from this position. The rows before it are known to be in place."""
        self._next = upto

    def match(self, rows: list[Row], source: str) -> list[Place | None]:
        """Put each saved row in its present place. `rows` must follow on from those of the last call.

        `source` is the name of the job's input.
        """
        with transaction(self._db):
            saved = self._in_place(rows) if self._shelved is None else []
            kept = len(saved)
            saved += self._from_shelf(rows[kept:]) if kept < len(rows) else []
            found = [old and self._refreshed(old, row, source) for old, row in zip(saved, rows, strict=True)]
            changed = [new for at, new in enumerate(found) if new and (at >= kept or new is not saved[at])]
            if changed:
                insert(self._db, "places", [sealed(astuple(place)) for place in changed])
                self._db.execute("DELETE FROM spans WHERE start <= ? AND stop > ?", (rows[-1].index, rows[0].index))
        return found

    def shelve(self, start: int) -> None:
        """Set aside the places from `start` on. The next commit makes it last."""
        (lowest,) = self._db.execute("SELECT coalesce(min(id), 0) FROM shelf").fetchone()
        query = "INSERT INTO shelf SELECT position + ?, * FROM places WHERE position >= ?"
        self._db.execute(query, (lowest - _GENERATION, start))
        for table, column in (("places", "position >="), ("left_out", "position >="), ("spans", "stop >")):
            self._db.execute(f"DELETE FROM {table} WHERE {column} ?", (start,))

    def count_copies(self, keys: list[bytes]) -> list[int]:
        """How often each key has come before, in this call or an earlier one. The counts are on disk, not in memory."""
        db = self._db
        with transaction(db):
            db.execute("CREATE TEMP TABLE IF NOT EXISTS copies (key BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID")
            db.execute("CREATE TEMP TABLE IF NOT EXISTS asked (key BLOB)")
            insert(db, "asked", [(key,) for key in keys])
            counts: dict[bytes, int] = dict(db.execute("SELECT key, count FROM asked CROSS JOIN copies USING (key)"))
            db.execute("DELETE FROM asked")
            copies = []
            for key in keys:
                copies.append(counts.get(key, 0))
                counts[key] = copies[-1] + 1
            insert(db, "copies", list(counts.items()))
        return copies

    def _in_place(self, rows: list[Row]) -> list[Place | None]:
        """The places of the first of `rows`, for as long as each is where it was."""
        found: list[Place | None] = []
        query = "SELECT * FROM places WHERE position >= ? ORDER BY position LIMIT ?"
        for row, stored in zip(rows, self._db.execute(query, (self._next, len(rows))).fetchall(), strict=False):
            place = read_place(stored)
            if place.position != row.index or place.digest != row.key or (self.by_metadata and _edited(place, row)):
                break
            found.append(place)
            self._next = place.position + 1
        return found

    def _from_shelf(self, rows: list[Row]) -> list[Place | None]:
        db = self._db
        if self._shelved is None:
            self._shelved = self._index_shelf()
        if self.by_metadata:
            wanted = [(row.index, key_with_columns(row.key, row.metadata_json), row.identity) for row in rows]
            insert(db, "wanted", wanted)
        else:
            insert(db, "wanted", [(row.index, row.key, None) for row in rows])
        taken = db.execute(f"SELECT wanted, {PLACE_COLUMNS} FROM found CROSS JOIN shelf USING (id)")
        places = {stored[0]: read_place(stored[1:]) for stored in taken}
        db.execute("DELETE FROM shelf WHERE id IN (SELECT id FROM found)")
        db.execute("DELETE FROM found")
        self._shelved -= len(places)
        return [places.get(row.index) for row in rows]

    def _index_shelf(self) -> int:
        """Shelve the places that are left, and return how many the shelf holds."""
        for statement in _INDEX:
            self._db.execute(statement)
        self.shelve(self._next)
        self._db.create_function("key_with_columns", 2, key_with_columns, deterministic=True)
        key = "coalesce(identity, key_with_columns(digest, input))" if self.by_metadata else "digest"
        try:
            return self._db.execute(f"INSERT INTO keys SELECT {key}, id FROM shelf ORDER BY 1, 2").rowcount
        except sqlite3.OperationalError:
            for stored in self._db.execute("SELECT * FROM shelf"):  # damaged columns, which are no JSON, do that
                read_place(stored[1:])
            raise

    def _refreshed(self, place: Place, row: Row, source: str) -> Place:
        """`place`, up to date with the input. It is the same object if nothing has changed."""
        present, stored = placed(row, source), astuple(place)
        if stored[: len(present)] == present:
            return place
        edited = self._judges and place.status in _JUDGED and place.answer is not None and _edited(place, row)
        place = Place(*present, *stored[len(present) :])
        return replace(place, status=int(Status.ANSWERED), result=None, problem=None) if edited else place


def placed(row: Row, source: str) -> tuple[int, int, str | None, int | None, bytes, bytes | None, bytes, bytes | None]:
    """The first fields of a row's `Place`: those that come from the input, whose name is `source`."""
    prompt = row.prompt
    file = None if prompt.source == source else prompt.source
    return row.index, prompt.line, file, row.sample, row.key, row.identity or None, row.metadata_json, prompt.cells


def _edited(place: Place, row: Row) -> bool:
    return place.input != row.metadata_json and own_columns(place.input) != own_columns(row.metadata_json)
