import pytest

from streamflow.flow import Backoff
from streamflow.jobs.executors.batch_api import submitter
from streamflow.providers.batches import AnthropicBatches, OpenAIBatches
from streamflow.testing import MockProvider
from tests.batches.support import BatchDesk


@pytest.fixture
async def mock():
    async with MockProvider(log=True) as provider:
        yield provider


@pytest.fixture
def desk(tmp_path, mock, monkeypatch):
    """A job that uses OpenAI's service."""
    monkeypatch.setattr(submitter, "_QUEUE_BACKOFF", Backoff(0.01, 0.05))
    return BatchDesk(tmp_path, mock, "chat")


@pytest.fixture(params=["chat", pytest.param("messages", marks=pytest.mark.full)])
def either(desk, request):
    """A job that uses each service in turn."""
    desk.api = request.param
    return desk


@pytest.fixture
def limit(monkeypatch):
    """Lowers the services' limits."""

    def lower(**limits):
        for service in (OpenAIBatches, AnthropicBatches):
            for name, value in limits.items():
                monkeypatch.setattr(service, name, value)

    return lower
