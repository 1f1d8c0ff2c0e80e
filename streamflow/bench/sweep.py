"""The choice of loads: those that were given, or a search for the highest that meets the SLO."""

from collections.abc import Sequence

from streamflow.bench.options import LoadOptions
from streamflow.bench.report import Run

_PRECISION = 1.1
_MOST_HALVINGS = 4


def next_level(options: LoadOptions, done: Sequence[Run]) -> float | None:
    """An endpoint's next load after the runs that it has `done`, or None if it has finished.

    A sweep doubles the load until the SLO is missed, then halves the difference until it is a tenth. It goes no
    higher than a load at which the client was the limit.
    """
    if not (options.sweep and done):
        return options.levels[len(done)] if len(done) < len(options.levels) else None
    met = max((run for run in done if run.slo_met), key=lambda run: run.level, default=None)
    missed = min((run.level for run in done if not run.slo_met), default=None)
    if met is None:
        level = done[-1].level / 2 if len(done) <= _MOST_HALVINGS or not options.rate else 0
    elif missed is None:
        level = 0 if met.client.limited else met.level * 2
    else:
        level = (met.level + missed) / 2 if missed > met.level * _PRECISION else 0
    level = float(f"{level:.3g}") if options.rate else min(int(level), options.max_concurrency)
    return level if level and all(run.level != level for run in done) else None


def highest_met(runs: Sequence[Run]) -> float | None:
    """The highest load that met the SLO, with none below it that missed."""
    highest = None
    for run in sorted(runs, key=lambda run: run.level):
        if not (run.slo_met and run.complete):
            break
        highest = run.level
    return highest
