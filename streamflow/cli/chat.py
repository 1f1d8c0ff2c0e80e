"""`streamflow chat`."""

import signal
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict

from streamflow.chat.session import ChatSession
from streamflow.cli.command import command
from streamflow.cli.display import DONE, INTERRUPTED
from streamflow.cli.models import ModelChoice, ToolOptions, chosen_model, open_tools
from streamflow.cli.process import on_interrupt
from streamflow.errors import AbortedError, ConfigError, ConflictError, StreamflowError
from streamflow.flow import CancelToken
from streamflow.llm import events
from streamflow.llm.messages import ToolCall
from streamflow.llm.options import ChatOptions
from streamflow.options import Options, about
from streamflow.terminal import printable, say

_BLOCK = '"""'
_FAREWELLS = ("exit", "quit", "/exit", "/quit")
_RETRY = "/retry"
_LONGEST_NOTE = 200
_CUT_SHORT = {
    "length": "the answer was cut off; --max-tokens allows more",
    "max_steps": "the model used up its steps; --max-steps allows more",
    "max_tool_calls": "the model used up its tool calls; --max-tool-calls allows more",
    "content_filter": "the provider filtered the answer",
    "incomplete": "the provider ended the answer early",
}


class HistoryOptions(Options, frozen=True, kw_only=True):
    save: Annotated[str | None, about("Keep the chat in this file, and continue it if it exists.", path=True)] = None


@command
async def chat(*, model: ModelChoice, history: HistoryOptions, tools: ToolOptions, conversation: ChatOptions) -> int:
    """Talk to a model and its tools in the terminal. Ctrl-C stops an answer, and Ctrl-D leaves.

    Example: streamflow chat --model openai:gpt-4o-mini --tools tools.py --save chat.json
    """
    path = None if history.save is None else Path(history.save)
    async with AsyncExitStack() as stack:
        if path is not None:
            _claim(path, stack)
        settings: dict[str, Any] = {"tools": await stack.enter_async_context(open_tools(tools)), **asdict(conversation)}
        if path is not None and path.exists():
            session = await ChatSession.load(path, chosen_model(model), **settings)
            say(f"Continuing {path}, with {len(session.history):,} messages.")
        else:
            session = ChatSession(chosen_model(model), **settings)
        await stack.enter_async_context(session)
        return await _Terminal(session, path).converse()


def _claim(path: Path, stack: AsyncExitStack) -> None:
    """Keep other chats from `path`, as each save would undo the other's."""
    from streamflow.jobs.files import lock_of, locked

    if not path.parent.is_dir():
        raise ConfigError(f"there is no folder {path.parent} to save the chat in; create it")
    try:
        stack.enter_context(locked(lock_of(path)))
    except ConflictError:
        raise ConflictError(f"another chat is using {path}; leave that one, or save to another file") from None


class _Terminal:
    """The model's text goes to stdout, and all else to stderr."""

    def __init__(self, session: ChatSession, path: Path | None) -> None:
        self._session, self._path = session, path
        self._interactive = sys.stdin.isatty()
        self._open_line: type | None = None
        """The kind of delta that has left a line unfinished."""
        self._spoke = False
        self._asked: set[str] = set()
        """The ids of this step's calls that were shown for approval, and need not be shown again."""

    async def converse(self) -> int:
        await self._save()  # a path that cannot be written shows before anything is paid for
        if self._interactive:
            with suppress(ImportError):
                import readline  # gives `input` line editing and history

                readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
            say(f"{self._session.model.name}. Ctrl-D leaves; {_BLOCK} starts and ends a message of several lines.")
        while True:
            try:
                if pending := self._session.pending:
                    await self._answer(decisions={call.id: self._approve(call) for call in pending})
                elif (text := self._message()) == _RETRY and self._interactive:
                    await self._answer(decisions={})
                elif text:
                    await self._answer(text=text)
            except EOFError:
                self._end_prompt()
                return DONE
            except KeyboardInterrupt:
                self._end_prompt()
                if not self._interactive or self._session.pending:  # no message can be sent until they are decided
                    return INTERRUPTED
            except StreamflowError as error:
                if not self._interactive and isinstance(error, AbortedError):
                    return INTERRUPTED
                if not self._interactive or self._session.pending:
                    raise
                say("[stopped]" if isinstance(error, AbortedError) else f"streamflow: {error}")

    async def _answer(self, **what: Any) -> None:
        token = CancelToken()
        try:
            with on_interrupt(lambda: token.cancel("interrupted")):
                async with self._session.stream(**what, token=token) as stream:
                    async for event in stream:
                        self._show(event)
        finally:
            self._end_line()
            await self._save()

    async def _save(self) -> None:
        if self._path is not None:
            await self._session.save(self._path)

    def _message(self) -> str:
        line = self._ask("> ").strip()
        if self._interactive and line in _FAREWELLS:
            raise EOFError
        if line != _BLOCK:
            return line
        lines = []
        try:
            while (line := self._ask("  ")).strip() != _BLOCK:
                lines.append(line)
        except EOFError:
            raise ConfigError(f"the message was not sent, as it has no closing {_BLOCK}") from None
        return "\n".join(lines).strip()

    def _approve(self, call: ToolCall) -> bool:
        self._asked.add(call.id)
        self._note(f"wants to run {call.function.name} {call.function.arguments}", whole=True)
        if not self._interactive:
            self._note("denied, as only a terminal can approve")
            return False
        with suppress(ImportError):
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)  # a yes that was typed ahead is no answer to this call
        return self._ask("Allow? [y/N] ").strip().lower() in ("y", "yes")

    def _ask(self, prompt: str) -> str:
        """Blocks the loop, which has nothing to do meanwhile: line editing and Ctrl-C need the main thread."""
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            if self._interactive and not sys.stdout.isatty():
                print(prompt, end="", file=sys.stderr, flush=True)
            line = input(prompt if self._interactive and sys.stdout.isatty() else "")
            line.encode()  # in some locales, Python lets bad bytes through as surrogates
        except UnicodeError:
            raise ConfigError(f"the message is not {sys.stdin.encoding} text; convert it") from None
        finally:
            signal.signal(signal.SIGINT, previous)
        return line

    def _show(self, event: events.Event) -> None:
        match event:
            case events.StepStarted():
                self._spoke, self._asked = False, set()
            case events.TextDelta(text=text) | events.ReasoningDelta(text=text):
                self._write(type(event), text)
            case events.StepCompleted(text=text, finish_reason=reason):
                if text and not self._spoke and reason != "tool_calls":  # the model does not stream
                    self._write(events.TextDelta, text)
                self._end_line()
            case events.ActionsRequested(calls=calls):
                for call in calls:
                    if call.id not in self._asked:
                        self._note(f"{call.name} {msgspec.json.encode(call.arguments).decode()}")
            case events.ActionResult():
                self._note(f"{event.name} {event.status}: {event.content}")
            case events.CallInvalid():
                self._note(f"invalid call of {event.call.function.name}: {'; '.join(event.problems)}")
            case events.StepRetried():
                self._note(f"trying again: {event.message}")
            case events.CompactionCompleted():
                self._note(f"summarised {event.messages} earlier messages")
            case events.TurnEnded(stop_reason=reason) if reason in _CUT_SHORT:
                self._note(_CUT_SHORT[reason])

    def _write(self, kind: type, text: str) -> None:
        if self._open_line is not kind:
            self._end_line()
        self._open_line = kind
        if kind is events.TextDelta:
            self._spoke = True
            print(printable(text), end="", flush=True)
        elif sys.stderr.isatty():
            print(f"\x1b[2m{printable(text)}\x1b[0m", end="", file=sys.stderr, flush=True)

    def _end_line(self) -> None:
        if self._open_line is events.TextDelta:
            print(flush=True)
        elif self._open_line and sys.stderr.isatty():
            say("")
        self._open_line = None

    def _end_prompt(self) -> None:
        if self._interactive:
            say("")

    def _note(self, text: str, whole: bool = False) -> None:
        """One line, so that no argument or result can pass for a line of ours or push one out of sight."""
        self._end_line()
        text = text.replace("\n", "\\n")
        say(f"[{text if whole or len(text) <= _LONGEST_NOTE else text[:_LONGEST_NOTE] + '...'}]")
