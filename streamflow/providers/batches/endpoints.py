"""Which endpoints have a batch service, and their requests and replies as a batch holds them."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.saved_calls import BatchResult
from streamflow.providers.base import Endpoint
from streamflow.providers.batches.anthropic import AnthropicBatches
from streamflow.providers.batches.openai import OpenAIBatches
from streamflow.providers.batches.service import BatchService
from streamflow.providers.endpoint import HTTPEndpoint
from streamflow.providers.prices import BATCH_SHARE, Price
from streamflow.providers.text_tools import TextTools
from streamflow.wire.batches import Result
from streamflow.wire.codec import Codec
from streamflow.wire.formats import CODECS, codec_for

_VENDORS = ("openai", "anthropic", None)
_ANY_REQUEST = Request(())


def service_for(endpoints: Sequence[Endpoint], timeout: float, typical: Request = _ANY_REQUEST) -> BatchService:
    """The batch service behind a model's `endpoints`, not yet open. Raises `ConfigError` if there is none.

    It uses the API format that a `typical` request goes out in.
    """
    endpoint = endpoints[0]
    if endpoint.codec is None or endpoint.credentials is None or endpoint.vendor not in _VENDORS:
        raise ConfigError(
            f"{endpoint.name} has no batch service: use an openai: or anthropic: model, or a bare name with the "
            "--base-url of a server that offers the same service"
        )
    if len(endpoints) > 1:
        raise ConfigError("a batch belongs to one account: give one base URL and one key")
    kind = AnthropicBatches if endpoint.codec.path == "messages" else OpenAIBatches
    return kind(codec_for(endpoint.codec, typical), endpoint.credentials, timeout)


async def request_as_sent(endpoint: Endpoint, request: Request) -> Request:
    """What `endpoint` would encode for `request`: unstreamed, and with its tools in text if it takes them so."""
    sent: list[Request] = []

    def keep(request: Request) -> Reply:
        sent.append(request)
        return Reply(AssistantMessage(None))

    await _through(endpoint, request, keep)
    return sent[0]


def saved_result(result: Result, codec: Codec, price: Price | None) -> tuple[BatchResult, ProviderError | None]:
    """A result as it is saved, with its usage at the batch's share of the usual `price`, and its error if it is one."""
    failure = None
    try:
        usage = result.read(codec, _ANY_REQUEST).usage
    except ProviderError as error:
        failure, usage = error, error.usage
    if usage is not None and usage.cost_usd is None and price is not None and (cost := price.cost(usage)) is not None:
        usage = replace(usage, cost_usd=cost * BATCH_SHARE)
    body = result.body.decode(errors="replace")
    return BatchResult(result.status, body, result.request_id, usage, codec.path), failure


async def read_result(endpoint: Endpoint, saved: BatchResult, request: Request) -> Reply:
    """The reply that `endpoint` would have given, or else the `ProviderError` that it would have raised."""
    codec, result = endpoint.codec, Result(saved.status, saved.body.encode(), saved.request_id)
    assert codec is not None
    if saved.path != codec.path:
        codec = codec.sibling(next(kind for kind in CODECS.values() if kind.path == saved.path))
    http = endpoint.inner if isinstance(endpoint, TextTools) else endpoint

    def answer(sent: Request) -> Reply:
        if isinstance(http, HTTPEndpoint) and not saved.seen:
            http.log_batched(codec, sent, result.status, result.body)
        return result.read(codec, sent)

    return await _through(endpoint, request, answer)


async def _through(endpoint: Endpoint, request: Request, answer: Callable[[Request], Reply]) -> Reply:
    request = replace(request, stream=False) if request.stream else request
    return await TextTools(_Answering(answer)).complete(request) if type(endpoint) is TextTools else answer(request)


class _Answering(Endpoint):
    name = "batch"

    def __init__(self, answer: Callable[[Request], Reply]) -> None:
        self._answer = answer

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        return self._answer(request)
