"""Async streams with bounded buffers, and the cancellation and limits that go with them. Standard library only."""

from streamflow.flow.backoff import Backoff
from streamflow.flow.cancel import CancelToken
from streamflow.flow.chain import Flow
from streamflow.flow.channel import Channel, ChannelClosedError
from streamflow.flow.limiters import ConcurrencyLimiter, RateLimiter
from streamflow.flow.report import FlowReport, StageReport
from streamflow.flow.running import RunningFlow

__all__ = [
    "Backoff",
    "CancelToken",
    "Channel",
    "ChannelClosedError",
    "ConcurrencyLimiter",
    "Flow",
    "FlowReport",
    "RateLimiter",
    "RunningFlow",
    "StageReport",
]
