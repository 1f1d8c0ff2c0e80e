"""Traces of the Pi coding agent."""
