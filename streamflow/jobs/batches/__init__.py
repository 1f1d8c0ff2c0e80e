"""Runs a job's rows through a provider's batch service, in place of the generate stage."""

from streamflow.jobs.batches.cancel import Cancelled, cancel_batches
from streamflow.jobs.batches.direct import after_batches
from streamflow.jobs.batches.stage import generate_in_batches

__all__ = ["Cancelled", "after_batches", "cancel_batches", "generate_in_batches"]
