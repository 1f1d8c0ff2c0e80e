"""Stand-ins for a model and for a provider, for users' own tests."""

from streamflow.providers.scripted import ScriptedModel, call
from streamflow.server.mock.provider import MockProvider

__all__ = ["MockProvider", "ScriptedModel", "call"]
