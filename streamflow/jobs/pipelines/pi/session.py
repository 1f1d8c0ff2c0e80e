"""One Pi process, spoken to from two sides: prompts go to its RPC mode, and replies to its requests for a model."""

import asyncio
import json
import secrets
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from streamflow.errors import StreamflowError
from streamflow.flow.contexts import asynccontextmanager
from streamflow.flow.tasks import TaskSet, interrupt
from streamflow.llm.messages import AssistantMessage, FunctionCall, ToolCall, ToolMessage
from streamflow.llm.model import Reply, Request
from streamflow.llm.tools import ToolResult
from streamflow.masking import mask_secrets
from streamflow.server.exchange import HTTPError

_KEPT_STDERR = 2000


class PiError(StreamflowError):
    """Pi reported an error, or ended before its row did."""

    code = "pi"


class Session:
    """Between `prompt` and `conclude`, Pi always has one request waiting, or is running one tool."""

    _process: Process

    def __init__(self) -> None:
        self._waiting: tuple[Request, asyncio.Future[Reply]] | None = None
        self._expects: Callable[[Request], bool] | None = None
        self._failed_calls: dict[str, bool] = {}
        self._settled = False
        self._problem: str | None = None
        self._news = asyncio.Event()
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def attached(self, process: Process) -> AsyncIterator[None]:
        """Read the process's output for the block."""
        self._process, crew = process, TaskSet("streamflow pi")
        crew.start(self._listen())
        try:
            yield
        finally:
            interrupt(crew.tasks)
            await crew.join()

    async def answer(self, request: Request) -> Reply:
        """Hold a request until the row has a reply for it. A command that has read the token gets none."""
        if self._expects is None or not self._expects(request):
            raise HTTPError(400, "this endpoint answers only Pi's own next request")
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._waiting, self._expects = (request, reply), None
        self._news.set()
        return await reply

    async def prompt(self, text: str) -> Request:
        """Begin a turn, and return what Pi asks of its model."""
        assert self._process.stdin
        self._expects, self._settled = lambda _: True, False
        self._process.stdin.write(json.dumps({"type": "prompt", "message": text.strip() or "."}).encode() + b"\n")
        return await self._next_request()

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Have Pi run one of its tools, and return the result as Pi would show it to the model."""
        async with self._turn:
            call = ToolCall(secrets.token_hex(12), FunctionCall(name, json.dumps(arguments)))

            def result_in(request: Request) -> ToolMessage | None:
                results = (message for message in reversed(request.messages) if isinstance(message, ToolMessage))
                return next((message for message in results if message.tool_call_id == call.id), None)

            self._expects = lambda request: result_in(request) is not None
            self._reply(Reply(AssistantMessage(None, None, (call,)), "tool_calls"))
            result = result_in(await self._next_request())
            assert result is not None
            await self._until(lambda: call.id in self._failed_calls)
            content = mask_secrets(result.content)  # a workspace may hold one of our keys
            return ToolResult(content, self._failed_calls.pop(call.id))

    async def conclude(self, text: str) -> None:
        """End the turn with the model's answer, and wait for Pi to come to rest."""
        self._reply(Reply(AssistantMessage(text)))
        await self._until(lambda: self._settled)

    def _reply(self, reply: Reply) -> None:
        assert self._waiting is not None
        (_, future), self._waiting = self._waiting, None
        if not future.cancelled():  # if Pi has hung up, the wait that follows hears why
            future.set_result(reply)

    async def _next_request(self) -> Request:
        await self._until(lambda: self._waiting is not None or self._settled)
        if self._waiting is None:
            raise PiError("Pi ended its turn without asking the model")
        return self._waiting[0]

    async def _until(self, done: Callable[[], bool]) -> None:
        while self._problem is None:
            if done():
                return
            self._news.clear()
            await self._news.wait()
        raise PiError(self._problem)

    async def _listen(self) -> None:
        assert self._process.stdout
        stderr = asyncio.ensure_future(self._last_words())
        try:
            async for line in self._process.stdout:
                with suppress(ValueError):  # what is no event says nothing about the run
                    self._hear(json.loads(line))
            self._fail(f"Pi exited with code {await self._process.wait()}: {await stderr or 'it gave no reason'}")
        except ValueError:
            self._fail("Pi printed a line that is too long to read")
        finally:
            stderr.cancel()
            await asyncio.wait([stderr])

    async def _last_words(self) -> str:
        assert self._process.stderr
        kept = b""
        while block := await self._process.stderr.read(2**16):
            kept = (kept + block)[-_KEPT_STDERR:]
        return kept.decode(errors="replace").strip()

    def _hear(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "tool_execution_end", "toolCallId": str(call_id), "isError": failed}:
                self._failed_calls[call_id] = bool(failed)
            case {"type": "agent_settled"}:
                self._settled = True
            case {"type": "response", "success": False, "error": reason}:
                self._fail(f"Pi refused the prompt: {reason}")
            case {"type": "response", "data": {"disposition": "handled"}}:
                self._fail("Pi took the prompt for a command of its own")
            case {"type": "message_end", "message": {"stopReason": "error" | "aborted", **message}}:
                self._fail(f"Pi failed: {message.get('errorMessage', 'it gave no reason')}")
        self._news.set()

    def _fail(self, problem: str) -> None:
        self._problem = self._problem or problem
        self._news.set()
