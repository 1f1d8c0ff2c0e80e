"""Models that run in this process, on mistral.rs."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from time import perf_counter
from typing import Any

import msgspec

from streamflow.errors import ConfigError, MissingExtraError
from streamflow.llm.errors import ContextOverflowError, ProviderError, UnsupportedToolError
from streamflow.llm.messages import AssistantMessage, FunctionCall, ImagePart, Message, ToolCall, text_of
from streamflow.llm.model import Listener, Load, Reply, Request, StopReason, ToolSpec
from streamflow.llm.usage import Usage
from streamflow.options import refuse_unknown
from streamflow.providers.base import Endpoint
from streamflow.providers.weights import download, template_takes_tools

_BATCH = 4
# The engine's other arguments include ones that run code or reach the network, so they are not passed on.
_PARAMETERS = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("reasoning_effort", "enable_thinking", "grammar", "grammar_type"),
)
# Keywords that the grammar cannot express are left to the check that follows every structured answer.
_GRAMMAR_OPTIONS = {"x-guidance": {"lenient": True, "whitespace_flexible": False}}


class LocalModel(Endpoint):
    """A Hugging Face model or a folder. Entering it downloads it if need be, and loads the weights.

    Up to four requests are decoded as one batch, and the rest wait their turn. A cancelled request stops at its next
    token. `context_window` and `calls_tools`, whether it takes a request's tools, are known once it has been opened.
    """

    calls_tools = False
    _engine: "_Engine | None" = None

    def __init__(self, name: str) -> None:
        self.name = name
        self._in_flight = 0

    async def open(self, stack: AsyncExitStack) -> None:
        engine = self._engine = await asyncio.to_thread(_Engine, self.name)
        self.context_window, self.calls_tools = engine.context_window, engine.calls_tools
        stack.callback(delattr, self, "_engine")
        stack.push_async_callback(asyncio.to_thread, engine.threads.shutdown)

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        if (engine := self._engine) is None:
            raise ConfigError(f"{self.name} is not open: call it inside `async with model:`")
        if request.tools and not self.calls_tools:
            raise ConfigError(f"{self.name} has no <tool_call> format in its chat template; choose a model that has")
        arguments = _arguments(request)
        loop, abandoned = asyncio.get_running_loop(), threading.Event()

        def tell(*heard: Any) -> None:
            if listen is not None and not abandoned.is_set():
                listen.chunk(*heard)

        def on_output(text: str, thinking: str) -> None:
            if request.stream:
                loop.call_soon_threadsafe(tell, perf_counter(), text, thinking)

        if listen is not None:
            listen.sent(perf_counter())
        self._in_flight += 1
        try:
            chunks = await loop.run_in_executor(engine.threads, engine.generate, arguments, on_output, abandoned)
        except ConfigError:
            raise
        except ValueError as error:
            raise self._translate(error) from None
        finally:
            self._in_flight -= 1
            abandoned.set()
        return _reply(chunks, arguments.get("stop_seqs", ()), self.name.removeprefix("local:"))

    def load(self) -> Load:
        return Load(capacity=_BATCH, in_flight=self._in_flight)

    def _translate(self, error: ValueError) -> ProviderError:
        if "sequence length is greater" in str(error):
            return ContextOverflowError(
                f"the prompt is longer than the {self.context_window} tokens that {self.name} takes"
            )
        return ProviderError(f"{self.name} failed: {_first_line(error)}")


class _Engine:
    """The loaded weights. Every method blocks."""

    def __init__(self, name: str) -> None:
        os.environ.setdefault("RUST_LOG", "off")  # the engine's only switch for the log that it writes to the terminal
        try:
            import mistralrs
        except ImportError:
            raise MissingExtraError("a local: model", "local") from None
        folder = download(name)
        if not ((folder / "config.json").is_file() and any(folder.glob("*.safetensors"))):
            raise ConfigError(f"{name} lacks config.json or safetensors weights; choose a model in that format")
        library: Any = mistralrs  # its type stubs disagree with it
        try:
            self._runner = library.Runner(library.Which.Plain(model_id=str(folder)), token_source="none")
        except ValueError as error:
            raise ConfigError(f"{name} cannot be loaded ({_first_line(error)}); choose another model") from None
        self._library = library
        self._sending = threading.Lock()  # a runner refuses calls from two threads, but its streams are independent
        self.context_window: int | None = self._runner.max_sequence_length()
        self.calls_tools = template_takes_tools(folder)
        self.threads = ThreadPoolExecutor(_BATCH, "streamflow-local")

    def generate(
        self, arguments: dict[str, Any], on_output: Callable[[str, str], None], abandoned: threading.Event
    ) -> list[Any]:
        """Always streams, since dropping the stream is the only way to stop the engine."""
        try:
            request = self._library.ChatCompletionRequest(model="default", stream=True, **arguments)
        except (TypeError, ValueError, OverflowError) as error:
            raise ConfigError(f"a parameter has the wrong type or range: {error}") from None
        with self._sending:
            stream = self._runner.send_chat_completion_request(request)
        chunks = []
        for chunk in stream:
            if abandoned.is_set():
                break
            chunks.append(chunk)
            delta = chunk.choices[0].delta
            if delta.content or delta.reasoning_content or delta.tool_calls:
                on_output(delta.content or "", delta.reasoning_content or "")
        return chunks


def _arguments(request: Request) -> dict[str, Any]:
    if request.embed:
        raise ConfigError("a local: model makes no embeddings; serve an embedding model with llama.cpp, vLLM or Ollama")
    arguments = {name: value for name, value in request.parameters.items() if value is not None}
    refuse_unknown(arguments, _PARAMETERS)
    if arguments.pop("seed", None) is not None and arguments.get("temperature") != 0:
        raise ConfigError("a local: model cannot seed its sampling; drop seed, or set temperature to 0")
    if stop := arguments.pop("stop", None):
        arguments["stop_seqs"] = [stop] if isinstance(stop, str) else list(stop)
    if request.output_schema is not None:
        arguments |= {"grammar_type": "json_schema", "grammar": _json(request.output_schema | _GRAMMAR_OPTIONS)}
    if request.tools:
        if not all(isinstance(tool, ToolSpec) for tool in request.tools):
            raise UnsupportedToolError("a local: model has no vendor to run a ProviderTool; remove it")
        arguments["tool_schemas"] = [_json({"type": "function", "function": tool}) for tool in request.tools]
    arguments["messages"] = [_message(message) for message in request.messages]
    return arguments


def _message(message: Message) -> dict[str, str]:
    if isinstance(message.content, tuple) and any(isinstance(part, ImagePart) for part in message.content):
        raise ProviderError("a local: model reads no images; remove them from the prompt", code="unsupported_image")
    parts = [text_of(message.content)]
    # The engine hands a chat template nothing but roles and text, so calls go back as the model wrote them.
    for call in message.tool_calls if isinstance(message, AssistantMessage) else ():
        name, arguments = _json(call.function.name), call.function.arguments
        parts.append(f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>')
    return {"role": message.role, "content": "\n".join(filter(None, parts))}


def _reply(chunks: list[Any], stops: Iterable[str], model: str) -> Reply:
    reason = chunks[-1].choices[0].finish_reason if chunks else None
    if reason not in ("stop", "length", "tool_calls"):
        raise ProviderError(f"{model} ended its answer early ({reason or 'for no stated reason'})")
    deltas = [chunk.choices[0].delta for chunk in chunks]
    calls = tuple(
        ToolCall(call.id, FunctionCall(call.function.name, call.function.arguments))
        for delta in deltas
        for call in delta.tool_calls or ()
    )
    text = "".join(delta.content or "" for delta in deltas)
    # The engine misses a stop sequence that is one token by itself, when it comes inside a longer token.
    for sequence in stops:
        if sequence in text:
            text, reason = text.partition(sequence)[0], "stop"
    thinking = "".join(delta.reasoning_content or "" for delta in deltas)
    stop: StopReason = "length" if reason == "length" else "tool_calls" if calls else "stop"
    counts = chunks[-1].usage
    usage = counts and Usage(counts.prompt_tokens, counts.completion_tokens, counts.total_tokens)
    return Reply(AssistantMessage(text or None, thinking or None, calls), stop, usage, model, "local")


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _first_line(error: Exception) -> str:
    """The engine's errors may end in a native backtrace."""
    return str(error).partition("\n")[0]
