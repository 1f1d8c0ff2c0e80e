"""Exit codes."""

DONE = 0
STOPPED = 1
USAGE = 2  # or a bad setting, or a conflict
INCOMPLETE = 3  # done, with failed rows or short of a target
INTERRUPTED = 130
