"""Which endpoints have a batch service, and their requests and replies as a batch holds them."""

from collections.abc import Callable

from msgspec.structs import replace

from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.saved_calls import BatchResult
from streamflow.providers.base import Endpoint
from streamflow.providers.text_tools import TextTools
from streamflow.wire.batches import Result


async def request_as_sent(endpoint: Endpoint, request: Request) -> Request:
    """What `endpoint` would encode for `request`: unstreamed, and with its tools in text if it takes them so."""
    sent: list[Request] = []

    def keep(request: Request) -> Reply:
        sent.append(request)
        return Reply(AssistantMessage(None))

    await _through(endpoint, request, keep)
    return sent[0]


async def read_result(endpoint: Endpoint, saved: BatchResult, request: Request) -> Reply:
    """The reply that `endpoint` would have given, or else the `ProviderError` that it would have raised."""
    codec, result = endpoint.codec, Result(saved.status, saved.body.encode(), saved.request_id)
    assert codec is not None
    return await _through(endpoint, request, lambda sent: result.read(codec, sent))


async def _through(endpoint: Endpoint, request: Request, answer: Callable[[Request], Reply]) -> Reply:
    request = replace(request, stream=False) if request.stream else request
    return await TextTools(_Answering(answer)).complete(request) if type(endpoint) is TextTools else answer(request)


class _Answering(Endpoint):
    name = "batch"

    def __init__(self, answer: Callable[[Request], Reply]) -> None:
        self._answer = answer

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        return self._answer(request)
