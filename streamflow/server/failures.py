"""How a server's failures are put into words."""

import math
import os

from streamflow.errors import AbortedError, ConfigError, Disposition, StreamflowError
from streamflow.llm.errors import LoopError, ProviderError, describe
from streamflow.llm.resource import logger
from streamflow.server import completions

# The provider's own status would mislead: its 401 is about the server's key, not the client's.
_STATUS_OF_CODE = {
    "bad_conversation": 400,
    "bad_request": 400,
    "content_filter": 400,
    "context_overflow": 400,
    "unsupported_parameter": 400,
    "budget": 402,
    "request_too_large": 413,
    "timeout": 504,
}
_OPENAI_CODES = {"context_overflow": "context_length_exceeded"}


class HTTPError(Exception):
    """A reply that is no success."""

    def __init__(self, status: int, message: str, code: str | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = completions.error(status, message, code)
        self.headers = {} if retry_after is None else {"Retry-After": str(math.ceil(retry_after))}

    @classmethod
    def of(cls, error: Exception) -> "HTTPError":
        """What a client may know of `error`. A fault of the server's is logged."""
        if isinstance(error, HTTPError):
            return error
        if not isinstance(error, StreamflowError):
            logger.error("a request failed: %s: %s", *describe(error))
            return cls(500, "the server failed; its log says why")
        if isinstance(error, ProviderError) and error.disposition is Disposition.THROTTLE:
            return cls(429, str(error), retry_after=error.retry_after)
        if isinstance(error, AbortedError):
            return cls(503, str(error), error.code)
        status = _STATUS_OF_CODE.get(error.code, 502 if isinstance(error, ProviderError | LoopError) else 500)
        if status >= 500:
            logger.warning("a request failed: %s", error)
        return cls(status, str(error), _OPENAI_CODES.get(error.code, error.code))


def cannot_listen(host: str, port: int, error: OSError) -> ConfigError:
    # asyncio's own text repeats the address. A number below 0 is the resolver's, which the system has no text for.
    reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return ConfigError(f"cannot listen on port {port} of {host} ({reason}); choose another")
