"""Saved calls: a row that runs again gets the replies that it has already paid for. No I/O.

A job binds a row's `SavedCalls` to `current_calls`, and every managed model hands its requests to that.

A call's *place* is made of what it asks, how many such calls came before it, and the place of any tool, hook or model
that it is made inside. So a tool that is skipped on replay does not shift the count of any later call. Its *key* is a
digest of its place and of the version of whatever answers: a model's identity, or a tool's fingerprint.
"""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from inspect import isawaitable
from typing import Any, Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError, Disposition
from streamflow.flow.contexts import contextmanager
from streamflow.llm import errors
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.saved_calls import (
    UNENCODABLE,
    BatchResult,
    Paid,
    RequestDigests,
    SavedReply,
    SavedValue,
    Value,
    digest,
    encode,
    last_tool_results,
    loaded,
    stored,
    version_of,
)
from streamflow.llm.usage import current_meter

TRANSIENT = (Disposition.RETRY, Disposition.THROTTLE)
_CUT_SHORT = ("length", "incomplete", "content_filter", "refusal")
_FAULTS_OF_ALL_REPLIES = (
    errors.StepLimitError,
    errors.ToolCallLimitError,
    errors.ContextOverflowError,
    errors.InvalidToolCallError,
    errors.InvalidAnswerError,
)


class CallCounts(Struct):
    """How many model calls were `replayed` and `bought`.

    `changed_tools` counts, by tool, the times that a saved reply was lost because the tool gave another result.
    """

    replayed: int = 0
    bought: int = 0
    changed_tools: dict[str, int] = {}

    def take(self) -> "CallCounts":
        """The counts so far, which start again from nothing."""
        taken = replace(self)
        self.replayed, self.bought, self.changed_tools = 0, 0, {}
        return taken

    def add(self, other: "CallCounts") -> None:
        self.replayed += other.replayed
        self.bought += other.bought
        if other.changed_tools:
            self.changed_tools = dict(Counter(self.changed_tools) + Counter(other.changed_tools))


class PaidModel(Protocol):
    """What saved calls need of a managed model."""

    name: str

    @property
    def version(self) -> bytes:
        """`model_version` of its identity."""

    @property
    def runs_user_code(self) -> bool:
        """Whether it is the user's own, and so may call other models."""

    async def buy(self, request: Request, listen: Listener | None) -> Reply: ...

    async def read(self, result: BatchResult, request: Request) -> Reply:
        """The reply in a batch's result, or else the `ProviderError` that a direct call would have raised."""


class Inside(Struct):
    """The tool, hook or model that calls are being made inside. `paid` are those that it has made."""

    row: "SavedCalls"
    place: bytes
    outer: "Inside | None"
    paid: list[Paid] = []


class Role(Struct, frozen=True):
    """Whose calls they are. `name` keeps a judge's apart from the pipeline's.

    The provider's own JSON is saved only where user code could read it: inside tools and hooks, and everywhere with
    `own_code`. In a `plain` row the first reply is saved only if more follows or the row fails, since otherwise the
    record holds it.
    """

    name: bytes = b""
    own_code: bool = True
    plain: bool = False
    has_workspace: bool = False


Save = Callable[[bytes, bytes | None], None]
CallsFactory = Callable[[bytes, dict[bytes, bytes], Save, Role], "SavedCalls"]


class SavedCalls:
    """The calls of one run of one row, or of its validators.

    `saved` is what earlier runs left, and is kept up to date. `save(key, value)` stores a change, where None deletes.
    """

    in_batches = False
    """Whether the row runs again for each round of a batch service."""

    _digests: RequestDigests | None = None
    _held: tuple[PaidModel, Request, Reply] | None = None
    _was_replaying = False

    def __init__(self, identity: bytes, saved: dict[bytes, bytes], save: Save, role: Role) -> None:
        self.role, self.counts = role, CallCounts()
        self._identity, self._saved, self._save = identity, saved, save
        self._may_hold = role.plain and not saved
        self._occurrences: dict[bytes, int] = {}
        self._replayed: dict[bytes, str | None] = {}  # by key: a reply's stop reason, "error", or None for a value
        self._randoms: dict[bytes, random.Random] = {}

    @property
    def muted(self) -> bool:
        """Whether the job's log skips the run's events, since an earlier round has logged them or a later one will."""
        return False

    @property
    def random(self) -> random.Random:
        """Seeded by the row. A tool has one of its own, so that skipping the tool changes no other draw."""
        place = self._outer_place()
        if place not in self._randoms:
            self._randoms[place] = random.Random(self._identity + place)
        return self._randoms[place]

    async def complete(self, model: PaidModel, request: Request, listen: Listener | None) -> Reply:
        """Replay the reply to `request`, or else buy it and save it."""
        if self._may_hold:
            self._may_hold = False
            reply = await model.buy(request, listen)
            self._held = model, request, reply
            self.counts.bought += 1
            return reply
        self.save_held()
        try:
            asked = self._asked(model.name, request)
        except UNENCODABLE:  # only a model of the user's own takes such a request
            self.note_side_effect()
            return await model.buy(request, listen)
        place = self._next_place(asked)
        key = digest(place + model.version)
        try:
            return await self._answer(key, place, model, request, listen)
        except BaseException:
            # If the caller asks again, that reply must be found at the first try of a later run.
            saved = key in self._saved or any(each.startswith(digest(place)) for each in self._occurrences)
            if not saved and self._place(asked, -1) == place:
                self._occurrences[asked] -= 1
            raise

    async def once(self, name: str, function: Callable[[], Any]) -> Any:
        """See `RunContext.once`."""

        async def produce() -> tuple[Any, bool]:
            return await json_result(name, function), True

        return await self.remember(("once", name), version_of(function), produce)

    async def remember(self, what: Any, version: Any, produce: Callable[[], Awaitable[tuple[Any, bool]]]) -> Any:
        """Replay a JSON value, or else produce it. `produce` gives the value, and whether it may be saved."""
        self.save_held()
        place = self._next_place(self._outer_place() + encode(what))
        key = digest(place + encode(version))
        if type(found := loaded(self._saved.get(key))) is SavedValue:
            await asyncio.sleep(0)
            self._replayed[key] = None
            self._count_replayed(found.inner)
            return found.value
        with self._inside(place) as inside:
            value, saveable = await produce()
        # A value that masking would alter could not be given back as it was.
        if saveable and stored(new := SavedValue(value, tuple(inside.paid))) == encode(new):
            self._put(key, new)
        else:
            self.note_side_effect()
        return value

    def unsaved(self, what: Any) -> AbstractContextManager[object]:
        """A block that `remember(what, ...)` could stand for, but which runs every time. Its model calls are saved."""
        self.note_side_effect()
        return self._inside(self._next_place(self._outer_place() + encode(what)))

    def in_hook(self) -> AbstractContextManager[object]:
        """A block in which a hook or an approver runs."""
        return self._inside(self._outer_place() + b"hook")

    def note_side_effect(self) -> None:
        """The row has done something that it would do again if it ran again."""

    def offer(self, model: str, version: bytes, request: Request, value: SavedReply | BatchResult) -> None:
        """Save an answer that was kept elsewhere, for the next time that the row makes this request."""
        key = digest(self._place(self._asked(model, request)) + version)
        self._may_hold = False
        if key not in self._saved:
            self._put(key, value)

    def save_held(self) -> None:
        """Save a plain row's first reply after all."""
        if self._held is not None:
            (model, request, reply), self._held = self._held, None
            key = digest(self._next_place(self._asked(model.name, request)) + model.version)
            self._put(key, SavedReply.of(request, reply, with_body=False))

    def forget_fault(self, error: BaseException) -> bool:
        """Drop the saved calls that are to blame for `error`, and say whether the row should therefore run again.

        None are if anything was bought, since then the failure is a new one, nor for an exception in the user's code.
        """
        if self.counts.bought:
            return False
        keys: list[bytes] = []
        if isinstance(error, _FAULTS_OF_ALL_REPLIES):
            keys = list(self._replayed)
        elif isinstance(error, errors.ProviderError | errors.TruncatedError | errors.FilteredError):
            ended = ("error",) if isinstance(error, errors.ProviderError) else _CUT_SHORT
            keys = [key for key, ending in self._replayed.items() if ending in ended][-1:]
        # A reply may also be empty, or be cut off though it does not say so.
        if not keys and isinstance(error, errors.TruncatedError | errors.EmptyAnswerError):
            keys = [key for key, ending in self._replayed.items() if ending is not None][-1:]
        for key in keys:
            self._put(key, None)
        return bool(keys)

    async def _answer(
        self, key: bytes, place: bytes, model: PaidModel, request: Request, listen: Listener | None
    ) -> Reply:
        found = loaded(self._saved.get(key))
        if type(found) is SavedReply:
            await asyncio.sleep(0)  # so that branches of the row take turns, as they did when they had to wait
            self._replayed[key], self._was_replaying = found.stop_reason, True
            self._count_replayed(((model.name, found.usage),))
            return _heard(found.reply(), request, listen)
        if type(found) is BatchResult:
            try:
                return await self._read(key, found, model, request, listen)
            except errors.ProviderError as error:
                if error.disposition not in TRANSIENT:
                    raise
        self._note_miss(request)
        return await self._buy(key, place, model, request, listen)

    async def _buy(
        self, key: bytes, place: bytes, model: PaidModel, request: Request, listen: Listener | None
    ) -> Reply:
        if model.runs_user_code:
            with self._inside(place) as inside:
                reply = await model.buy(request, listen)
            if inside.paid:  # it is code around other models, whose replies are saved, so an edit of it takes effect
                return reply
        else:
            reply = await model.buy(request, listen)
        self.counts.bought += 1
        self._tell_outer((model.name, reply.usage))
        self._keep(key, request, reply)
        return reply

    async def _read(
        self, key: bytes, result: BatchResult, model: PaidModel, request: Request, listen: Listener | None
    ) -> Reply:
        """The job counted the result's usage when it collected the batch, so only the row hears of it."""
        _count_in_row((model.name, result.usage))
        if result.seen:
            self._replayed[key] = "error"
        else:
            self.counts.bought += 1
        try:
            reply = replace(await model.read(result, request), usage=result.usage)
        except errors.ProviderError as error:
            self._put(key, None if error.disposition in TRANSIENT else replace(result, seen=True))
            raise
        self._keep(key, request, reply)
        return _heard(reply, request, listen)

    def _keep(self, key: bytes, request: Request, reply: Reply) -> None:
        with_body = self.role.own_code or self._outer() is not None
        try:
            self._put(key, SavedReply.of(request, reply, with_body=with_body))
        except UNENCODABLE:
            self.note_side_effect()

    def _put(self, key: bytes, value: Value | None) -> None:
        if value is None:
            del self._saved[key]
            self._save(key, None)
        else:
            data = self._saved[key] = stored(value)
            self._save(key, data)

    def _note_miss(self, request: Request) -> None:
        """If replay ends at `request`, count each tool whose result there is not the one that a saved reply answers."""
        was_replaying, self._was_replaying = self._was_replaying, False
        if not (was_replaying and (results := last_tool_results(request.messages))):
            return
        unused = (loaded(data) for key, data in self._saved.items() if key not in self._replayed)
        answered = {pair for each in unused if type(each) is SavedReply for pair in each.tool_results}
        places = {place for place, _ in answered}
        changed = {name: 1 for name, pair in results if pair[0] in places and pair not in answered}
        self.counts.add(CallCounts(changed_tools=changed))

    def _count_replayed(self, calls: tuple[Paid, ...]) -> None:
        self.counts.replayed += len(calls)
        for paid in calls:
            _count_in_row(paid)
            self._tell_outer(paid)

    def _tell_outer(self, paid: Paid) -> None:
        inside = self._outer()
        while inside is not None:
            inside.paid.append(paid)
            inside = inside.outer

    def _asked(self, model: str, request: Request) -> bytes:
        if self._digests is None:
            self._digests = RequestDigests()
        return self._outer_place() + self._digests.of(model, request)

    def _place(self, asked: bytes, shift: int = 0) -> bytes:
        return b"%b#%d" % (asked, self._occurrences.get(asked, 0) + shift)

    def _next_place(self, asked: bytes) -> bytes:
        occurrence = self._occurrences.get(asked, 0)
        self._occurrences[asked] = occurrence + 1
        return b"%b#%d" % (asked, occurrence)

    def _outer(self) -> Inside | None:
        inside = _current_inside.get()
        return inside if inside is not None and inside.row is self else None  # a tool may run a job of its own

    def _outer_place(self) -> bytes:
        return self.role.name if (inside := self._outer()) is None else inside.place

    @contextmanager
    def _inside(self, place: bytes) -> Iterator[Inside]:
        inside = Inside(self, digest(place), self._outer())
        binding = _current_inside.set(inside)
        try:
            yield inside
        finally:
            _current_inside.reset(binding)


async def json_result(name: str, function: Callable[[], Any]) -> Any:
    """What a sync or async function returns, as JSON gives it back, so that a first run and a replay agree."""
    if not callable(function):
        raise ConfigError(f"context.once({name!r}, ...) takes a function: write `lambda: ...`")
    value = function()
    if isawaitable(value):
        value = await value
    try:
        return msgspec.json.decode(encode(value))
    except UNENCODABLE as error:
        raise TypeError(f"context.once({name!r}) can save only what JSON can hold: {error}") from None


def _count_in_row(paid: Paid) -> None:
    model, usage = paid
    if usage is not None and (meter := current_meter.get()) is not None:
        meter.record_replayed(usage, model)


def _heard(reply: Reply, request: Request, listen: Listener | None) -> Reply:
    """Give a listener the whole reply as one chunk."""
    if listen is not None and request.stream:
        listen.chunk(time.perf_counter(), reply.text, reply.message.thinking or "")
    return reply


current_calls: ContextVar[SavedCalls | None] = ContextVar("current_calls", default=None)
_current_inside: ContextVar[Inside | None] = ContextVar("current_inside", default=None)
