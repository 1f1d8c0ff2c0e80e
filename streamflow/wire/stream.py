"""The reading of a streamed reply, as far as it is the same in every format."""

import re
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import MutableSequence
from typing import Any, Generic, TypeVar

import msgspec

from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Listener, Reply
from streamflow.llm.usage import Usage
from streamflow.masking import StreamMask
from streamflow.wire.errors import MAX_REPLY_BYTES, UNREADABLE, reported, too_large, unreadable
from streamflow.wire.reasoning import LiveReasoning
from streamflow.wire.replies import Decoder, Exchange
from streamflow.wire.text_runs import TextEvents

Event = TypeVar("Event")

_MANY_EVENTS = 2048  # bytes

data_lines = re.compile(rb"\ndata: ?(.*)").findall
"""What follows `data:` on each line of what a `Framer` returns. Every format repeats an event's name in its JSON."""

# A failure outside the format's own events: in a field called `error`, in an event of that name, or as bare JSON.
_failure_in = re.compile(rb"\n(?:error:(.*)|event: ?error\b|(\[?\{(?s:.*)))").search
# A line that is no part of an event, such as those failures or a proxy's page.
_FOREIGN = rb"(?!\n|\Z|data:|:|id:|retry:|event:(?! ?error\b))"
_foreign_in = re.compile(rb"\n" + _FOREIGN).search
# The scan that finds the data also gives, for each of those, something that is no JSON, and so ends the quick path.
_data_or_failures = re.compile(rb"\n(?:data: ?|\{(?!\s)|" + _FOREIGN + rb")(.*)").findall
_is_keep_alive = re.compile(rb"\n(?:event|data): ?(?:ping|keep-?alive|heartbeat|null)(?:\n|\Z)").search


class Framer:
    """Finds where server-sent events end, in bytes, so that neither a long line nor a split character matters.

    It holds at most one unfinished event, and never scans it twice.
    """

    __slots__ = ("_unfinished",)

    def __init__(self) -> None:
        self._unfinished = bytearray()

    @property
    def is_between_events(self) -> bool:
        return not self._unfinished

    def feed(self, data: bytes) -> bytes:
        """The events that `data` completes, with a line feed before every line."""
        data = data.replace(b"\r", b"")  # JSON escapes its own, so any other belongs to a line ending
        unfinished = self._unfinished
        if unfinished or not data.endswith(b"\n\n"):
            scanned = max(len(unfinished) - 1, 0)
            unfinished += data
            end = unfinished.rfind(b"\n\n", scanned)
            if end < 0:
                if len(unfinished) > MAX_REPLY_BYTES:
                    raise too_large()
                return b""
            data = bytes(unfinished[:end])
            del unfinished[: end + 2]
        return b"\n" + data.removeprefix(BOM_UTF8)  # a stream may open with one


class Stream(ABC, Generic[Event]):
    """Reads one streamed reply from bytes split anywhere. It holds the answer so far and one unfinished event."""

    decoder: Decoder[Event]
    text_events: TextEvents

    def __init__(self, exchange: Exchange, listen: Listener | None) -> None:
        self.exchange = exchange
        self.listen = listen
        self.done = False
        """Whether the provider has said that nothing more follows."""
        self.identified = False
        """Whether `identify` has seen enough."""
        self.disturbed = False
        """Whether something came that is no part of the format, and may be a failure in words of the server's own."""
        self._framer = Framer()
        self._received = 0
        self._weigh_at = MAX_REPLY_BYTES
        self._marks = None if listen is None or exchange.verbatim else LiveReasoning(exchange.in_prompt)
        self._told_text = self._told_thinking = False
        self._text_mask, self._thinking_mask = StreamMask(), StreamMask()
        self._told_at = 0.0
        self._joins = isinstance(listen, Listener) and listen.joins_chunks
        self._times_only = isinstance(listen, Listener) and listen.times_only
        self._untold: list[str] = []
        # The template that the next read may fit, where its text would go, and the reads since one last fitted.
        self._before = self._after = b""
        self._pieces: MutableSequence[str] = []
        self._misses = 0
        self._decode_text = self.text_events.decode

    def feed(self, data: bytes, at: float = 0.0) -> bool:
        """Take bytes that arrived at `at`, and say whether they were progress, which keep-alives are not."""
        self._received += len(data)
        if self._before and data.startswith(self._before) and data.endswith(self._after):  # as most reads do
            try:
                text = self._decode_text(data[len(self._before) : -len(self._after)])
            except UNREADABLE:
                text = ""
            if text and self._received <= self._weigh_at:
                self._misses = 0
                self._pieces.append(text)
                if self.listen is not None:
                    self.tell(at, text, "")
                    if self._untold:
                        self._tell_joined(at)
                return True
        progress = self._read_around_run(data, at)
        if self._untold:
            self._tell_joined(at)
        if self._received > self._weigh_at:
            self._weigh()
        return progress

    def finish(self) -> Reply:
        """The reply, once the bytes have ended. Raises a `ProviderError` if they ended early."""
        self.feed(b"\n\n", self._told_at)
        if self._received > MAX_REPLY_BYTES:
            self._weigh()
        try:
            reply = self.reply()
        except UNREADABLE as error:
            raise unreadable(error, b"", self.usage) from None
        if self.listen is not None:
            if self._marks is not None and any(held := self._marks.flush()):
                self._pass_on(self._told_at, held[0], "", held[1])
            if any(held := (self._text_mask.flush(), self._thinking_mask.flush())):
                self.listen.chunk(self._told_at, *held)
            if not self._told_text and reply.text.strip():  # it was wrapped, or came where no answer was expected
                self.listen.chunk(self._told_at, reply.text, "")
        return reply

    def tell(self, at: float, text: str, thinking: str) -> None:
        """Pass output on to the listener, with any reasoning in marks taken out of the text."""
        if self._times_only and self._told_text and self.listen is not None:
            self._told_at = at
            self.listen.chunk(at, "", "")
            return
        if self._joins and text and not thinking:
            self._untold.append(text)
            return
        if self._untold:
            self._tell_joined(at)
        self._tell(at, text, thinking)

    def failure(self, error: Any) -> ProviderError:
        """The error for one that the provider sent as an event."""
        return reported(error, self.exchange.request, self.usage)

    def identify(self, events: bytes) -> None:
        """Read from the first events what every event repeats, so that `take` need not decode it again and again."""
        self.identified = True

    @property
    @abstractmethod
    def usage(self) -> Usage | None:
        """What has been reported so far."""

    @abstractmethod
    def take(self, events: list[Event], at: float) -> bool:
        """Take in events, up to the one that ends the reply, and say whether any was progress."""

    @abstractmethod
    def pieces(self, template: re.Match[bytes]) -> MutableSequence[str] | None:
        """Where `take` would now put the text of an event like `template`, if it would do no more than tell of it."""

    @abstractmethod
    def held(self) -> object:
        """Everything that grows with the stream."""

    @abstractmethod
    def reply(self) -> Reply:
        """Put together what has been taken in."""

    def _tell_joined(self, at: float) -> None:
        self._tell(at, "".join(self._untold), "")
        self._untold.clear()

    def _tell(self, at: float, text: str, thinking: str) -> None:
        self._told_at = at
        marked = ""
        if text and self._marks is not None:
            text, marked = self._marks.feed(text)
            if not (text or thinking or marked):
                return
        self._pass_on(at, text, thinking, marked)

    def _pass_on(self, at: float, text: str, thinking: str, marked: str) -> None:
        assert self.listen is not None
        if thinking:
            self._told_thinking = True
        elif not self._told_thinking:  # llama.cpp can send the reasoning both in its field and in marks
            thinking = marked
        if self.exchange.wrapped:
            text = ""
        elif not self._told_text and text and not text.isspace():
            self._told_text = True
        self.listen.chunk(at, text and self._text_mask.feed(text), thinking and self._thinking_mask.feed(thinking))

    def _weigh(self) -> None:
        """The limit is on the answer and not on its framing, which can be a hundred times as large."""
        room = MAX_REPLY_BYTES - len(msgspec.json.encode(self.held()))
        if room < 0:
            raise too_large()
        self._weigh_at = self._received + max(room, MAX_REPLY_BYTES // 8)

    def _read_around_run(self, data: bytes, at: float) -> bool:
        """Read in full all but a run of text events, and keep their template for the next read."""
        self._before, self._misses = b"", self._misses + 1
        is_long = len(data) > _MANY_EVENTS
        # Some servers make every event different, so a template is sought ever less often.
        if not (template := (is_long or self._misses.bit_count() == 1) and self.text_events.template(data)):
            return self._read(data, at)
        progress = False
        if is_long and (parts := self.text_events.split(data, template)):
            head, texts, tail = parts
            progress, data = self._read(head, at), data[len(head) :]
            if (pieces := self._pieces_for(template)) is not None:
                pieces.extend(texts)
                for text in filter(None, texts) if self.listen is not None else ():
                    self.tell(at, text, "")
                progress, data = progress or any(texts), tail
        progress |= self._read(data, at)
        if (pieces := self._pieces_for(template)) is not None:
            self._before, self._after, self._pieces = template["before"], template["after"], pieces
        return progress

    def _pieces_for(self, template: re.Match[bytes]) -> MutableSequence[str] | None:
        is_ready = self.identified and self._framer.is_between_events and not self.done
        return self.pieces(template) if is_ready else None

    def _read(self, data: bytes, at: float) -> bool:
        if self.done:
            return False
        events = self._framer.feed(data)
        if not self.identified:
            self.identify(events)
        progress = self._read_together(events, at)
        return self._read_one_by_one(events, at) if progress is None else progress

    def _read_together(self, events: bytes, at: float) -> bool | None:
        """Decodes all the events in one call, since JSON marks its own end. Returns None if any is out of the usual."""
        lines = _data_or_failures(events)
        if ended := b"[DONE]" in lines:
            del lines[lines.index(b"[DONE]") :]
        try:
            decoded = self.decoder.exact.decode_lines(b"\n".join(lines))
        except UNREADABLE:
            return None
        progress = self.take(decoded, at)
        if ended:
            self.done = True
        return progress

    def _read_one_by_one(self, events: bytes, at: float) -> bool:
        """What came before a failure or an unreadable event still counts: it may be the usage or the reply's end."""
        progress = False
        for event in (b"\n" + event for event in events.split(b"\n\n")):
            data = b"\n".join(data_lines(event)).strip()
            if found := _failure_in(event):
                raise self.failure(_payload(found[1] or found[2] or data))
            if _is_keep_alive(event):
                continue
            if _foreign_in(event):
                self.disturbed, event = True, b"\ndata: " + data
            if (taken := self._read_together(event, at)) is None:
                try:
                    taken = data != b"[DONE]" and self.take([self.decoder.decode(data)], at)
                except UNREADABLE as error:
                    raise unreadable(error, event.strip(), self.usage) from None
                self.done |= data == b"[DONE]"
            progress |= taken
            if self.done:
                break
        return progress


def _payload(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except UNREADABLE:
        return data.decode(errors="replace")
