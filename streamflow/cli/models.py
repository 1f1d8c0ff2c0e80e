"""The flags that choose a model, for every command that takes one."""

from typing import Annotated

from msgspec.structs import asdict

from streamflow.llm.model import ManagedModel
from streamflow.providers.factory import get_model
from streamflow.providers.options import ABOUT_MODEL, ModelOptions


class ModelChoice(ModelOptions, frozen=True, kw_only=True):
    model: Annotated[str, ABOUT_MODEL]


def chosen_model(choice: ModelChoice) -> ManagedModel:
    options = asdict(choice)
    return get_model(options.pop("model"), **options)
