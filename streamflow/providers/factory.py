"""`get_model`: from a name, or an object of the user's, to a model with retries, pacing and a meter.

The vendors behind the prefixes are here too. A compatible vendor is one more row of `VENDORS`.
"""

import os
import re
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from difflib import get_close_matches
from functools import partial
from typing import Protocol, Unpack, runtime_checkable

from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.keywords import ModelKeywords
from streamflow.llm.model import Listener, Load, ManagedModel, Model, Reply, Request, context_window_of
from streamflow.masking import register_secret
from streamflow.providers.base import Endpoint
from streamflow.providers.credentials import Credentials, ExpiringKey, run_key_command
from streamflow.providers.endpoint import HTTPEndpoint
from streamflow.providers.http.transport import Transport
from streamflow.providers.options import ModelOptions
from streamflow.providers.retry import RetryingModel
from streamflow.providers.text_tools import TextTools
from streamflow.wire.dialect import Dialect, OpenRouterRouting, Routing, VercelRouting
from streamflow.wire.formats import CODECS, Api


class Vendor(Struct, frozen=True):
    """Where a prefix's requests go. `url` is the base URL, and `key_env` the variable that holds the key.

    Where each customer has an address of their own, the variable `url_env` holds it, and `url` is the path after it.
    """

    url: str = ""
    key_env: str | None = None
    dialect: Dialect = Dialect()
    api: Api = "chat"
    key_header: str = "Authorization"
    key_optional: bool = False
    url_env: str | None = None


_HOSTED = Dialect(schema_in_words="never")
_OPENAI = replace(_HOSTED, max_tokens_field="max_completion_tokens", schema_with_tools=True)
_ANTHROPIC = replace(_HOSTED, schema_with_tools=True)
_GEMINI = replace(_HOSTED, seed_field=None, needs_signature=True)
_DEEPSEEK = Dialect(json_schema=False, needs_reasoning=True)
_MISTRAL = replace(
    _HOSTED, seed_field="random_seed", stream_options=False, short_call_ids=True, needs_reply_to_tools=True
)
_GROQ = replace(_HOSTED, max_tokens_field="max_completion_tokens")
_GATEWAY = Dialect(nested_effort=True)
_SELF_HOSTED = Dialect(schema_in_words="always", self_hosted=True)

VENDORS = {
    "openai": Vendor("https://api.openai.com/v1", "OPENAI_API_KEY", _OPENAI),
    "anthropic": Vendor("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY", _ANTHROPIC, "messages", "x-api-key"),
    "openrouter": Vendor("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", _GATEWAY),
    "vercel": Vendor("https://ai-gateway.vercel.sh/v1", "AI_GATEWAY_API_KEY", _GATEWAY),
    "azure": Vendor(
        "/openai/v1", "AZURE_OPENAI_API_KEY", _OPENAI, key_header="api-key", url_env="AZURE_OPENAI_ENDPOINT"
    ),
    "gemini": Vendor("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY", _GEMINI),
    "deepseek": Vendor("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY", _DEEPSEEK),
    "mistral": Vendor("https://api.mistral.ai/v1", "MISTRAL_API_KEY", _MISTRAL),
    "groq": Vendor("https://api.groq.com/openai/v1", "GROQ_API_KEY", _GROQ),
    "ollama": Vendor("http://localhost:11434/v1", None, replace(_SELF_HOSTED, trims_prompts=True)),
    "vllm": Vendor("http://localhost:8000/v1", "VLLM_API_KEY", _SELF_HOSTED, key_optional=True),
    "llamacpp": Vendor("http://localhost:8080/v1", "LLAMA_API_KEY", _SELF_HOSTED, key_optional=True),
}

_VARIABLE = r"(?!.*[A-Za-z0-9]{20})[A-Za-z_]\w*"
_KEY_OPTIONS = ("api_key", "api_key_env", "api_key_command")
_GATEWAYS = ("openrouter", "vercel")
_ONLY_FOR = {
    "provider_order": _GATEWAYS,
    "provider_only": _GATEWAYS,
    "provider_sort": _GATEWAYS,
    "pin_provider": ("vercel",),
    "ephemeral_key": ("openrouter",),
}


def http_endpoints(
    name: str, prefix: str | None, model: str, options: ModelOptions, transport: Transport | None = None
) -> list[HTTPEndpoint]:
    """One endpoint for each URL or key. `prefix` is None for a server of no known vendor."""
    for option, prefixes in _ONLY_FOR.items():
        if getattr(options, option) and prefix not in prefixes:
            raise ConfigError(f"{option} works only with {' and '.join(f'{p}:' for p in prefixes)} models")
    vendor = VENDORS[prefix] if prefix else Vendor()
    api = options.api or vendor.api
    dialect = replace(
        vendor.dialect,
        vendor=prefix,
        routing=_routing(prefix, model, options),
        cache=options.cache,
        fixed_format=options.api is not None,
        replay_reasoning=options.replay_reasoning,
        max_tokens_field=options.max_tokens_field or vendor.dialect.max_tokens_field,
    )
    codec = CODECS[api]
    return [
        HTTPEndpoint(name, codec(model, dialect), credentials, options, transport)
        for credentials in _credentials(vendor, api, options)
    ]


def _credentials(vendor: Vendor, api: Api, options: ModelOptions) -> list[Credentials]:
    home = vendor.url
    if vendor.url_env:
        host = os.environ.get(vendor.url_env, "").rstrip("/")
        home = host and host.removesuffix(vendor.url) + vendor.url
    urls, variables = _several(options.base_url) or [home], _several(options.api_key_env)
    if not all(urls):
        raise ConfigError(f"set {vendor.url_env} to your resource's URL" if vendor.url_env else "a base URL is empty")
    if len(given := [name for name in _KEY_OPTIONS if getattr(options, name) not in (None, ())]) > 1:
        raise ConfigError(f"give {given[0]} or {given[1]}, not both")
    expiring = _expiring_key(options)
    if len(urls) > 1 and len(variables) not in (0, 1, len(urls)):
        raise ConfigError(f"{len(urls)} base URLs need one api_key_env or {len(urls)}, not {len(variables)}")
    for variable in variables:
        # Many keys would pass for a name, and would then be shown as one that is not set.
        if variable not in os.environ and not re.fullmatch(_VARIABLE, variable):
            register_secret(variable)
            raise ConfigError("api_key_env takes the name of a variable, such as MY_KEY, and not the key itself")
    count = max(len(urls), len(variables))
    if options.ephemeral_key and (count > 1 or expiring):
        raise ConfigError("ephemeral_key works with one base URL and one management key that does not expire")

    key_header = "Authorization" if expiring else vendor.key_header  # Azure takes Entra's tokens nowhere else
    # Servers that imitate Anthropic differ in which header they read the key from.
    key_headers = (key_header, "x-api-key") if api == "messages" else (key_header,)
    usual = "OPENROUTER_MANAGEMENT_KEY" if options.ephemeral_key else vendor.key_env
    found = []
    for index in range(count):
        url = urls[index % len(urls)]
        credentials = Credentials(base_url=url, key_headers=key_headers, headers=options.headers)
        if expiring:
            credentials = replace(credentials, expiring=expiring)
        elif options.api_key is not None:
            credentials = replace(credentials, key=options.api_key)
        elif variables:
            credentials = replace(credentials, key_env=variables[index % len(variables)])
        elif url.rstrip("/") == home:  # the usual key goes to the vendor's own URL alone
            credentials = replace(credentials, key_env=usual, key_optional=vendor.key_optional)
        elif options.ephemeral_key:
            raise ConfigError("with a base URL of your own, name the management key's variable with api_key_env")
        found.append(credentials)
    return found


def _expiring_key(options: ModelOptions) -> ExpiringKey | None:
    if options.api_key_command is not None:
        return ExpiringKey(partial(run_key_command, options.api_key_command))
    if callable(options.api_key):
        return ExpiringKey(options.api_key)
    if not isinstance(options.api_key, str | None):
        raise ConfigError(f"api_key is a str or a function that returns one, not {type(options.api_key).__name__}")
    return None


def _routing(prefix: str | None, model: str, options: ModelOptions) -> Routing | None:
    given = {
        "order": _several(options.provider_order),
        "only": _several(options.provider_only),
        "sort": options.provider_sort,
    }
    choice = {key: value for key, value in given.items() if value}
    if prefix == "vercel":
        return VercelRouting(choice, options.pin_provider, model.rpartition("/")[0] or None)
    return OpenRouterRouting(choice) if choice else None


def _several(value: str | tuple[str, ...]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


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
