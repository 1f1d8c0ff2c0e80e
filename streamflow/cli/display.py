"""A job on stderr: a live display on a terminal, and an occasional plain line anywhere else."""

import sys
from collections import deque
from typing import TYPE_CHECKING, Self

from streamflow.cli.terminal import printable, say
from streamflow.jobs.progress import Progress
from streamflow.llm.usage import Usage, money

if TYPE_CHECKING:
    from rich.live import Live

_REDRAW_SECONDS = 0.25
_PLAIN_SECONDS = 10.0
_BAR_WIDTH = 40
_MOST_BATCHES = 12
_RATE_SAMPLES = 120  # half a minute on a terminal


class Display:
    """Call it with each `Progress`. `last` is the latest."""

    def __init__(self, shown: bool) -> None:
        self.last: Progress | None = None
        self._shown, self._on_terminal = shown, sys.stderr.isatty()
        self._interval = float("inf") if not shown else _REDRAW_SECONDS if self._on_terminal else _PLAIN_SECONDS
        self._history = deque([(0.0, 0)], maxlen=_RATE_SAMPLES if self._on_terminal else 4)
        self._live: Live | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._live is not None:
            self._live.stop()

    def __call__(self, progress: Progress) -> None:
        if self._shown and progress.reading and not (self.last and self.last.reading):
            say(progress.reading)
        self.last = progress
        if progress.seconds - self._history[-1][0] < self._interval:
            return
        self._history.append((progress.seconds, progress.completed))
        since, completed = self._history[0]
        lines = _lines(progress, (progress.completed - completed) / (progress.seconds - since))
        if self._on_terminal:
            self._draw(progress, lines)
        else:
            say("; ".join(lines + _batches(progress)))

    def _draw(self, progress: Progress, lines: list[str]) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        if self._live is None:
            # What a tool prints goes above the display, unless stdout leads somewhere else.
            console = Console(stderr=True)
            self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())
            self._live.start()
            console.show_cursor()  # or a kill would leave it hidden
        texts = [Text(printable(line), style) for line, style in zip(lines, ("bold", "", "dim"), strict=True)]
        texts += (Text(printable(line), "dim") for line in _batches(progress))
        bar = ProgressBar(progress.total, progress.finished, width=_BAR_WIDTH, complete_style="cyan")
        self._live.update(Group(texts[0], bar, Text(), *texts[1:]), refresh=True)


def summary(progress: Progress) -> list[str]:
    """What a job did, once it has ended."""
    done = [f"{progress.completed:,} row{'s' * (progress.completed != 1)} in {_duration(progress.seconds)}"]
    if progress.completed:
        done.append(_rate(progress.completed / progress.seconds))
    if earlier := progress.finished - progress.completed:
        done.append(f"{earlier:,} finished earlier")
    pace = _troubles(progress) + ([f"paced by {progress.pace}"] if progress.pace else [])
    return [", ".join(parts) for parts in (done, _counts(progress), _calls(progress), pace) if parts]


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{int(seconds)} s"
    hours, minutes = divmod(int(seconds) // 60, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {int(seconds) % 60:02} s"


def _lines(progress: Progress, rate: float) -> list[str]:
    total = "" if progress.total is None else f" of {progress.total:,}"
    heading = [f"{progress.finished:,}{total} rows", _rate(rate)]
    if progress.total is not None and rate:
        heading.append(f"{_duration((progress.total - progress.finished) / rate)} left")
    if progress.batches:  # rows end in bursts, so their rate foretells nothing
        del heading[1:]
    running = sum(batch.requests for batch in progress.batches)
    state = [f"{running:,} in batches" if running else f"{progress.running:,} running", *_troubles(progress)]
    if progress.pace:
        state.append(f"waiting for {progress.pace}")
    return [", ".join(parts) for parts in (heading, _counts(progress), state)]


def _batches(progress: Progress) -> list[str]:
    shown, more = progress.batches[:_MOST_BATCHES], len(progress.batches) - _MOST_BATCHES
    lines = [f"{batch.name}: {batch.state.replace('_', ' ')}, {batch.done:,} of {batch.requests:,}" for batch in shown]
    return [*lines, f"and {more} more"] if more > 0 else lines


def _counts(progress: Progress) -> list[str]:
    others = {"rejected": progress.rejected, "failed": progress.failed}
    return [
        f"{progress.written:,} written",
        *(f"{n:,} {name}" for name, n in others.items() if n),
        *_used(progress.usage, progress.held_usd),
    ]


def _troubles(progress: Progress) -> list[str]:
    return [f"{n:,} {name}" for name, n in {"retried": progress.retries, "throttled": progress.throttled}.items() if n]


def _used(usage: Usage, held_usd: float) -> list[str]:
    used = [f"{usage.total_tokens:,} tokens"] if usage.total_tokens else []
    if usage.cached_tokens and usage.prompt_tokens:
        used.append(f"{usage.cached_tokens / usage.prompt_tokens:.0%} of prompt tokens cached")
    if held_usd:
        return [*used, f"{money(usage.cost_usd or 0.0)} billed", f"{money(held_usd)} held for requests that were lost"]
    return used if usage.cost_usd is None else [*used, money(usage.cost_usd)]


def _calls(progress: Progress) -> list[str]:
    """What saved calls spared, and which tools kept them from sparing more."""
    calls = progress.calls
    if not calls.replayed:
        return []
    changed = [
        f"the tool {name} gave another result {times:,} time{'s' * (times != 1)}, so later calls were bought again"
        for name, times in calls.changed_tools.items()
    ]
    return [f"{calls.replayed:,} call{'s' * (calls.replayed != 1)} replayed", f"{calls.bought:,} bought", *changed]


def _rate(per_second: float) -> str:
    return f"{per_second:,.0f} rows/s" if per_second >= 10 else f"{per_second:.2g} rows/s"
