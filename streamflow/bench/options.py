"""The options of a benchmark."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from streamflow.errors import ConfigError
from streamflow.llm.options import Parameters, Temperature, TopP
from streamflow.options import Count, Natural, Options, Positive, about
from streamflow.providers.options import ABOUT_MODEL, ModelOptions

MOST_RATE = 1_000_000
_FEWEST_REQUESTS, _REQUESTS_A_STREAM, _SECONDS_OF_RATE = 20, 10, 20

_Streams = Annotated[int, Meta(ge=1, le=65_535)]  # each takes one of this machine's ports
_Rate = Annotated[float, Meta(gt=0, le=MOST_RATE)]


class TargetOptions(ModelOptions, frozen=True, kw_only=True):
    """One endpoint. With `endpoints`, what they all have unless they say otherwise."""

    model: Annotated[str | None, ABOUT_MODEL] = None
    parameters: Parameters = field(default_factory=dict)
    temperature: Temperature = None
    top_p: TopP = None
    stream: Annotated[bool, about("Ask for streamed replies. Without them there is no TTFT or TPOT.")] = True
    server_metrics: Annotated[
        str | None, about("The server's Prometheus URL, for its queue and cache use. Needs the `metrics` extra.")
    ] = None
    endpoints: Annotated[
        dict[str, dict[str, Any]],
        about("An endpoint to compare, as NAME=JSON with its model, base_url and so on.", flag="--endpoint"),
    ] = field(default_factory=dict)

    # These would hide what a benchmark is there to show, so they are no flags.
    max_retries: Annotated[Natural, about("Always 0.", secret=True)] = 0
    rpm: Annotated[Positive | None, about("Never set.", secret=True)] = None
    tpm: Annotated[Positive | None, about("Never set.", secret=True)] = None

    def __post_init__(self) -> None:
        if self.max_retries or self.rpm or self.tpm:
            raise ConfigError("a benchmark neither retries nor paces itself: drop max_retries, rpm and tpm")

    def request_parameters(self) -> dict[str, Any]:
        """`parameters`, with the options that are short for one."""
        sampling = {"temperature": self.temperature, "top_p": self.top_p}
        return self.parameters | {name: value for name, value in sampling.items() if value is not None}


class WorkOptions(Options, frozen=True, kw_only=True):
    input_tokens: Annotated[
        int | str | None, about("A synthetic prompt's length: 512 (the default), 512±128, 100-900 or 128:3,2048:1.")
    ] = None
    max_tokens: Annotated[
        int | str | None, about("The most tokens in a reply, in the same forms; 128 for synthetic prompts.")
    ] = None
    turns: Annotated[int | str, about("The turns of a synthetic session, in the same forms.")] = 1
    think_time: Annotated[float | str, about("Seconds between a reply and the next turn, in the same forms.")] = 0.0
    embed: Annotated[Count | None, about("Measure embeddings, with this many texts in each request.")] = None
    prefix_tokens: Annotated[Natural, about("How much of each synthetic prompt is a shared prefix.")] = 0
    reuse_prompts: Annotated[bool, about("Send a prompt again unchanged, so that the server may cache it.")] = False


class LoadOptions(Options, frozen=True, kw_only=True):
    concurrency: Annotated[
        _Streams | tuple[_Streams, ...], about("Requests kept in flight, such as 8 or 1,8,64; 1 if no load is given.")
    ] = ()
    rate: Annotated[_Rate | tuple[_Rate, ...], about("Requests started each second, such as 5 or 5,10,20.")] = ()
    arrivals: Annotated[Literal["poisson", "constant"], about("How the starts of a --rate are spaced.")] = "poisson"
    trace: Annotated[str | None, about("A Mooncake trace or a job's dataset, to replay.", path=True)] = None
    speed: Annotated[_Rate | tuple[_Rate, ...], about("How fast a trace's clock runs, such as 2 or 1,2,4.")] = ()
    max_concurrency: Annotated[_Streams, about("The most requests in flight under a --rate or a --sweep.")] = 4096
    requests: Annotated[Count | None, about("The prompts to measure at each load, with all their turns.")] = None
    duration: Annotated[Positive | None, about("Seconds for which to send measured requests at each load.")] = None
    warmup: Annotated[Natural | None, about("Unmeasured requests before each round, in place of a ramp.")] = None
    rounds: Annotated[Count, about("The turns that compared endpoints take at each load.")] = 4
    slo: Annotated[
        str | tuple[str, ...], about("An objective, such as ttft_p99=500ms, error_rate=1% or requests_per_s=20.")
    ] = ()
    sweep: Annotated[bool, about("Search for the highest load that meets the --slo.")] = False
    baseline: Annotated[str | None, about("An earlier --json report, to compare with.", path=True)] = None
    tolerance: Annotated[float | str, about("How much worse than the baseline a figure may be.")] = "5%"
    budget: Annotated[Positive | None, about("A hard cap on the spend, warm-up included, in USD.")] = None
    seed: Annotated[int, about("Seeds the Poisson arrivals and the lengths.")] = 0

    def __post_init__(self) -> None:
        if self.concurrency and self.rate:
            raise ConfigError("give --concurrency or --rate, not both; --max-concurrency caps a rate")
        if self.speed and not self.keeps_clock:
            raise ConfigError("--speed scales the clock of a --trace, and goes with neither --concurrency nor --rate")
        if self.requests and self.duration:
            raise ConfigError("give --requests or --duration, not both")
        if self.sweep and not self.slo:
            raise ConfigError("--sweep needs an objective to search by, such as --slo ttft_p99=500ms")
        if self.sweep and len(self.levels) > 1:
            raise ConfigError("--sweep chooses its own loads: give it only the one to start from")

    @property
    def keeps_clock(self) -> bool:
        """Whether a trace's own times are the load."""
        return bool(self.trace) and not (self.concurrency or self.rate)

    @property
    def kind(self) -> Literal["concurrency", "rate", "speed"]:
        """What its `levels` are."""
        return "speed" if self.keeps_clock else "rate" if self.rate else "concurrency"

    @property
    def levels(self) -> tuple[float, ...]:
        """The loads asked for, each once."""
        given = self.speed or self.rate or self.concurrency or 1
        return tuple(dict.fromkeys(given)) if isinstance(given, tuple) else (given,)

    def may_prolong(self, is_priced: bool) -> bool:
        """Whether a run may go on until its SLO can be judged. Only a sweep that costs nothing passes a given limit."""
        return not self.requests and (not self.duration or (self.sweep and not is_priced))

    def requests_at(self, level: float) -> int:
        """How many requests to measure at a load. For streams with a `duration`, it is only a guess."""
        if self.rate and self.duration:
            return math.ceil(level * self.duration)
        usual = math.ceil(level * (_SECONDS_OF_RATE if self.rate else _REQUESTS_A_STREAM))
        return self.requests or max(usual, _FEWEST_REQUESTS)


class FileOptions(Options, frozen=True, kw_only=True):
    json: Annotated[str | None, about("Write the report, with its formulas, as JSON.", path=True)] = None
    jsonl: Annotated[str | None, about("Write each measured request as a line of JSON.", path=True)] = None
    html: Annotated[str | None, about("Write the report as one page with charts.", path=True)] = None
