"""From prompts to rows: their indexes, samples, shards and identities."""

from collections.abc import AsyncIterable, Iterator
from hashlib import blake2b, sha256
from typing import Any

import msgspec

from streamflow.flow import Flow
from streamflow.jobs.journal.schema import Shard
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
