"""Who may use the endpoint, and which agent serves them."""

import hmac
from collections.abc import Awaitable, Callable

from aiohttp import web

from streamflow.errors import ConfigError
from streamflow.llm.hooks import resolved
from streamflow.masking import register_secret
from streamflow.server.agent import Agent
from streamflow.server.failures import HTTPError
from streamflow.server.guard import OTHER_ORIGIN, is_loopback, refusal

AgentFor = Callable[[str], Agent | Awaitable[Agent | None] | None]
Admit = Callable[[web.Request], Awaitable[Agent]]
"""Gives the agent that serves a request, or raises `HTTPError`."""


def on_loopback(agent: Agent) -> Admit:
    async def admit(http: web.Request) -> Agent:
        if reason := refusal(http.headers.get("Host"), http.headers.get("Origin")):
            raise HTTPError(403, reason)
        # The application that this is mounted in may listen anywhere, and a program can send any Host.
        if http.remote and not is_loopback(http.remote):
            raise HTTPError(403, "this server requires no key, so it answers only programs on its own machine")
        return agent

    return admit


def by_key(agent_for: AgentFor) -> Admit:
    async def admit(http: web.Request) -> Agent:
        if (origin := http.headers.get("Origin")) is not None and origin.partition("://")[2] != http.host:
            raise HTTPError(403, OTHER_ORIGIN)
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        agent: Agent | None = await resolved(agent_for(key)) if key and scheme.lower() == "bearer" else None
        if agent is None:
            raise HTTPError(401, "the API key is missing or wrong; send the one that this server requires")
        return agent

    return admit


def with_key(required: str, agent: Agent) -> Admit:
    if not (isinstance(required, str) and required.strip()):
        raise ConfigError("require_key must be text that is not empty")
    register_secret(required)
    expected = required.strip().encode()
    return by_key(lambda key: agent if hmac.compare_digest(key.encode(errors="replace"), expected) else None)
