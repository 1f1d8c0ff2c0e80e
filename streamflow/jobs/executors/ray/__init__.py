"""Runs rows on Ray actors. Ray itself is imported only when the first row is to run."""
