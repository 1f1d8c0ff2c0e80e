"""Which models have a batch service."""

from streamflow.errors import ConfigError
from streamflow.llm.model import ManagedModel
from streamflow.providers.batches.anthropic import AnthropicBatches
from streamflow.providers.batches.openai import OpenAIBatches
from streamflow.providers.batches.service import BatchService
from streamflow.providers.retrying_model import RetryingModel

_VENDORS = ("openai", "anthropic", None)


def service_for(model: ManagedModel | None) -> BatchService:
    """The batch service behind `model`, not yet open. Raises `ConfigError` if there is none."""
    endpoint = model.endpoints[0] if isinstance(model, RetryingModel) else None
    if endpoint is None or endpoint.codec is None or endpoint.credentials is None or endpoint.vendor not in _VENDORS:
        raise ConfigError(
            f"{model.name if model else 'a pipeline with no model'} has no batch service: use an openai: or anthropic: "
            "model, or a bare name with the --base-url of a server that offers the same service"
        )
    assert isinstance(model, RetryingModel)
    if len(model.endpoints) > 1:
        raise ConfigError("a batch belongs to one account: give one base URL and one key")
    kind = AnthropicBatches if endpoint.codec.path == "messages" else OpenAIBatches
    return kind(endpoint.codec, endpoint.credentials, model.options.timeout)
