"""The models that a job's workers share: the driver opens them and lends out their keys, limiters and pace."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError, Disposition
from streamflow.flow import Backoff
from streamflow.jobs.budget import JobBudget
from streamflow.jobs.executors.ray.account import Branch, FarLimiter, Limiter
from streamflow.jobs.executors.ray.pace import FarPace, Pace
from streamflow.llm.errors import ProviderError
from streamflow.llm.usage import Meter, current_meter
from streamflow.providers.base import Endpoint
from streamflow.providers.credentials import Credentials
from streamflow.providers.retrying_model import RetryingModel

Keys = dict[int, list[Credentials]]
"""For each model that is shared, by its place in the parcel, how to reach each of its HTTP endpoints."""

_KEY_ATTEMPTS = 5


class Shared(Struct):
    """`paces` has one for each gate of the shared models. A worker names one of `limiters` by its place."""

    keys: Keys = {}
    paces: list[Pace] = []
    limiters: list[Limiter] = []


async def lend(models: Sequence[RetryingModel], main: object, budget: JobBudget, stack: AsyncExitStack) -> Shared:
    """On the driver: open the models that have keys or rate limits, and make any ephemeral keys."""
    shared = Shared()
    for number, model in enumerate(models):
        if not (_http(model) or model.options.rpm or model.options.tpm):
            continue
        try:
            await stack.enter_async_context(model)
        except ConfigError:
            if model is main:
                raise
            continue  # a file may define a model that the job never calls
        shared.keys[number] = [await _with_key(endpoint, budget) for endpoint in _http(model)]
        for gate in model.limiters:
            shared.paces.append(pace := Pace(gate))
            shared.limiters += filter(None, (gate.rpm, gate.tpm, pace))
    return shared


async def borrow(models: Sequence[RetryingModel], keys: Keys, branch: Branch, stack: AsyncExitStack) -> list[FarPace]:
    """On a worker: open the same models, with stand-ins for what `lend` listed, in the same order."""
    paces, limiters = [], map(partial(FarLimiter, branch), count())
    for number, accesses in keys.items():
        for endpoint, access in zip(_http(models[number]), accesses, strict=True):
            endpoint.use_credentials(access)
        await stack.enter_async_context(models[number])
        for gate in models[number].limiters:
            rpm, tpm = gate.rpm and next(limiters), gate.tpm and next(limiters)
            paces.append(pace := FarPace(gate, branch, next(limiters)))
            gate.use_remote(pace, rpm, tpm)
    return paces


async def _with_key(endpoint: Endpoint, budget: JobBudget) -> Credentials:
    assert endpoint.credentials is not None
    bound, failures = current_meter.set(Meter(budget)), 0  # an ephemeral key is limited to the budget
    try:
        while True:
            try:
                return replace(endpoint.credentials, key=await endpoint.key(), key_env=None)
            except ProviderError as error:
                if error.disposition is Disposition.STOP_JOB or (failures := failures + 1) == _KEY_ATTEMPTS:
                    raise
                await asyncio.sleep(error.retry_after or Backoff().delay(failures))
    finally:
        current_meter.reset(bound)


def _http(model: RetryingModel) -> list[Endpoint]:
    return [endpoint for endpoint in model.endpoints if endpoint.credentials is not None]
