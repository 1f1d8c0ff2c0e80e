"""Adds up one run as its requests end, in memory that does not grow with their number."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, linear_regression, median_high, pvariance
from typing import Any, NamedTuple

from streamflow.bench.monitor import Monitor, check_client, warnings_for
from streamflow.bench.report import ErrorCount, Figures, Interval, ObjectiveResult, Run, Turn
from streamflow.bench.targets import Sample, TimedModel
from streamflow.bench.verdicts import Objective
from streamflow.reporting.histogram import Histogram, Thinned
from streamflow.reporting.page import Point, number

_OF_SAMPLES = ("ttft_ms", "first_answer_ms", "tpot_ms", "latency_ms", "input_tokens", "output_tokens")
_DERIVED = ("gap_ms", "scheduled_ttft_ms", "scheduled_latency_ms", "conversation_ms")
_SUMMED = ("cached_tokens", "reasoning_tokens", "cost_usd")
_BY_TURN = ("ttft_ms", "latency_ms", "input_tokens", "cached_tokens")
_MOST_KINDS, _MOST_TURNS = 50, 50
_STUDENT_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)  # by degrees of freedom
_SHORTEST_WINDOW = 1.5  # mean prompts
_MOST_FILLING = 0.02  # of a window
_LEAST_GROWTH, _LEAST_RISE_SECONDS = 0.02, 0.1


class Totals(NamedTuple):
    """The successful requests and their tokens, up to a time or in that many seconds."""

    seconds: float = 0.0
    requests: int = 0
    output_tokens: int = 0
    total_tokens: int = 0

    def plus(self, sample: Sample) -> "Totals":
        written = sample.output_tokens or 0
        total = written + (sample.input_tokens or 0)
        return Totals(self.seconds, self.requests + 1, self.output_tokens + written, self.total_tokens + total)


class Round:
    """An unbroken stretch of load. `peak` is the most prompts in flight, and `ends` how many have ended.

    `busy` is the sum of the seconds that its measured `prompts` took. A round `at_rate` takes the length of a prompt
    to fill, which its warm-up may not have given it.
    """

    def __init__(self, at_rate: bool = False) -> None:
        self.peak = self.ends = self.prompts = 0
        self.busy = 0.0
        self._at_rate = at_rate
        self._began = math.inf
        self._waits, self._paces = Thinned[Point](), Thinned[Point]()
        self._all = self._measured = Totals()
        self._marks = Thinned[Totals](8)
        self._closed: Totals | None = None
        self._last_end = 0.0

    @property
    def is_steady(self) -> bool:
        """Whether its window was long enough for what ended in it to stand for the throughput."""
        return not self.prompts or self._bounds[-1].seconds - self._bounds[0].seconds >= _SHORTEST_WINDOW * self._mean

    @property
    def _mean(self) -> float:
        return self.busy / self.prompts

    @property
    def _bounds(self) -> list[Totals]:
        return [*self._marks.items, self._closed or self._all._replace(seconds=self._last_end)]

    def start(self, at: float, in_flight: int) -> None:
        self._began, self.peak = min(self._began, at), max(self.peak, in_flight)

    def mark(self, at: float) -> None:
        """Note that a measured prompt is leaving. The first opens the steady window."""
        self._marks.add_some(1, lambda _: self._all._replace(seconds=at))

    def close(self, at: float) -> None:
        """Note that sending has stopped, which closes the window."""
        self._closed = self._all._replace(seconds=at)

    def end(self, model: TimedModel, measured: bool) -> None:
        self.ends += 1
        for sample, _ in model.calls:
            if sample.error is None:
                self._all = self._all.plus(sample)
                self._measured = self._measured.plus(sample) if measured else self._measured
        if measured:
            self.prompts += 1
            self.busy += model.ended - model.began
            self._last_end = model.ended
            # Once sending stops, the load drains and replies quicken.
            if self._closed is None and model.calls and (pace := model.calls[0][0].tpot_ms):
                self._paces.add((model.began, pace / 1000))

    def waited(self, due: float, seconds: float) -> None:
        """Note how long after it was `due` a request's first output came."""
        self._waits.add((due, seconds))

    def slices(self) -> list[Totals]:
        """What succeeded in each part of the window; or in the whole round, if that was too short to be steady."""
        if not self.prompts:
            return []
        bounds = self._bounds
        if not self.is_steady:
            return [self._measured._replace(seconds=self._last_end - bounds[0].seconds)]
        filled = self._began + self._mean - _MOST_FILLING * (bounds[-1].seconds - bounds[0].seconds)
        while self._at_rate and len(bounds) > 2 and bounds[0].seconds < filled:
            del bounds[0]
        return [Totals._make(b - a for a, b in zip(*pair, strict=True)) for pair in pairwise(bounds)]

    def queue_growth(self, tokens: float) -> float:
        """By how many seconds a reply of that many `tokens` grew later each second, or 0 with no clear trend.

        A server that takes all requests into its batch has no wait for the first chunk: its replies slow down instead.
        """
        writing = [(at, pace * tokens) for at, pace in self._paces.items]
        usual = fmean([seconds for _, seconds in writing] or [0])
        return _trend(self._waits.items, _LEAST_RISE_SECONDS) + _trend(writing, max(_LEAST_RISE_SECONDS, usual / 2))


class Tally:
    """`load` is the run's concurrency, rate or speed, by that name. `points` are a spread of its successful samples."""

    def __init__(self, name: str, load: dict[str, Any], objectives: list[Objective], monitor: Monitor) -> None:
        self.name = name
        self.load: dict[str, Any] = {"concurrency": None, "rate": None} | load
        self.monitor = monitor
        self.values = {name: Histogram() for name in (*_OF_SAMPLES, *_DERIVED)}
        self.points = Thinned[Sample]()
        self.rounds: list[Round] = []
        self.requests = 0
        self._objectives = objectives
        self._delays = Histogram()
        self._errors: dict[str, ErrorCount] = {}
        self._sums: dict[str, Any] = {}
        self._turns: dict[int, dict[str, Histogram]] = {}
        self._good = self._estimated = self._reconnects = self._asked = 0

    @property
    def can_be_judged(self) -> bool:
        """Whether there are requests enough for every objective, or one is lost however the rest go."""
        objectives = self._objectives
        return any(each.is_lost for each in objectives) or all(self.requests >= each.fewest for each in objectives)

    def start_round(self) -> Round:
        self.rounds.append(Round(at_rate=bool(self.load["rate"])))
        return self.rounds[-1]

    def add(self, sample: Sample, chunks: list[float]) -> None:
        """Count a request toward the latest round."""
        values, delay = self.values, sample.send_delay_ms
        self.requests += 1
        self._reconnects += sample.reconnects
        if self._objectives:
            within = [objective.judge(sample) for objective in self._objectives]
            self._good += sample.error is None and all(within)
        if delay is not None:
            self._delays.add(delay)
        for name in _SUMMED:
            if (value := getattr(sample, name)) is not None:
                self._sums[name] = self._sums.get(name, 0) + value
        if sample.error is not None:
            kind = sample.error if sample.error in self._errors or len(self._errors) < _MOST_KINDS else "other"
            self._errors.setdefault(kind, ErrorCount(0, sample.message or "")).count += 1
            return
        for name in _OF_SAMPLES:
            if (value := getattr(sample, name)) is not None:
                values[name].add(value)
        if sample.call < _MOST_TURNS:
            if sample.call not in self._turns:
                self._turns[sample.call] = {name: Histogram() for name in _BY_TURN}
            for name, of_turn in self._turns[sample.call].items():
                if (value := getattr(sample, name)) is not None:
                    of_turn.add(value)
        add_gap = values["gap_ms"].add
        for earlier, later in pairwise(chunks):
            add_gap((later - earlier) * 1000)
        if delay is not None:
            values["scheduled_latency_ms"].add(sample.latency_ms + delay)
            if sample.ttft_ms is not None:
                values["scheduled_ttft_ms"].add(sample.ttft_ms + delay)
            wait = delay + (sample.latency_ms if sample.ttft_ms is None else sample.ttft_ms)
            self.rounds[-1].waited(sample.sent_s - delay / 1000, wait / 1000)
        self._estimated += sample.tokens_estimated
        self._asked += sample.max_tokens or 0
        self.points.add(sample)

    def run(self, cap: int, sets_lengths: bool, complete: bool) -> Run:
        """`cap` is the limit on prompts in flight, and `sets_lengths` whether replies were meant to reach theirs."""
        figures: dict[str, Any] = {name: Figures.of(values) for name, values in self.values.items()}
        succeeded = self.values["latency_ms"].count
        slices = [each for stretch in self.rounds for each in stretch.slices()]
        requests_per_s, requests_interval = _rate(slices, "requests")
        tokens_per_s, tokens_interval = _rate(slices, "output_tokens")
        good = round((requests_per_s or 0) * self._good / (succeeded or 1), 3)
        rates: dict[str, Any] = {
            "requests_per_s": requests_per_s,
            "output_tokens_per_s": tokens_per_s,
            "total_tokens_per_s": _rate(slices, "total_tokens")[0],
            "goodput_per_s": good if self._objectives else None,
        }
        growths = [each.queue_growth(figures["output_tokens"].mean or 0) for each in self.rounds if self.load["rate"]]
        growth = round(median_high(growths), 4) if growths else None
        verdicts = [objective.verdict(rates) for objective in self._objectives]
        if verdicts and growth:
            reason = f"as replies came {number(growth * 1000)} ms later each second"
            verdicts.append(ObjectiveResult("a steady queue", growth, False, reason))
        met = {verdict.met for verdict in verdicts}
        peak = max((each.peak for each in self.rounds), default=0)
        turns = [Turn(call + 1, *map(Figures.of, values.values())) for call, values in sorted(self._turns.items())]
        run = Run(
            name=self.name,
            **self.load,
            complete=complete,
            rounds=sum(bool(each.prompts) for each in self.rounds),
            seconds=round(sum(each.seconds for each in slices), 6),
            requests=self.requests,
            failed=self.requests - succeeded,
            reconnects=self._reconnects,
            error_rate=(self.requests - succeeded) / self.requests if self.requests else None,
            errors=dict(sorted(self._errors.items(), key=lambda item: -item[1].count)),
            **figures,
            estimated_requests=self._estimated,
            cached_tokens=self._sums.get("cached_tokens"),
            reasoning_tokens=self._sums.get("reasoning_tokens"),
            cost_usd=self._sums.get("cost_usd"),
            **rates,
            requests_per_s_ci95=requests_interval,
            output_tokens_per_s_ci95=tokens_interval,
            queue_growth=growth,
            turns=turns if len(turns) > 1 else [],
            server={name: Figures.of(values) for name, values in self.monitor.gauges.items()},
            slo=verdicts,
            slo_met=False if False in met else True if met == {True} else None,
            client=check_client(self.monitor, figures, Figures.of(self._delays), peak, cap),
            warnings=[],
        )
        run.warnings.extend(
            warnings_for(run, self.monitor, self._asked / succeeded if sets_lengths and succeeded else None)
        )
        if complete and not all(each.is_steady for each in self.rounds):
            run.warnings.append("the run was too short to be steady, so throughput is understated; measure for longer")
        return run


def _trend(points: Sequence[Point], least_rise: float) -> float:
    """The slope of seconds against time, or 0 if it is slight, within chance, or short of `least_rise` in all."""
    times = [at for at, _ in points]
    if len(set(times)) < 10:
        return 0.0
    slope, start = linear_regression(times, [seconds for _, seconds in points])
    scatter = pvariance([seconds - start - slope * at for at, seconds in points])
    error = math.sqrt(scatter / pvariance(times) / (len(times) - 2))
    return slope if slope > max(_LEAST_GROWTH, 3 * error, least_rise / (max(times) - min(times))) else 0.0


def _rate(slices: Sequence[Totals], name: str) -> tuple[float | None, Interval | None]:
    """How many of `name` there were each second, and the 95% interval of that."""
    if not (seconds := sum(each.seconds for each in slices)):
        return None, None
    rate = sum(getattr(each, name) for each in slices) / seconds
    if (freedom := len(slices) - 1) < 1:
        return round(rate, 3), None
    scatter = sum((getattr(each, name) - rate * each.seconds) ** 2 for each in slices)
    margin = _STUDENT_95[min(freedom, len(_STUDENT_95)) - 1] * math.sqrt(scatter * len(slices) / freedom) / seconds
    return round(rate, 3), (round(max(rate - margin, 0.0), 3), round(rate + margin, 3))
