"""Whether figures are good enough: objectives, the search for the highest load that meets them, and the baseline."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from streamflow.bench.options import MOST_RATE, LoadOptions
from streamflow.bench.report import Change, Interval, ObjectiveResult, Report, Run
from streamflow.bench.targets import Sample
from streamflow.errors import ConfigError
from streamflow.reporting.histogram import Histogram
from streamflow.reporting.page import number

_METRICS = ("ttft", "first_answer", "tpot", "latency")
_RATES = ("requests_per_s", "output_tokens_per_s", "total_tokens_per_s", "goodput_per_s")
_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_TIME = re.compile(rf"({'|'.join(_METRICS)})_p(100|999|\d\d?(?:\.\d+)?)={_NUMBER}(ms|s)")
_ERRORS = re.compile(rf"error_rate={_NUMBER}(%?)")
_FLOOR = re.compile(rf"({'|'.join(_RATES)})>?={_NUMBER}")
_SHARE = re.compile(rf"{_NUMBER}(%?)")

_PRECISION = 1.1
_MOST_HALVINGS = 4
_TIMER_NOISE_MS = 2.0

_Measured = tuple[float | None, Interval | None]


class Objective:
    """One objective, and how one run stands against it: `percent` of its requests must be within `limit_ms`.

    A failed request is slower than any limit, so refusing load cannot meet one. With no `metric`, requests only have to
    succeed. With a `floor`, the metric is a throughput, which must reach that.

    It needs `fewest` requests: so many that a server at the very limit shows a slow one 19 times in 20.
    """

    def __init__(
        self,
        text: str,
        metric: str | None,
        percent: float = 100,
        limit_ms: float = math.inf,
        floor: float | None = None,
    ) -> None:
        self.text, self.metric, self.percent, self.limit_ms, self.floor = text, metric, percent, limit_ms, floor
        self.fewest = math.ceil(math.log(0.05, percent / 100)) if percent < 100 else 1
        self._values = Histogram()
        self._judged = self._within = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        if (found := _TIME.fullmatch(text)) and (percent := 99.9 if found[2] == "999" else float(found[2])):
            return cls(text, f"{found[1]}_ms", percent, float(found[3]) * (1000 if found[4] == "s" else 1))
        if (found := _ERRORS.fullmatch(text)) and (percent := float(found[1]) * (1 if found[2] else 100)) < 100:
            return cls(text, None, 100 - percent)
        if found := _FLOOR.fullmatch(text):
            return cls(text, found[1], floor=float(found[2]))
        raise ConfigError(
            f"--slo takes METRIC_pNN=TIME in ms or s, such as ttft_p99=500ms, error_rate=1%, or a floor such as "
            f"requests_per_s=20, not {text!r}; the metrics are {', '.join(_METRICS + _RATES)}"
        )

    @property
    def is_lost(self) -> bool:
        """Whether too many requests were slow for it to be met by `fewest`, however the rest go."""
        return self._judged - self._within > self.fewest * (1 - self.percent / 100)

    def judge(self, sample: Sample) -> bool:
        """Count `sample`, and say whether it is within the limit. A wait in the client counts toward its times."""
        if self.floor is not None:
            return True
        value = 0.0 if self.metric is None else getattr(sample, self.metric)
        if self.metric != "tpot_ms":
            value = value if value is None else value + (sample.send_delay_ms or 0.0)
        elif value is None and sample.error is None:
            return True  # a reply in one piece has no pace
        self._judged += 1
        if value is None or sample.error is not None:
            return False
        self._values.add(value)
        within: bool = value <= self.limit_ms
        self._within += within
        return within

    def verdict(self, rates: dict[str, float | None]) -> ObjectiveResult:
        """`rates` are the run's throughputs, by name."""
        if self.floor is not None:
            rate = rates[self.metric or ""]
            return self._result(rate, None if (rate or 0) >= self.floor else f"at {number(rate)}")
        needed, timed = math.ceil(round(self._judged * self.percent / 100, 6)), self._values.count
        if self.metric is None and self._judged:
            value = (self._judged - timed) / self._judged
            miss = f"at {value:.1%}"
        elif 0 < needed <= timed:
            value = round(self._values.percentile(100 * needed / timed), 3)
            miss = f"at {number(value)} ms"
        else:
            value, miss = None, "as too many requests failed or had no such figure"
        if self._judged < self.fewest and not self.is_lost:
            reason = f"as it takes {self.fewest:,} requests to judge, and {self._judged:,} were measured"
            return ObjectiveResult(self.text, value, None, reason)
        return self._result(value, miss if self._within < needed else None)

    def _result(self, value: float | None, reason: str | None) -> ObjectiveResult:
        return ObjectiveResult(self.text, value, reason is None, reason)


def parse_objectives(given: str | tuple[str, ...]) -> list[Objective]:
    lists = (given,) if isinstance(given, str) else given
    return [Objective.parse(text) for each in lists for text in each.replace(" ", "").split(",")]


def next_level(options: LoadOptions, done: Sequence[Run]) -> float | None:
    """An endpoint's next load after the runs that it has `done`, or None if it has finished.

    A sweep doubles the load until the SLO is missed, then halves the difference until it is a tenth. It goes no
    higher than a load at which the client was the limit, or than the server could finish while its queue grew. A run
    with no verdict ends it, since more of them would only cost money.
    """
    if not (options.sweep and done):
        return options.levels[len(done)] if len(done) < len(options.levels) else None
    if done[-1].slo_met is None:
        return None
    is_whole = options.kind == "concurrency"
    met = max((run for run in done if not run.overloaded), key=lambda run: run.level, default=None)
    missed = min((run.level for run in done if run.overloaded), default=None)
    if met is None:
        level = done[-1].level / 2 if len(done) <= _MOST_HALVINGS or is_whole else 0
    elif missed is None:
        level = 0 if met.client.limited else met.level * 2
    else:
        missed = min([missed, *(most for most in map(_capacity, done) if most > met.level)])
        level = (met.level + missed) / 2 if missed > met.level * _PRECISION else 0
    level = min(int(level), options.max_concurrency) if is_whole else min(float(f"{level:.3g}"), MOST_RATE)
    return level if level and all(run.level != level for run in done) else None


def _capacity(run: Run) -> float:
    """The prompts a second that the server finished, if it was given more than that."""
    if not (run.queue_growth and run.requests_per_s):
        return math.inf
    return run.requests_per_s * (run.turns[0].latency_ms.count / run.latency_ms.count if run.turns else 1)


def highest_met(runs: Sequence[Run]) -> float | None:
    """The highest load that met the SLO, with none below it overloaded."""
    highest = None
    for run in sorted(runs, key=lambda run: run.level):
        if run.overloaded or not run.complete:
            break
        highest = run.level if run.slo_met else highest
    return highest


class Baseline:
    """An earlier report. A figure has regressed if all of its change's interval is worse than the tolerance."""

    def __init__(self, path: str, options: LoadOptions, names: Sequence[str]) -> None:
        """Refuses a report that has nothing to compare with some run of the endpoints in `names`."""
        share = _SHARE.fullmatch(str(options.tolerance).replace(" ", ""))
        if share is None or (not share[2] and float(share[1]) >= 1):
            raise ConfigError(f"--tolerance takes a share, such as 5% or 0.05, not {options.tolerance!r}")
        self._tolerance, self._sweep = float(share[1]) / (100 if share[2] else 1), options.sweep
        try:
            old = msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=Report)
        except (OSError, UnicodeError, msgspec.DecodeError) as error:
            raise ConfigError(f"the baseline {path} cannot be read as a report from --json: {error}") from None
        self._work = old.settings.get("work", {})
        alone = len(names) == len(old.endpoints) == 1  # then the model may be another
        self._runs = {name: [run for run in old.runs if alone or run.name == name] for name in names}
        for name, runs in self._runs.items():
            levels = {getattr(run, options.kind) for run in runs if run.complete and run.latency_ms.count}
            if not (highest_met(runs) in levels - {None} if options.sweep else levels.issuperset(options.levels)):
                had = ", ".join(map(old.label, old.runs))
                raise ConfigError(f"the baseline {path} has no like run of {name}; repeat its loads and SLO: {had}")

    def compared(self, report: Report) -> Report:
        """`report` with its changes. It fails if any is a regression, or if a run was too short to show one."""
        changes, work = [*self._changes(report)], report.settings["work"]
        if other := [name for name, value in self._work.items() if work.get(name) != value]:
            for run in report.runs:
                run.warnings.append(f"the baseline's work was not the same, in its {', '.join(other)}")
        report = replace(report, changes=changes)
        return replace(report, passed=report.passed and not (unjudged(report) or any(c.regressed for c in changes)))

    def _changes(self, report: Report) -> Iterator[Change]:
        """A sweep is judged by its highest load alone, since figures swing widely near a server's limit."""
        for name, earlier in self._runs.items():
            runs = [run for run in report.runs if run.name == name and run.complete]
            if self._sweep:
                yield from self._change(name, "highest_load", _highest(earlier), _highest(runs))
                continue
            for new in runs:
                old = _figures(next(run for run in earlier if run.load == new.load))
                for figure, measured in _figures(new).items():
                    yield from self._change(report.label(new), figure, old[figure], measured)

    def _change(self, run: str, figure: str, before: _Measured, after: _Measured) -> Iterator[Change]:
        (old, old_bounds), (new, new_bounds) = before, after
        if old is None or new is None or not (old or new):
            return
        interval, regressed = None, False
        if old_bounds and new_bounds:
            (old_low, old_high), (new_low, new_high) = old_bounds, new_bounds
            if old_low:
                interval = round(new_low / old_high - 1, 4), round(new_high / old_low - 1, 4)
            if figure.endswith(("_per_s", "_load")):
                regressed = new_high < old_low * (1 - self._tolerance)
            else:
                regressed = new_low - old_high > max(old_high * self._tolerance, _TIMER_NOISE_MS * ("_ms" in figure))
        yield Change(run, figure, old, new, interval, regressed)


def unjudged(report: Report) -> list[str]:
    """The runs in which neither a time nor a throughput had samples enough to be compared with the baseline's."""
    judged = {each.run for each in report.changes if each.ci95 and each.figure != "error_rate"}
    return [*dict.fromkeys(each.run for each in report.changes if each.run not in judged)]


def _figures(run: Run) -> dict[str, _Measured]:
    found: dict[str, _Measured] = {
        f"{name} {percentile}": (getattr(getattr(run, name), percentile), getattr(run, name).ci95.get(percentile))
        for name in ("ttft_ms", "tpot_ms", "latency_ms")
        for percentile in ("p50", "p99")
    }
    # Wilson's interval at √2 standard errors. Two of those are apart when the rates differ with 95% confidence.
    margin = math.sqrt(2 * run.failed * (1 - (run.error_rate or 0)) + 1)
    failures = (run.failed + 1 - margin) / (run.requests + 2), (run.failed + 1 + margin) / (run.requests + 2)
    return found | {
        "requests_per_s": (run.requests_per_s, run.requests_per_s_ci95),
        "output_tokens_per_s": (run.output_tokens_per_s, run.output_tokens_per_s_ci95),
        "error_rate": (run.error_rate, failures),
    }


def _highest(runs: Sequence[Run]) -> _Measured:
    """The true limit lies between the highest load that met the SLO and the next that was tried."""
    if (level := highest_met(runs)) is None:
        return None, None
    return level, (level, min((run.level for run in runs if run.level > level), default=level))
