"""`get_model`: from a name, or an object of the user's, to a model with retries, pacing and a meter."""

from contextlib import AbstractAsyncContextManager, AsyncExitStack
from difflib import get_close_matches
from typing import Protocol, Unpack, runtime_checkable

from streamflow.errors import ConfigError
from streamflow.keywords import ModelKeywords
from streamflow.llm.model import Listener, Load, ManagedModel, Model, Reply, Request, context_window_of
from streamflow.providers.base import Endpoint
from streamflow.providers.http.transport import Transport
from streamflow.providers.options import ModelOptions
from streamflow.providers.retrying_model import RetryingModel
from streamflow.providers.text_tools import TextTools
from streamflow.providers.vendors import VENDORS, http_endpoints

_PREFIXES = (*VENDORS, "local", "mock")


@runtime_checkable
class _Named(Protocol):
    name: object


class _Adapted(Endpoint):
    """A user's own model, entered with this one if it is a context manager."""

    runs_user_code = True

    def __init__(self, inner: Model) -> None:
        self.inner = inner
        self.name = str((isinstance(inner, _Named) and inner.name) or type(inner).__name__)
        self.context_window = context_window_of(inner)

    async def open(self, stack: AsyncExitStack) -> None:
        if isinstance(self.inner, AbstractAsyncContextManager):
            await stack.enter_async_context(self.inner)
        self.context_window = context_window_of(self.inner)  # some know it only once they are loaded

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        reply = await self.inner.complete(request, listen)
        if not isinstance(reply, Reply):
            raise ConfigError(f"{self.name}.complete must return a Reply, not {type(reply).__name__}")
        return reply

    def load(self) -> Load:
        return self.inner.load() if isinstance(self.inner, ManagedModel) else Load()


def get_model(
    model: str | Model, *, transport: Transport | None = None, **options: Unpack[ModelKeywords]
) -> ManagedModel:
    """The model named "provider:name", or a `Model` of your own. `options` are the fields of `ModelOptions`.

    `transport` carries its HTTP requests, in place of the default one.
    Nothing is read or sent until the result is entered. A pickled copy is closed.
    """
    if isinstance(model, RetryingModel):
        if options or transport is not None:
            given = ", ".join(options) or "transport"
            raise ConfigError(f"{model.name} is already set up: give {given} to the get_model that made it")
        return model
    parsed = ModelOptions.parse(options)
    if transport is not None and (isinstance(transport, type) or not isinstance(transport, Transport)):
        raise ConfigError(f"a transport is an object with `send`, such as SessionTransport(session), not {transport!r}")
    is_http = isinstance(model, str) and not model.startswith(("local:", "mock:"))
    if not is_http and (transport is not None or parsed.log_requests):
        raise ConfigError("transport and log_requests work only with a model that is reached over HTTP")
    if isinstance(model, str):
        return RetryingModel(model, endpoints(model, parsed, transport), parsed)
    if isinstance(model, type) or not isinstance(model, Model):
        raise ConfigError(f"a model is a name such as 'openai:gpt-4o-mini' or an object with `complete`, not {model!r}")
    adapted = _Adapted(model)
    return RetryingModel(adapted.name, [TextTools(adapted) if parsed.text_tools else adapted], parsed)


def endpoints(model: str, options: ModelOptions, transport: Transport | None = None) -> list[Endpoint]:
    """The bare endpoints behind a name. Each makes one attempt at a request, with no retries, pacing or meter."""
    found = _named(model, options, transport)
    if model.startswith("local:"):
        return [TextTools(each, constrained=True, always=options.text_tools) for each in found]
    return [TextTools(each) for each in found] if options.text_tools else found


def _named(model: str, options: ModelOptions, transport: Transport | None) -> list[Endpoint]:
    prefix, colon, name = model.partition(":")
    if not colon or prefix not in _PREFIXES:
        if not options.base_url or not model:
            near = "".join(f" (did you mean {near}:?)" for near in get_close_matches(prefix, _PREFIXES, n=1))
            raise ConfigError(
                f"the model {model!r} names no provider{near}: write it as PROVIDER:NAME, "
                f"with one of {', '.join(_PREFIXES)}, or give its server's --base-url"
            )
        return [*http_endpoints(model, None, model, options, transport)]
    if prefix in VENDORS:
        if not name:
            raise ConfigError(f"put the model's name after {model!r}")
        return [*http_endpoints(model, prefix, name, options, transport)]
    if options.base_url:
        raise ConfigError(f"{prefix}: models run in this process; to use the base URL, drop the prefix")
    if prefix == "local":
        from streamflow.providers.local import LocalModel

        return [LocalModel(model)]
    from streamflow.providers.scripted import MockModel

    return [MockModel(model)]
