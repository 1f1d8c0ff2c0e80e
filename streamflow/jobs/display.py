"""Jobs on stderr: live on a terminal, one line that is rewritten in a notebook, and an occasional line elsewhere."""

import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from streamflow.jobs.progress import Progress
from streamflow.llm.usage import Usage, money
from streamflow.terminal import printable, say

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_REDRAW_SECONDS = 0.25
_PLAIN_SECONDS = 10.0
_BAR_WIDTH = 40
_MOST_BATCHES = 12
_RATE_SAMPLES = 120  # half a minute on a terminal


class _Screen:
    """Where progress goes. It is a context manager, whose end takes down what is live."""

    def __init__(self) -> None:
        self._on_terminal, self._in_notebook = sys.stderr.isatty(), "ipykernel" in sys.modules
        self._interval = _REDRAW_SECONDS if self._on_terminal or self._in_notebook else _PLAIN_SECONDS
        self._live: Live | None = None
        self._width = 0  # of the line in a notebook

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._live is not None:
            with suppress(OSError):  # the terminal has been closed
                self._live.stop()
        if self._width:
            self._write_plain("")

    def _write_plain(self, line: str) -> None:
        if self._in_notebook:
            print(f"\r{printable(line):{self._width}}", end="" if line else "\r", file=sys.stderr, flush=True)
            self._width = len(line)
        else:
            say(line)

    def _draw(self, *parts: "RenderableType") -> None:
        from rich.console import Console, Group
        from rich.live import Live

        with suppress(OSError):
            if self._live is None:
                # What a tool prints goes above the display, unless stdout leads somewhere else.
                console, redirect = Console(stderr=True), sys.stdout.isatty()
                self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=redirect)
                self._live.start()
                console.show_cursor()  # or a kill would leave it hidden
            self._live.update(Group(*parts), refresh=True)


class Display(_Screen):
    """Call it with each `Progress` of one job. `last` is the latest. If it `sums_up`, it ends with the summary."""

    def __init__(self, shown: bool, *, sums_up: bool = False) -> None:
        super().__init__()
        self.last: Progress | None = None
        self._shown, self._sums_up = shown, sums_up
        self._history = deque([(0.0, 0)], maxlen=_RATE_SAMPLES if self._interval == _REDRAW_SECONDS else 4)

    def __exit__(self, *exc_info: object) -> None:
        super().__exit__(*exc_info)
        if self._sums_up and self.last is not None and self.last.read:
            say("\n".join(summary(self.last)))

    def __call__(self, progress: Progress) -> None:
        if self._shown and progress.reading and not (self.last and self.last.reading):
            say(progress.reading)
        self.last = progress
        if not self._shown or progress.seconds - self._history[-1][0] < self._interval:
            return
        self._history.append((progress.seconds, progress.completed))
        since, completed = self._history[0]
        lines = _lines(progress, (progress.completed - completed) / (progress.seconds - since))
        if not self._on_terminal:
            self._write_plain("; ".join(lines + _batches(progress)))
            return
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        texts = [Text(printable(line), style) for line, style in zip(lines, ("bold", "", "dim"), strict=True)]
        texts += (Text(printable(line), "dim") for line in _batches(progress))
        bar = ProgressBar(progress.total, progress.finished, width=_BAR_WIDTH, complete_style="cyan")
        self._draw(texts[0], bar, Text(), *texts[1:])


class StageDisplay(_Screen):
    """A line for each stage of a chain. It is shown if any of them asks for that, and ends with their summaries."""

    def __init__(self) -> None:
        super().__init__()
        self._stages: list[tuple[str, Display]] = []
        self._shown, self._drawn_at = False, monotonic()

    def __exit__(self, *exc_info: object) -> None:
        super().__exit__(*exc_info)
        for line in self._described(summary) if self._shown else ():
            say(line)

    def add(self, name: str, *, shown: bool) -> Callable[[Progress], None]:
        """Put a stage before those so far, and return what to call with its progress."""
        self._stages.insert(0, (name, hidden := Display(shown=False)))
        self._shown |= shown
        return partial(self._update, hidden)

    def _update(self, stage: Display, progress: Progress) -> None:
        stage(progress)
        if not self._shown or monotonic() - self._drawn_at < self._interval:
            return
        self._drawn_at = monotonic()
        lines = self._described(lambda last: _lines(last, last.completed / max(last.seconds, _REDRAW_SECONDS)))
        if self._on_terminal:
            from rich.text import Text

            self._draw(*(Text(printable(line)) for line in lines))
        else:
            self._write_plain((" | " if self._in_notebook else "\n").join(lines))

    def _described(self, describe: Callable[[Progress], list[str]]) -> list[str]:
        return [f"{name}: {'; '.join(describe(stage.last))}" for name, stage in self._stages if stage.last is not None]


def also(show: Callable[[Progress], None], callback: Callable[[Progress], Any] | None) -> Callable[[Progress], Any]:
    """One `on_progress` that feeds a display, and the user's own callback if there is one."""

    def both(progress: Progress) -> Any:
        show(progress)
        return None if callback is None else callback(progress)

    return both


def summary(progress: Progress) -> list[str]:
    """What a job did, once it has ended."""
    done = [f"{progress.completed:,} row{'s' * (progress.completed != 1)} in {_duration(progress.seconds)}"]
    if progress.completed:
        done.append(_rate(progress.completed / progress.seconds))
    if earlier := progress.finished - progress.completed:
        done.append(f"{earlier:,} finished earlier")
    pace = _troubles(progress) + ([f"paced by {progress.pace}"] if progress.pace else [])
    masked = [f"a secret was masked in {progress.masked:,} of the answers"] if progress.masked else []
    return [", ".join(parts) for parts in (done, _counts(progress), _calls(progress), masked, pace) if parts]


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
    if progress.batches or progress.slow_tool:  # the rate so far foretells nothing
        del heading[1:]
    running = sum(batch.requests for batch in progress.batches)
    state = [f"{running:,} in batches" if running else f"{progress.running:,} running", *_troubles(progress)]
    if tool := progress.slow_tool:
        state.append(f"{tool.row} has been in the tool {tool.name} for {_duration(tool.seconds)}")
    elif progress.pace:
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
