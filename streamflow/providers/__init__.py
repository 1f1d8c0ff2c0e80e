"""Models behind HTTP APIs and in this process, with retries, pacing and prices."""
