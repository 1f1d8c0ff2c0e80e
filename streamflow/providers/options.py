"""The options of a model."""

from typing import Annotated, Any, Literal

from msgspec import field
from msgspec.structs import replace

from streamflow.options import Count, Natural, Options, Positive, about

ABOUT_MODEL = about("PROVIDER:NAME, or a bare name with --base-url.")


class ModelOptions(Options, frozen=True, kw_only=True):
    base_url: Annotated[
        str | tuple[str, ...], about("The API's URL, ending in /v1. Repeat it to spread the work over several.")
    ] = ()
    api_key_env: Annotated[
        str | tuple[str, ...],
        about("The variable that holds the key. Repeat it for several keys, or one for each URL."),
    ] = ()
    api_key: Annotated[
        Any, about("The key itself, or a function, sync or async, that returns one that expires.", secret=True)
    ] = None
    api_key_command: Annotated[str | None, about("A shell command that prints a key that expires.")] = None
    api: Annotated[
        Literal["chat", "responses", "messages", "completions"] | None,
        about("The wire format, if not the provider's usual one."),
    ] = None
    headers: Annotated[dict[str, str], about("An extra HTTP header, as NAME=VALUE.", flag="--header")] = field(
        default_factory=dict
    )
    timeout: Annotated[Positive, about("Seconds that one request may take.")] = 1800.0
    idle_timeout: Annotated[Positive, about("Seconds that a stream may go without output.")] = 600.0
    log_requests: Annotated[
        str | None, about("A file to which each raw request and reply is added, with secrets masked.", path=True)
    ] = None
    max_retries: Annotated[Natural, about("Retries of a failed request. Throttling and outages spend none.")] = 5
    rpm: Annotated[Positive | None, about("Each endpoint's limit in requests a minute.")] = None
    tpm: Annotated[Positive | None, about("Each endpoint's limit in tokens a minute.")] = None
    price: Annotated[str | tuple[float, float] | None, about("USD a million tokens, as IN,OUT.")] = None
    context_window: Annotated[Count | None, about("The model's context window, in tokens.")] = None
    cache: Annotated[bool, about("Use prompt caching where it saves money.")] = True
    max_tokens_field: Annotated[
        Literal["max_tokens", "max_completion_tokens"] | None, about("The chat format's name for the output cap.")
    ] = None
    replay_reasoning: Annotated[bool, about("Send reasoning and its signatures back in later steps.")] = True
    text_tools: Annotated[bool, about("Describe tools in the prompt, for a model with no tool calling.")] = False
    provider_order: Annotated[
        str | tuple[str, ...], about("A gateway's provider to try first. Repeat it for more.")
    ] = ()
    provider_only: Annotated[
        str | tuple[str, ...], about("A provider that a gateway may use. Repeat it for more.")
    ] = ()
    provider_sort: Annotated[str | None, about("What a gateway ranks its providers by, such as price or cost.")] = None
    pin_provider: Annotated[str | None, about("The one provider that Vercel's gateway may use.")] = None
    ephemeral_key: Annotated[bool, about("Make an OpenRouter key for this run alone, and delete it after.")] = False
    ephemeral_key_hours: Annotated[Positive, about("Hours until that key expires by itself.")] = 24.0

    def without_key(self) -> "ModelOptions":
        """A copy that may be pickled for another process."""
        return replace(self, api_key=None, api_key_command=None)
