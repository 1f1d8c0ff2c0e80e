"""Service level objectives. A failed request is slower than any limit, so refusing load cannot meet one."""

import math
import re
from typing import Self

from streamflow.bench.report import ObjectiveResult
from streamflow.bench.timing import Sample
from streamflow.errors import ConfigError
from streamflow.reporting.histogram import Histogram

_METRICS = ("ttft", "first_answer", "tpot", "latency")
_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_TIME = re.compile(rf"({'|'.join(_METRICS)})_p(100|999|\d\d?(?:\.\d+)?)={_NUMBER}(ms|s)")
_ERRORS = re.compile(rf"error_rate={_NUMBER}(%?)")


class Objective:
    """One objective, and how one run stands against it: `percent` of its requests must be within `limit_ms`.

    With no `metric`, they only have to succeed.
    """

    def __init__(self, text: str, metric: str | None, percent: float, limit_ms: float) -> None:
        self.text, self.metric, self.percent, self.limit_ms = text, metric, percent, limit_ms
        self._values = Histogram()
        self._judged = self._within = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        if (found := _TIME.fullmatch(text)) and (percent := 99.9 if found[2] == "999" else float(found[2])):
            return cls(text, f"{found[1]}_ms", percent, float(found[3]) * (1000 if found[4] == "s" else 1))
        if (found := _ERRORS.fullmatch(text)) and (percent := float(found[1]) * (1 if found[2] else 100)) < 100:
            return cls(text, None, 100 - percent, math.inf)
        raise ConfigError(
            f"--slo takes METRIC_pNN=TIME in ms or s, such as ttft_p99=500ms, or error_rate=1%, not {text!r}; "
            f"the metrics are {', '.join(_METRICS)}"
        )

    def judge(self, sample: Sample) -> bool:
        """Count `sample`, and say whether it is within the limit. A wait in the client counts toward its times."""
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

    def verdict(self) -> ObjectiveResult:
        if not self._judged:
            return ObjectiveResult(self.text, None, False)
        needed, timed = math.ceil(round(self._judged * self.percent / 100, 6)), self._values.count
        value = None
        if self.metric is None:
            value = (self._judged - timed) / self._judged
        elif 0 < needed <= timed:
            value = round(self._values.percentile(100 * needed / timed), 3)
        return ObjectiveResult(self.text, value, self._within >= needed)


def parse_objectives(given: str | tuple[str, ...]) -> list[Objective]:
    lists = (given,) if isinstance(given, str) else given
    return [Objective.parse(text) for each in lists for text in each.replace(" ", "").split(",")]
