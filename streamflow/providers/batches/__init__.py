"""Clients for the batch services of OpenAI and Anthropic."""

from streamflow.providers.batches.endpoints import read_result, request_as_sent, saved_result, service_for
from streamflow.providers.batches.service import BatchService, Upload

__all__ = ["BatchService", "Upload", "read_result", "request_as_sent", "saved_result", "service_for"]
