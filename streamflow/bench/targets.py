"""The endpoints under test, and the timed calls that one prompt makes to one of them."""

import asyncio
from collections.abc import Iterable
from contextlib import AsyncExitStack
from itertools import cycle
from time import perf_counter
from typing import Any

from msgspec.structs import asdict, replace

from streamflow.bench.options import TargetOptions
from streamflow.bench.timing import Sample, Stopwatch
from streamflow.errors import ConfigError
from streamflow.llm.errors import BudgetError
from streamflow.llm.model import Listener, Model, Reply, Request
from streamflow.llm.resource import Resource
from streamflow.llm.usage import Meter, current_meter
from streamflow.masking import hide_credentials
from streamflow.providers.factory import get_model
from streamflow.providers.metering import Metered
from streamflow.providers.options import ModelOptions
from streamflow.providers.retrying_model import RetryingModel

_CREDENTIALS = ("api_key", "api_key_env", "api_key_command", "headers")
_DEFAULTS = TargetOptions()


class Target(Resource):
    """A model's bare endpoints, priced but neither retried nor paced. Several URLs or keys take requests in turn.

    `prompt_seconds` is how long its prompts took of late, and `answered` whether any request has succeeded.
    """

    def __init__(self, name: str | None, model: str | Model, options: TargetOptions) -> None:
        stack = get_model(model, **_given(options, ModelOptions.__struct_fields__))
        assert isinstance(stack, RetryingModel)
        self._stack = stack
        self.name = name or stack.name
        self.parameters = options.request_parameters()
        self.prompt_seconds: float | None = None
        self.answered = False
        self.description = {
            "model": stack.name,
            "urls": [each.url for each in stack.endpoints if each.url is not None],
            "parameters": hide_credentials(self.parameters),
        }

    async def open(self, stack: AsyncExitStack) -> None:
        await stack.enter_async_context(self._stack)
        # Looked up now, since loading the price list beside a request would delay its chunks.
        price = await asyncio.to_thread(lambda: self._stack.price)
        self.routes = cycle([Metered(endpoint, price) for endpoint in self._stack.endpoints])


class Visit:
    """The model that one prompt talks to. It streams every call, and keeps its sample and its chunks' times.

    `error` is what ended the prompt, if it failed.
    """

    def __init__(self, target: Target, meter: Meter, origin: float) -> None:
        self.meter = meter
        self.calls: list[tuple[Sample, list[float]]] = []
        self.error: BaseException | None = None
        self.began = self.ended = perf_counter()
        self._target, self._origin = target, origin

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        target = self._target
        if target.parameters or not request.stream:
            request = replace(request, parameters={**request.parameters, **target.parameters}, stream=True)
        watch = Stopwatch(listen)
        try:
            reply = await next(target.routes).complete(request, watch, current_meter.get() or self.meter)
        except (BudgetError, ConfigError):
            raise  # nothing was sent
        except Exception as error:
            self._sample(watch).fail(error)
            raise
        self._sample(watch).succeed(watch, request, reply)
        target.answered = True
        return reply

    def _sample(self, watch: Stopwatch) -> Sample:
        sample = Sample.timed(watch, self._origin)
        self.calls.append((sample, watch.chunks))
        return sample


def make_targets(model: str | Model | None, options: TargetOptions, fallback: Model | None) -> list[Target]:
    """The named endpoints, or else the one model. `fallback` is the pipeline's own."""
    model = model or options.model
    if not options.endpoints:
        if (chosen := model or fallback) is None:
            raise ConfigError("name what to measure with --model, or several endpoints with --endpoint")
        return [Target(None, chosen, options)]
    shared: dict[str, Any] = asdict(options) | {"endpoints": {}}
    if credentials := _given(options, _CREDENTIALS):
        raise ConfigError(f"{min(credentials)} would go to every endpoint: give it inside each one that needs it")
    return [_named(name, {"model": model} | own, shared) for name, own in options.endpoints.items()]


def _named(name: str, own: dict[str, Any], shared: dict[str, Any]) -> Target:
    try:
        if (model := own.pop("model")) is None:
            raise ConfigError("it needs a model")
        options = TargetOptions.parse(shared | own)
        return Target(name, model, replace(options, parameters=shared["parameters"] | options.parameters))
    except ConfigError as error:
        raise ConfigError(f"the endpoint {name!r}: {error}") from None


def _given(options: TargetOptions, names: Iterable[str]) -> dict[str, Any]:
    """Those of `names` that are not at their defaults."""
    return {name: getattr(options, name) for name in names if getattr(options, name) != getattr(_DEFAULTS, name)}
