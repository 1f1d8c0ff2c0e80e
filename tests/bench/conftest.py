import pytest

from tests.flow.clock import now


@pytest.fixture
def jumping_clock(monkeypatch):
    """A benchmark's times come from the virtual loop, and its monitor wakes seldom, so that hours take no time."""
    for module in ("run", "load", "monitor", "targets"):
        monkeypatch.setattr(f"streamflow.bench.{module}.perf_counter", now)
    monkeypatch.setattr("streamflow.bench.monitor._INTERVAL", 1.0)
