"""Records Pi at work.

Pi supplies the system prompt and its tools, and runs those tools. Each request of Pi's waits at our endpoint while the
row's one loop asks the real model, so hooks, limits and the budget see a trace as they see any other run.
"""

import asyncio
import json
import os
import secrets
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, suppress
from typing import Any, Unpack

from msgspec.structs import replace

from streamflow.errors import ConfigError, JobStoppedError, StreamflowError
from streamflow.flow.contexts import asynccontextmanager
from streamflow.flow.tasks import TaskSet, interrupt, start_task
from streamflow.jobs.pipelines.pi.install import TraceOptions, find_installation
from streamflow.jobs.pipelines.pipeline import Pipeline, describe_tools
from streamflow.jobs.pipelines.records import Transcript, from_loop
from streamflow.keywords import TraceKeywords
from streamflow.llm.config import Approver, HookObjects, LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.loop import run_loop
from streamflow.llm.messages import (
    AssistantMessage,
    FunctionCall,
    Message,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    text_of,
)
from streamflow.llm.model import Model, Reply, Request, ToolSpec
from streamflow.llm.redaction import Redact
from streamflow.llm.tools import Tool, ToolLike, ToolResult
from streamflow.masking import mask_secrets
from streamflow.providers.factory import get_model
from streamflow.server.exchange import HTTPError

_KEPT_STDERR = 2000

_ROWS_PER_CORE = 4
_BYTES_PER_ROW = 512 * 2**20  # Pi takes about a quarter of this, and the rest is for its commands
_MOST_ROWS = 32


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
        self._changed = asyncio.Event()
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def attached(self, process: Process) -> AsyncIterator[None]:
        """Read the process's output for the block."""
        self._process, tasks = process, TaskSet("streamflow pi")
        tasks.start(self._listen())
        try:
            yield
        finally:
            interrupt(tasks.tasks)
            await tasks.join()

    async def answer(self, request: Request) -> Reply:
        """Hold a request until the row has a reply for it. A command that has read the token gets none."""
        if self._expects is None or not self._expects(request):
            raise HTTPError(400, "this endpoint answers only Pi's own next request")
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._waiting, self._expects = (request, reply), None
        self._changed.set()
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
            self._changed.clear()
            await self._changed.wait()
        raise PiError(self._problem)

    async def _listen(self) -> None:
        assert self._process.stdout
        stderr = start_task(self._stderr_tail(), "streamflow pi")
        try:
            async for line in self._process.stdout:
                with suppress(ValueError):  # what is no event says nothing about the run
                    self._handle(json.loads(line))
            self._fail(f"Pi exited with code {await self._process.wait()}: {await stderr or 'it gave no reason'}")
        except ValueError:
            self._fail("Pi printed a line that is too long to read")
        finally:
            stderr.cancel()
            await asyncio.wait([stderr])

    async def _stderr_tail(self) -> str:
        assert self._process.stderr
        kept = b""
        while block := await self._process.stderr.read(2**16):
            kept = (kept + block)[-_KEPT_STDERR:]
        return kept.decode(errors="replace").strip()

    def _handle(self, event: dict[str, Any]) -> None:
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
        self._changed.set()

    def _fail(self, problem: str) -> None:
        self._problem = self._problem or problem
        self._changed.set()


class PiTracePipeline(Pipeline):
    """One Pi process for each row, in the row's workspace. `options` are the fields of `TraceOptions`.

    `tools` run in this process, beside Pi's own. Hooks see the calls of both kinds.
    """

    environment = "sandbox"
    rows_are_light = False

    def __init__(
        self,
        model: str | Model,
        name: str = "pi",
        *,
        tools: Iterable[ToolLike] = (),
        hooks: HookObjects = (),
        approver: Approver | None = None,
        redact: Redact | None = None,
        **options: Unpack[TraceKeywords],
    ) -> None:
        self.options = TraceOptions.parse(options)
        config = LoopConfig(self.options, tools=tools, hooks=hooks, approver=approver, redact=redact)
        super().__init__(name, get_model(model), config)
        if taken := config.tool_names.intersection(self.options.pi_tools):
            raise ConfigError(f"Pi has a tool named {min(taken)!r}; rename yours, or leave Pi's out of --pi-tools")

    @property
    def description(self) -> dict[str, Any]:
        return {**super().description, "harness": "pi"}

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "pi_tools": self.options.pi_tools, "append_system": self.options.append_system}

    @property
    def reads_metadata(self) -> bool:
        return self.config.reads_context

    def capacity(self) -> int:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        by_cores, by_memory = _ROWS_PER_CORE * (os.cpu_count() or 1), max(memory // _BYTES_PER_ROW, 1)
        return min(super().capacity(), by_cores, by_memory, _MOST_ROWS)

    async def open(self, stack: AsyncExitStack) -> None:
        from streamflow.jobs.pipelines.pi.launch import Endpoint, Launcher  # these import aiohttp

        installation = await find_installation(self.options.pi)
        await super().open(stack)
        assert self.model is not None
        self._endpoint = Endpoint(self.model)
        await self._endpoint.open(stack)
        self._launcher = Launcher(installation, self._endpoint, self.options)
        self._version, self._has_started = installation.version, False
        for unpicklable in ("_endpoint", "_launcher"):
            stack.callback(delattr, self, unpicklable)

    async def respond(self, context: RunContext) -> Transcript:
        deadline = asyncio.timeout(self.options.deadline)
        try:
            async with deadline:
                return await self._trace(context)
        except TimeoutError:
            if not deadline.expired():
                raise
        error = StreamflowError(f"not done after {self.options.deadline:g} seconds; raise deadline", code="deadline")
        raise await _reported(context, error)

    async def _trace(self, context: RunContext) -> Transcript:
        assert context.environment and context.config, "a job gives each row both"
        session, messages = Session(), context.messages
        # A row's own system message goes to Pi, which builds the one that the model sees.
        own = messages.pop(0).content if messages and isinstance(messages[0], SystemMessage) else None
        with self._endpoint.admitting(session.answer) as token:
            running = self._launcher.running(context.environment, token, text_of(own) or self.options.system)
            async with running as process, session.attached(process):
                config = _with_pi(context.config, session, await self._first_request(context, session))
                result = await run_loop(context, config)
                try:
                    await session.conclude(result.answer)
                except PiError as error:
                    raise await _reported(context, error) from None
        transcript, metadata = from_loop(result)
        metadata["harness_version"] = self._version
        if config.tools:
            metadata["tools"] = describe_tools(config)
        return transcript, metadata

    async def _first_request(self, context: RunContext, session: Session) -> Request:
        """If Pi fails before it has started for any row, it would fail for them all, so the job stops."""
        try:
            first = await session.prompt(context.prompt)
        except PiError as error:
            if self._has_started:
                raise await _reported(context, error) from None
            raise JobStoppedError(f"Pi does not start. {error}", code="pi") from None
        self._has_started = True
        return first


def _with_pi(config: LoopConfig, session: Session, first: Request) -> LoopConfig:
    """`config` with the system prompt and the tools that Pi's `first` request holds."""
    offered = [_PiTool(spec, session) for spec in first.tools if isinstance(spec, ToolSpec)]
    system = next((each.content for each in first.messages if isinstance(each, SystemMessage)), None)
    return config.replace(
        options=replace(config.options, system=system),
        tools=(*offered, *config.tools),
        hooks=(*config.hook_objects, _Turns(session)),
    )


class _PiTool(Tool):
    """Pi checks and mends the arguments itself, so the schema is only shown to the model."""

    def __init__(self, spec: ToolSpec, session: Session) -> None:
        self.spec, self.name, self.approval, self.hidden, self.context_parameter = spec, spec.name, "never", False, None
        self._session = session

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments

    def start(self, bound: dict[str, Any], context: RunContext, call_id: str) -> Awaitable[ToolResult]:
        return self._session.call(self.name, bound)


class _Turns:
    """A hook that ends Pi's turn, and begins its next, at each follow-up."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._answer: str | None = None

    async def on_message(self, context: RunContext, message: Message) -> None:
        if isinstance(message, AssistantMessage):
            self._answer = message.content or ""
        elif isinstance(message, UserMessage) and self._answer is not None:
            await self._session.conclude(self._answer)
            await self._session.prompt(text_of(message.content))


async def _reported(context: RunContext, error: StreamflowError) -> StreamflowError:
    """Show `on_error` what went wrong outside the loop, which reports its own errors."""
    if context.config and (on_error := context.config.hooks.on_error) is not None:
        await on_error(context, error)
    return error
