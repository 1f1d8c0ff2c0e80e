"""Finds nearly equal texts: rensa's MinHash signatures, in a banded (LSH) index of a few flat arrays.

rensa has an index of its own. It takes ten times the memory of this one, and quadratic time on texts that share a
template, as generated prompts do.
"""

import mmap
import re
import struct
import unicodedata
from array import array
from itertools import pairwise
from typing import NamedTuple
from zlib import crc32

from streamflow.errors import MissingExtraError

try:
    from rensa import RMinHash
except ImportError:
    raise MissingExtraError("Finding near-duplicates", "dedup") from None

_HASHES = 128
_SEED = 42
_SLOTS = 2**24
_CROWD = 4  # a band that this many texts share comes from their template, so no more are listed under it
_LEAST_RECALL = 0.9  # of pairs that are exactly at the threshold

_IDEOGRAPHS = r"\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer: cut at each vowel or tone mark
_PUNCTUATION = r""".,;:!?"'\u2018-\u201f\u3001\u3002\u300c-\u300f"""
_words = re.compile(
    rf"[{_IDEOGRAPHS}]|[^\s{_PUNCTUATION}{_IDEOGRAPHS}{_UNSPACED}]+|(?:(?=\w)[{_UNSPACED}])+|[{_UNSPACED}]"
).findall


def shingles(text: str) -> list[str]:
    """Each pair of neighbouring words, without case or sentence punctuation. A Chinese character is a word."""
    words = _words(unicodedata.normalize("NFKC", text).casefold()) or [text]
    return list(map(" ".join, pairwise(["", *words, ""])))


class Probe(NamedTuple):
    """What a search found: the number of the most similar text, if one is near enough. The rest is for `add`."""

    nearest: int | None
    similarity: float
    signature: bytes
    slots: list[int | None]


class NearIndex:
    """Texts, numbered from 0 as they are added, to be searched by the Jaccard similarity of their shingles.

    A signature is the lowest byte of each hash, and is cut into bands. Texts that share a band are compared in full.
    Bands are numbered through all signatures, and those with one slot form a chain, newest first. The results depend
    only on the texts and their order.
    """

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        recalls = {width: 1 - (1 - threshold**width) ** (_HASHES // width) for width in range(2, 17)}
        self._width = max((width for width, recall in recalls.items() if recall >= _LEAST_RECALL), default=2)
        self._bands = _HASHES // self._width
        self._size = self._bands * self._width
        self._pack = struct.Struct(f"<{self._size}I").pack
        self._signatures = bytearray()
        # Both hold a band's number plus 1, or 0 for none. The system supplies the map's pages only as they are used.
        self._newest = memoryview(mmap.mmap(-1, 4 * _SLOTS)).cast("I")
        self._older = array("I", [0])

    def search(self, text: str) -> Probe:
        minhash = RMinHash(self._size, _SEED)
        minhash.update(shingles(text))
        signature = self._pack(*minhash.digest())[::4]
        width, stored, newest, older = self._width, self._signatures, self._newest, self._older
        candidates: set[int] = set()
        slots: list[int | None] = []
        for start in range(0, self._size, width):
            band = signature[start : start + width]
            slot = crc32(band, start) % _SLOTS
            link, sharing = newest[slot], 0
            while link:
                if stored.startswith(band, (link - 1) * width):
                    candidates.add((link - 1) // self._bands)
                    sharing += 1
                link = older[link]
            slots.append(slot if sharing < _CROWD else None)
        nearest, most = None, 0.0
        for number in sorted(candidates):
            similarity = self._similarity(signature, number)
            if similarity >= self._threshold and similarity > most:
                nearest, most = number, similarity
        return Probe(nearest, most, signature, slots)

    def add(self, probe: Probe) -> None:
        """Add the text that was searched for."""
        newest, older = self._newest, self._older
        self._signatures += probe.signature
        for slot in probe.slots:
            if slot is None:
                older.append(0)
            else:
                older.append(newest[slot])
                newest[slot] = len(older) - 1

    def _similarity(self, signature: bytes, number: int) -> float:
        """The share of hashes on which two signatures agree."""
        size = self._size
        other = self._signatures[number * size : (number + 1) * size]
        return (int.from_bytes(signature) ^ int.from_bytes(other)).to_bytes(size).count(0) / size
