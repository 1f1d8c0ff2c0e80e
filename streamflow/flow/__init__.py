"""Async streams with bounded buffers, and the cancellation and limits that go with them. Standard library only."""

from streamflow.flow.cancel import CancelToken
from streamflow.flow.chain import Flow
from streamflow.flow.channel import Channel, ChannelClosedError
from streamflow.flow.limiters import Backoff, ConcurrencyLimiter, RateLimiter
from streamflow.flow.running import RunningFlow
from streamflow.flow.stage_output import FlowReport, StageReport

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
