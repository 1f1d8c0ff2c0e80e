"""Async streams with bounded buffers, and the cancellation and limits that go with them. Standard library only."""

from streamflow.flow.backoff import Backoff
from streamflow.flow.cancel import CancelToken
from streamflow.flow.limiters import ConcurrencyLimiter, RateLimiter

__all__ = ["Backoff", "CancelToken", "ConcurrencyLimiter", "RateLimiter"]
