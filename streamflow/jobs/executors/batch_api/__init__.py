"""Runs rows through a provider's batch service."""
