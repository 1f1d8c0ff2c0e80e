"""Executors run a job's rows: in this process, on Ray or through a batch service."""
