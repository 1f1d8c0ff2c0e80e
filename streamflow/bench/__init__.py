"""The provider benchmark: latency and throughput figures that measure the server, not the client."""

from streamflow.bench.report import Report, Run
from streamflow.bench.run import run_bench

__all__ = ["Report", "Run", "run_bench"]
