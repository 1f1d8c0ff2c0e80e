"""How the mock provider behaves."""

from typing import Annotated, Literal

from msgspec import Meta

from streamflow.options import Count, Natural, Options, Positive, about

Port = Annotated[int, Meta(ge=0, le=65535), about("The port to listen on, or 0 for any free one.")]
Fault = Literal["429", "500", "503", "reset", "cut"]
_NotNegative = Annotated[float, Meta(ge=0)]


class MockOptions(Options, frozen=True, kw_only=True):
    port: Port = 0
    require_key: Annotated[str | None, about("Answer 401 to a request without this API key.")] = None
    imitate: Annotated[
        Literal["openai", "anthropic", "mistral", "groq", "vllm", "ollama"] | None,
        about("Refuse and misread the requests that this vendor does."),
    ] = None

    answer_tokens: Annotated[Count | None, about("Pad or cut answers to this many words; 200 make 1 KB.")] = None
    chunks: Annotated[Count | None, about("Stream an answer in this many pieces, not word by word.")] = None

    latency: Annotated[_NotNegative, about("Seconds until the first token.")] = 0.0
    latency_sigma: Annotated[_NotNegative, about("Make latency log-normal, with that median and this sigma.")] = 0.0
    token_rate: Annotated[Positive | None, about("Tokens a second of each answer, after the first.")] = None
    slow_prompt: Annotated[str | None, about("A prompt that contains this text has the slow latency.")] = None
    slow_latency: Annotated[_NotNegative, about("Seconds until the slow prompt's first token.")] = 10.0
    slots: Annotated[Count | None, about("Work on this many requests at once, and queue the rest.")] = None
    prefill_rate: Annotated[
        Positive | None, about("Prompt tokens read a second. Those that are not cached add to the latency.")
    ] = None
    prefix_cache: Annotated[Natural, about("Tokens of recent conversations to keep, and to report as cached.")] = 0
    saturation: Annotated[
        Count | None, about("Each request is slower the more are running, and throughput peaks at this many.")
    ] = None
    slowdown: Annotated[float, Meta(ge=1), about("How many times as long a request takes at saturation.")] = 4.0

    rate_limit: Annotated[Positive | None, about("Requests a second, past which the answer is 429.")] = None
    burst: Annotated[Count | None, about("Requests allowed at once after a lull; by default a second's.")] = None
    retry_after: Annotated[bool, about("Send Retry-After with a 429.")] = False
    limit_headers: Annotated[bool, about("Announce the rate limit in the headers of every reply.")] = False

    fault_rate: Annotated[float, Meta(ge=0, le=1), about("The share of requests that meet a fault.")] = 0.0
    faults: Annotated[tuple[Fault, ...], Meta(min_length=1), about("The faults to draw from.", flag="--fault")] = (
        "500",
        "reset",
        "cut",
    )
    seed: Annotated[int, about("Seeds the faults and the spread of latency.")] = 0
    outage: Annotated[_NotNegative, about("Seconds for which every request fails, once.")] = 0.0
    outage_after: Annotated[Natural, about("Requests that come before the outage.")] = 0
    outage_fault: Annotated[Fault, about("How requests fail in the outage.")] = "503"
    fail_prompts: Annotated[
        tuple[str, ...], about("A prompt that contains this text always fails.", flag="--fail-prompt")
    ] = ()
    fail_status: Annotated[int, Meta(ge=400, le=599), about("The HTTP status of those failures.")] = 500

    batch_delay: Annotated[_NotNegative, about("Seconds until a batch ends.")] = 0.0
    batch_order: Annotated[Literal["shuffled", "reversed", "input"], about("The order of its results.")] = "shuffled"
    batch_expire_after: Annotated[Natural | None, about("A batch expires after this many requests.")] = None
    batch_queue: Annotated[Natural | None, about("The most requests that unfinished batches may hold.")] = None
    batch_failure: Annotated[str | None, about("Refuse each OpenAI batch's whole file, with this code.")] = None
    batch_failure_line: Annotated[Count | None, about("The line that such a refusal names.")] = None
    batch_submit_fault: Annotated[
        Literal["dropped", "unconfirmed"] | None,
        about("Reset a submission's connection, before the batch is made or after."),
    ] = None
