"""Adds up one run as its requests end, in memory that does not grow with their number."""

from itertools import pairwise
from typing import Any

from streamflow.bench.checks import check_client, warnings_for
from streamflow.bench.monitor import Monitor
from streamflow.bench.report import ErrorCount, Figures, Run
from streamflow.bench.rounds import Round, throughput_interval
from streamflow.bench.slo import Objective
from streamflow.bench.timing import Sample
from streamflow.reporting.histogram import Histogram, Thinned

_OF_SAMPLES = ("ttft_ms", "first_answer_ms", "tpot_ms", "latency_ms", "input_tokens", "output_tokens")
_DERIVED = ("gap_ms", "scheduled_ttft_ms", "scheduled_latency_ms", "conversation_ms")
_SUMMED = ("cached_tokens", "reasoning_tokens", "cost_usd")
_MOST_KINDS = 50


class Tally:
    """`points` are a spread of its successful samples, for the timeline."""

    def __init__(
        self, name: str, concurrency: int | None, rate: float | None, objectives: list[Objective], monitor: Monitor
    ) -> None:
        self.name, self.concurrency, self.rate = name, concurrency, rate
        self.monitor = monitor
        self.values = {name: Histogram() for name in (*_OF_SAMPLES, *_DERIVED)}
        self.points = Thinned[Sample]()
        self.rounds: list[Round] = []
        self.requests = 0
        self._objectives = objectives
        self._delays = Histogram()
        self._errors: dict[str, ErrorCount] = {}
        self._sums: dict[str, Any] = {}
        self._good = self._estimated = 0

    def add(self, sample: Sample, chunks: list[float]) -> None:
        """Count a request toward the latest round."""
        values, delay = self.values, sample.send_delay_ms
        self.requests += 1
        if self._objectives:
            self._good += all([objective.judge(sample) for objective in self._objectives])  # noqa: C419 (each counts it)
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
        add_gap = values["gap_ms"].add
        for earlier, later in pairwise(chunks):
            add_gap((later - earlier) * 1000)
        if delay is not None:
            values["scheduled_latency_ms"].add(sample.latency_ms + delay)
            if sample.ttft_ms is not None:
                values["scheduled_ttft_ms"].add(sample.ttft_ms + delay)
        self._estimated += sample.tokens_estimated
        self.rounds[-1].output_tokens += sample.output_tokens or 0
        self.points.add(sample)

    def run(self, cap: int, tokens_asked: int | None, complete: bool) -> Run:
        """`cap` is the limit on prompts in flight, and `tokens_asked` the length set for replies."""
        figures = {name: Figures.of(values) for name, values in self.values.items()}
        rounds = [each for each in self.rounds if each.seconds]
        seconds = sum(each.seconds for each in rounds)
        succeeded = self.values["latency_ms"].count
        read, written = (self.values[name].total for name in ("input_tokens", "output_tokens"))
        verdicts = [objective.verdict() for objective in self._objectives]
        peak = max((each.peak for each in self.rounds), default=0)

        def per_second(amount: float) -> float | None:
            return round(amount / seconds, 3) if seconds else None

        run = Run(
            name=self.name,
            concurrency=self.concurrency,
            rate=self.rate,
            complete=complete,
            rounds=len(rounds),
            seconds=round(seconds, 6),
            requests=self.requests,
            failed=self.requests - succeeded,
            error_rate=(self.requests - succeeded) / self.requests if self.requests else None,
            errors=dict(sorted(self._errors.items(), key=lambda item: -item[1].count)),
            **figures,
            estimated_requests=self._estimated,
            cached_tokens=self._sums.get("cached_tokens"),
            reasoning_tokens=self._sums.get("reasoning_tokens"),
            cost_usd=self._sums.get("cost_usd"),
            requests_per_s=per_second(succeeded),
            output_tokens_per_s=per_second(written),
            output_tokens_per_s_ci95=throughput_interval(rounds),
            total_tokens_per_s=per_second(read + written),
            goodput_per_s=per_second(self._good) if verdicts else None,
            slo=verdicts,
            slo_met=all(verdict.met for verdict in verdicts) if verdicts else None,
            client=check_client(self.monitor, figures, Figures.of(self._delays), peak, cap),
            warnings=[],
        )
        run.warnings.extend(warnings_for(run, tokens_asked))
        return run
