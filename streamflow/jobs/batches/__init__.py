"""Runs a job's rows through a provider's batch service, in place of the generate stage."""

from streamflow.jobs.batches.cancel import Cancelled, cancel_batches

__all__ = ["Cancelled", "cancel_batches"]
