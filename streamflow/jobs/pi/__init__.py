"""Traces of the Pi coding agent."""

from streamflow.jobs.pi.pipeline import PiTracePipeline

__all__ = ["PiTracePipeline"]
