"""The options of a model."""

from typing import Annotated, Literal

from streamflow.options import Count, Natural, Options, Positive, about


class ModelOptions(Options, frozen=True, kw_only=True):
    base_url: Annotated[
        str | tuple[str, ...], about("The API's URL, ending in /v1. Repeat it to spread the work over several.")
    ] = ()
    api_key_env: Annotated[
        str | tuple[str, ...], about("The variable that holds the key. Repeat it for several keys, or one for each URL.")
    ] = ()
    api_key: Annotated[str | None, about("The key itself.", secret=True)] = None
    api: Annotated[
        Literal["chat", "responses", "messages"] | None, about("The wire format, if not the provider's usual one.")
    ] = None
    headers: Annotated[dict[str, str], about("An extra HTTP header, as NAME=VALUE.", flag="--header")] = {}
    timeout: Annotated[Positive, about("Seconds that one request may take.")] = 1800.0
    idle_timeout: Annotated[Positive, about("Seconds that a stream may go without output.")] = 600.0
    max_retries: Annotated[Natural, about("Retries of a failed request. Throttling and outages spend none.")] = 5
    rpm: Annotated[Positive | None, about("Each endpoint's limit in requests a minute.")] = None
    tpm: Annotated[Positive | None, about("Each endpoint's limit in tokens a minute.")] = None
    price: Annotated[str | tuple[float, float] | None, about("USD a million tokens, as IN,OUT.")] = None
    context_window: Annotated[Count | None, about("The model's context window, in tokens.")] = None
    cache: Annotated[bool, about("Use prompt caching where it saves money.")] = True
