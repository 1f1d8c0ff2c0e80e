"""What every endpoint declares, whether it is a URL, weights in this process or an object of the user's."""

from collections.abc import Mapping
from typing import Any

from streamflow.llm.model import ManagedModel
from streamflow.providers.credentials import Credentials
from streamflow.wire.codec import Codec


class Endpoint(ManagedModel):
    """A model that makes exactly one attempt at each request. `RetryingModel` adds retries, pacing and prices."""

    url: str | None = None
    """Its base URL without secrets. This, `codec` and `credentials` are None for a model in this process."""

    codec: Codec | None = None
    credentials: Credentials | None = None

    vendor: str | None = None
    """The prefix of a known vendor, such as "openai"."""

    hosted: bool = False
    """Whether it is a vendor's own service, which refuses the requests that it has no room for, and queues none."""

    routing: Mapping[str, Any] = {}
    """The options that decide who serves a request and in what form, such as a gateway's order of providers."""

    calls_tools: bool = True
    """Whether it takes a request's tools. A local model knows only once it is open."""

    runs_user_code: bool = False
    """Whether it is the user's own, and so may call other models, which report their usage themselves."""

    async def key(self) -> str | None:
        """The key that its requests carry, made now if it is ephemeral. It must be open."""
        return None

    def use_credentials(self, credentials: Credentials) -> None:
        """Before it opens: take the URL and key of its twin in another process, which makes any ephemeral key."""
