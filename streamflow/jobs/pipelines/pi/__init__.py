"""Traces of the Pi coding agent."""

from streamflow.jobs.pipelines.pi.pipeline import PiTracePipeline

__all__ = ["PiTracePipeline"]
