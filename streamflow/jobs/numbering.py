"""From prompts to rows: their indexes, samples, shards and digests."""

from collections.abc import AsyncIterable, Iterator
from hashlib import blake2b, sha256
from itertools import count
from typing import Any

import msgspec

from streamflow.flow import Flow
from streamflow.jobs.journal.schema import Shard
from streamflow.jobs.options import JobOptions
from streamflow.jobs.prompt import Prompt
from streamflow.jobs.rows import Row

_encode = msgspec.json.Encoder().encode

BATCH_ROWS, BATCH_BYTES = 1024, 2**21
_BATCH_SECONDS = 0.005

Encoded = tuple[Prompt, bytes, bytes]
"""A prompt, with the JSON of what it asks and of its metadata."""
PromptBatch = list[Encoded]


def in_batches(prompts: AsyncIterable[Prompt]) -> Flow[PromptBatch]:
    """Prompts in the batches in which the journal looks them up. A slow source's partial batch is flushed soon."""
    return Flow(prompts).map(_encoded).batch(BATCH_ROWS, timeout=_BATCH_SECONDS, weigh=_weight)


def source_of(batch: PromptBatch) -> str:
    return batch[0][0].source


def _weight(each: Encoded) -> int:
    """A long prompt counts as several."""
    _, asked, given = each
    return 1 + (len(asked) + len(given)) // (BATCH_BYTES // BATCH_ROWS)


def _encoded(prompt: Prompt) -> Encoded:
    asked = str(prompt.error) if prompt.error else (prompt.turns, prompt.messages, prompt.system)
    return prompt, _encode(asked), _encode(prompt.metadata)


class Numbering:
    """Gives each prompt its rows. `length` is how many there have been, in all shards."""

    def __init__(self, options: JobOptions) -> None:
        self.length = 0
        self._samples = [None] if options.samples == 1 else range(options.samples)
        self._first, self._step = options.stride
        self._serials = count()
        self._whole = sha256(b"%d" % options.samples) if options.shard else None

    def rows(self, prompts: PromptBatch) -> Iterator[Row]:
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
