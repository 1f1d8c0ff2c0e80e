"""The reading of a streamed reply, as far as it is the same in every format."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import msgspec

from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Listener, Reply
from streamflow.llm.usage import Usage
from streamflow.masking import mask_secrets
from streamflow.wire.errors import MAX_REPLY_BYTES, UNREADABLE, reported, too_large, unreadable
from streamflow.wire.replies import Exchange
from streamflow.wire.sse import Framer, data_lines
from streamflow.wire.think import LiveThinking

Event = TypeVar("Event")


class Stream(ABC, Generic[Event]):
    """Reads one streamed reply from bytes split anywhere. It holds the answer so far and one unfinished event.

    A listener hears each event by itself, unless its `joins_chunks` is true: then it hears each read's text at once.
    """

    decoder: msgspec.json.Decoder[Event]

    def __init__(self, exchange: Exchange, listen: Listener | None) -> None:
        self.exchange = exchange
        self.listen = listen
        self.done = False
        """Whether the provider has said that nothing more follows."""
        self._framer = Framer()
        self._received = 0
        self._weigh_at = MAX_REPLY_BYTES
        self._tags = LiveThinking()
        self._told_thinking = False
        self._told_at = 0.0
        self._joins: bool = getattr(listen, "joins_chunks", False)
        self._untold: list[str] = []

    def feed(self, data: bytes, at: float = 0.0) -> bool:
        """Take bytes that arrived at `at`, and say whether they were progress, which keep-alives are not."""
        if self.done:
            return False
        events = self._framer.feed(data)
        try:
            progress = self._read(events, at)
        except UNREADABLE:
            progress = self._read_one_by_one(events, at)
        if self._untold:
            self._tell_joined(at)
        self._received += len(data)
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
        if self.listen is not None and any(held := self._tags.flush()):
            self.listen.chunk(self._told_at, *held)
        return reply

    def tell(self, at: float, text: str, thinking: str) -> None:
        """Pass output on to the listener, with any reasoning in tags taken out of the text."""
        if self._joins and text and not thinking:
            self._untold.append(text)
            return
        if self._untold:
            self._tell_joined(at)
        self._tell(at, text, thinking)

    def failure(self, error: Any) -> ProviderError:
        """The error for one that the provider sent as an event."""
        return reported(error, self.exchange.request, self.usage)

    @property
    @abstractmethod
    def usage(self) -> Usage | None:
        """What has been reported so far."""

    @abstractmethod
    def take(self, events: list[Event], at: float) -> bool:
        """Take in events, up to the one that ends the reply, and say whether any was progress."""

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
        assert self.listen is not None
        self._told_at = at
        if thinking:
            self._told_thinking = True
        if text:
            text, tagged = self._tags.feed(text)
            if tagged and not self._told_thinking:  # llama.cpp can send the reasoning both ways
                thinking = tagged
            if not (text or thinking):
                return
        self.listen.chunk(at, text and mask_secrets(text), thinking and mask_secrets(thinking))

    def _weigh(self) -> None:
        """The limit is on the answer and not on its framing, which can be a hundred times as large."""
        room = MAX_REPLY_BYTES - len(msgspec.json.encode(self.held()))
        if room < 0:
            raise too_large()
        self._weigh_at = self._received + max(room, MAX_REPLY_BYTES // 8)

    def _read(self, events: bytes, at: float) -> bool:
        """Decodes them all in one call, since JSON marks its own end."""
        lines = data_lines(events)
        if ended := b"[DONE]" in lines:
            del lines[lines.index(b"[DONE]") :]
        progress = self.take(self.decoder.decode_lines(b"\n".join(lines)), at)
        if ended:
            self.done = True
        return progress

    def _read_one_by_one(self, events: bytes, at: float) -> bool:
        """What came before an unreadable event still counts: it may be the usage, an error or the reply's end."""
        for event in events.split(b"\n\n"):
            try:
                self._read(b"\n" + event, at)
            except UNREADABLE as error:
                raise unreadable(error, event.strip(), self.usage) from None
            if self.done:
                break
        return True
