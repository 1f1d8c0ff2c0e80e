"""The options as keywords, for editors and type checkers: a call takes `**options: Unpack[JobKeywords]`.

`make docs` writes this file from the option structs, where each option is declared. Do not edit it.
"""

# ruff: noqa: E501, RUF100
# fmt: off

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from streamflow.jobs.budget import Budget
    from streamflow.jobs.environments import Environment
    from streamflow.providers.credentials import KeyFunction


class ModelKeywords(TypedDict, total=False):
    base_url: str | Sequence[str]
    """The API's URL, ending in /v1. Repeat it to spread the work over several."""
    api_key_env: str | Sequence[str]
    """The variable that holds the key. Repeat it for several keys, or one for each URL."""
    api_key: 'KeyFunction | str | None'
    """The key itself, or a function, sync or async, that returns one that expires."""
    api_key_command: str | None
    """A shell command that prints a key that expires."""
    api: Literal["chat", "completions", "messages", "responses"] | None
    """The wire format, if not the provider's usual one."""
    headers: Mapping[str, str]
    """An extra HTTP header, as NAME=VALUE."""
    timeout: float
    """Seconds that one request may take."""
    idle_timeout: float
    """Seconds that a stream may go without output."""
    log_requests: str | PathLike[str] | None
    """A file to which each raw request and reply is added, with secrets masked."""
    max_retries: int
    """Retries of a failed request. Throttling and outages spend none."""
    rpm: float | None
    """Each endpoint's limit in requests a minute."""
    tpm: float | None
    """Each endpoint's limit in tokens a minute."""
    price: str | tuple[float, float] | None
    """USD a million tokens, as IN,OUT."""
    context_window: int | None
    """The model's context window, in tokens."""
    cache: bool
    """Use prompt caching where it saves money."""
    max_tokens_field: Literal["max_completion_tokens", "max_tokens"] | None
    """The chat format's name for the output cap."""
    replay_reasoning: bool
    """Send reasoning and its signatures back in later steps."""
    text_tools: bool
    """Describe tools in the prompt, for a model with no tool calling."""
    provider_order: str | Sequence[str]
    """A gateway's provider to try first. Repeat it for more."""
    provider_only: str | Sequence[str]
    """A provider that a gateway may use. Repeat it for more."""
    provider_sort: str | None
    """What a gateway ranks its providers by, such as price or cost."""
    pin_provider: str | None
    """The one provider that Vercel's gateway may use."""
    ephemeral_key: bool
    """Make an OpenRouter key for this run alone, and delete it after."""
    ephemeral_key_hours: float
    """Hours until that key expires by itself."""


class ChatKeywords(TypedDict, total=False):
    parameters: Mapping[str, Any]
    """A request parameter, as KEY=JSON, such as seed=7."""
    max_tokens: int | None
    """The most tokens in one reply."""
    reasoning_effort: str | None
    """How hard a reasoning model thinks, such as low or high."""
    temperature: int | float | None
    """The sampling temperature."""
    top_p: int | float | None
    """Sample only from the likeliest tokens, up to this total probability."""
    stream: bool
    """Ask for streamed replies."""
    max_steps: int | None
    """The most model calls in one row; by default 16 for each of its turns."""
    max_tool_calls: int | None
    """The most tool calls in one row; by default 64 for each of its turns."""
    max_repairs: int
    """How often the model may try an invalid call or answer again."""
    parallel_tools: bool
    """Run the tool calls of one reply together."""
    tool_timeout: float | None
    """The seconds that one tool call may take."""
    on_invalid_call: Literal["raise", "repair"]
    """Tell the model what is wrong with a tool call, or fail at once."""
    allow_truncated: bool
    """Keep an answer that was cut off at the token limit."""
    compact: bool
    """Summarise older messages when the context window fills."""


class LoopKeywords(ChatKeywords, total=False):
    system: str | None
    """The system prompt, for conversations that have none of their own."""


class TraceKeywords(LoopKeywords, total=False):
    append_system: str | None
    """Text to add to the system prompt."""
    pi_tools: Sequence[Literal["bash", "edit", "find", "grep", "ls", "read", "write"]]
    """Which of Pi's tools the model gets, with commas between."""
    deadline: float
    """Seconds after which a row fails, with all its processes ended."""
    pi: str | PathLike[str] | None
    """The pi command, if it is not on PATH."""


class InputKeywords(TypedDict, total=False):
    format: Literal["csv", "json", "jsonl", "parquet", "spreadsheet", "text", "tsv"] | None
    """The input's format, if its name and first lines do not tell."""
    prompt_field: str
    """The column or key that holds the prompt."""
    system_field: str | None
    """The column that holds a row's own system prompt, if not `system`; '' for none."""
    image_field: str
    """The column that holds a row's images, by path or URL; '' for none."""
    tools_field: str
    """The column that holds a row's own tool definitions; '' for none."""
    parameters_field: str | None
    """The column that holds a row's own request parameters."""
    regenerate: Literal["all", "last"] | None
    """Answer a finished conversation anew: its last user turn, or each."""
    template: str | None
    """A Jinja2 template that builds each prompt from the row's columns."""
    template_file: str | PathLike[str] | None
    """A UTF-8 file that holds the template."""
    follow_up: bool
    """Continue each row's conversation with the template, not start anew."""
    encoding: str | None
    """The input's encoding, such as cp1252, if it is not Unicode."""
    delimiter: str | None
    """What separates a table's cells, if not , ; | or a tab."""
    header_line: int | None
    """The line of a table that names its columns; 0 for none."""
    sheet: str | None
    """The sheet to read, if several hold prompts."""
    limit: int | None
    """Read only the first N prompts."""


class EnvironmentKeywords(TypedDict, total=False):
    environment: 'Environment | Literal["current-directory", "filesystem", "sandbox"] | None'
    """Where each row's commands run. By default here, and for trace in a sandbox."""
    workspace_from: str | PathLike[str] | None
    """A folder that each workspace starts as a copy of."""
    retain: Sequence[Literal["aborted", "always", "failure", "never", "success"]]
    """Which runs' workspaces to keep. By default those of failure and aborted."""
    sandbox_network: Literal["host", "none"] | None
    """What the sandbox can connect to: nothing, which is the default, or all that this machine can."""
    sandbox_read: Sequence[str | PathLike[str]]
    """A further path that the sandbox may read."""


class JobKeywords(EnvironmentKeywords, total=False):
    concurrency: int | Literal["auto"]
    """Rows in flight, or auto to follow what the provider can take."""
    samples: int
    """Rows to make of each prompt."""
    target: int | None
    """Stop at this many accepted rows, the first in input order."""
    budget: 'Budget | float | None'
    """A hard cap on the job's spend, in USD."""
    shard: str | None
    """I/N: take every Nth row, starting at row I (from 0)."""
    on_failure: Literal["finish", "skip", "stop"]
    """After a row fails: finish and exit 3, skip it and exit 0, or stop at once."""
    stall_timeout: float
    """Seconds of throttling or outage that stop the job."""
    retry_failed: bool
    """Run the failed rows again, with new settings if given."""
    rerun: bool
    """Run the rows of older code or settings again, buying only changed requests."""
    revalidate: bool
    """Judge the saved answers anew."""
    allow_changes: bool
    """Keep finished rows despite changed code, settings or input."""
    overwrite: bool
    """Start afresh, unless the same job is unfinished."""
    journal: str | PathLike[str] | None
    """Where the job's journal is kept, if not at OUT.journal."""
    exact_cells: bool
    """In CSV and TSV, put no apostrophe before text that looks like a formula."""
    events: str | PathLike[str] | None
    """Append every run's events to this JSON Lines file."""
    ray: str | None
    """Run the rows on the Ray cluster at this address, or on a local one."""
    workers: int | None
    """How many Ray workers run rows."""
    batch_api: bool
    """Send the rows through the provider's batch service, at half price."""


class RunJobKeywords(InputKeywords, JobKeywords, total=False):
    pass


class ExportKeywords(TypedDict, total=False):
    format: Literal["dpo", "kto", "openai", "parquet", "sharegpt", "table", "trl"]
    """The format to write."""
    thinking: Literal["drop", "field", "inline"] | None
    """Where reasoning goes. By default: inline in sharegpt, dropped in openai, and otherwise a field."""
    score: str | None
    """The key whose number ranks the rows of a prompt, highest first."""
    best: int | None
    """Keep only the top N rows of each prompt; in dpo, make N pairs."""
    keep_repairs: bool
    """Keep invalid answers and calls, and the requests to correct them."""
    split_calls: bool
    """Give each parallel tool call a turn, as gpt-oss and Llama 3 need."""
    journal: str | PathLike[str] | None
    """Where the job's journal is kept, if not at OUT.journal."""
    exact_cells: bool
    """In CSV and TSV, put no apostrophe before text that looks like a formula."""


class MergeKeywords(TypedDict, total=False):
    allow_changes: bool
    """Accept shards that were made with different settings."""
    allow_gaps: bool
    """Accept shards that lack rows, with no errors file to say why."""
    exact_cells: bool
    """In CSV and TSV, put no apostrophe before text that looks like a formula."""


class BenchKeywords(ModelKeywords, InputKeywords, total=False):
    parameters: Mapping[str, Any]
    """A request parameter, as KEY=JSON, such as seed=7."""
    temperature: int | float | None
    """The sampling temperature."""
    top_p: int | float | None
    """Sample only from the likeliest tokens, up to this total probability."""
    stream: bool
    """Ask for streamed replies. Without them there is no TTFT or TPOT."""
    server_metrics: str | None
    """The server's Prometheus URL, for its queue and cache use. Needs the `metrics` extra."""
    endpoints: Mapping[str, Mapping[str, Any]]
    """An endpoint to compare, as NAME=JSON with its model, base_url and so on."""
    input_tokens: int | str | None
    """A synthetic prompt's length: 512 (the default), 512±128, 100-900 or 128:3,2048:1."""
    max_tokens: int | str | None
    """The most tokens in a reply, in the same forms; 128 for synthetic prompts."""
    turns: int | str
    """The turns of a synthetic session, in the same forms."""
    think_time: float | str
    """Seconds between a reply and the next turn, in the same forms."""
    embed: int | None
    """Measure embeddings, with this many texts in each request."""
    prefix_tokens: int
    """How much of each synthetic prompt is a shared prefix."""
    reuse_prompts: bool
    """Send a prompt again unchanged, so that the server may cache it."""
    concurrency: int | Sequence[int]
    """Requests kept in flight, such as 8 or 1,8,64; 1 if no load is given."""
    rate: float | Sequence[float]
    """Requests started each second, such as 5 or 5,10,20."""
    arrivals: Literal["constant", "poisson"]
    """How the starts of a --rate are spaced."""
    trace: str | PathLike[str] | None
    """A Mooncake trace or a job's dataset, to replay."""
    speed: float | Sequence[float]
    """How fast a trace's clock runs, such as 2 or 1,2,4."""
    max_concurrency: int
    """The most requests in flight under a --rate or a --sweep."""
    requests: int | None
    """The prompts to measure at each load, with all their turns."""
    duration: float | None
    """Seconds for which to send measured requests at each load."""
    warmup: int | None
    """Unmeasured requests before each round, in place of a ramp."""
    rounds: int
    """The turns that compared endpoints take at each load."""
    slo: str | Sequence[str]
    """An objective, such as ttft_p99=500ms, error_rate=1% or requests_per_s=20."""
    sweep: bool
    """Search for the highest load that meets the --slo."""
    baseline: str | PathLike[str] | None
    """An earlier --json report, to compare with."""
    tolerance: float | str
    """How much worse than the baseline a figure may be."""
    budget: float | None
    """A hard cap on the spend, warm-up included, in USD."""
    seed: int
    """Seeds the Poisson arrivals and the lengths."""
    json: str | PathLike[str] | None
    """Write the report, with its formulas, as JSON."""
    jsonl: str | PathLike[str] | None
    """Write each measured request as a line of JSON."""
    html: str | PathLike[str] | None
    """Write the report as one page with charts."""


class MockKeywords(TypedDict, total=False):
    port: int
    """The port to listen on, or 0 for any free one."""
    require_key: str | None
    """Answer 401 to a request without this API key."""
    imitate: Literal["anthropic", "groq", "mistral", "ollama", "openai", "vllm"] | None
    """Refuse and misread the requests that this vendor does."""
    answer_tokens: int | None
    """Pad or cut answers to this many words; 200 make 1 KB."""
    chunks: int | None
    """Stream an answer in this many pieces, not word by word."""
    latency: float
    """Seconds until the first token."""
    latency_sigma: float
    """Make latency log-normal, with that median and this sigma."""
    token_rate: float | None
    """Tokens a second of each answer, after the first."""
    slow_prompt: str | None
    """A prompt that contains this text has the slow latency."""
    slow_latency: float
    """Seconds until the slow prompt's first token."""
    slots: int | None
    """Work on this many requests at once, and queue the rest."""
    prefill_rate: float | None
    """Prompt tokens read a second. Those that are not cached add to the latency."""
    prefix_cache: int
    """Tokens of recent conversations to keep, and to report as cached."""
    saturation: int | None
    """Each request is slower the more are running, and throughput peaks at this many."""
    slowdown: float
    """How many times as long a request takes at saturation."""
    rate_limit: float | None
    """Requests a second, past which the answer is 429."""
    burst: int | None
    """Requests allowed at once after a lull; by default a second's."""
    retry_after: bool
    """Send Retry-After with a 429."""
    limit_headers: bool
    """Announce the rate limit in the headers of every reply."""
    fault_rate: float
    """The share of requests that meet a fault."""
    faults: Sequence[Literal["429", "500", "503", "cut", "reset"]]
    """The faults to draw from."""
    seed: int
    """Seeds the faults and the spread of latency."""
    outage: float
    """Seconds for which every request fails, once."""
    outage_after: int
    """Requests that come before the outage."""
    outage_fault: Literal["429", "500", "503", "cut", "reset"]
    """How requests fail in the outage."""
    fail_prompts: Sequence[str]
    """A prompt that contains this text always fails."""
    fail_status: int
    """The HTTP status of those failures."""
    batch_delay: float
    """Seconds until a batch ends."""
    batch_order: Literal["input", "reversed", "shuffled"]
    """The order of its results."""
    batch_expire_after: int | None
    """A batch expires after this many requests."""
    batch_queue: int | None
    """The most requests that unfinished batches may hold."""
    batch_failure: str | None
    """Refuse each OpenAI batch's whole file, with this code."""
    batch_failure_line: int | None
    """The line that such a refusal names."""
    batch_submit_fault: Literal["dropped", "unconfirmed"] | None
    """Reset a submission's connection, before the batch is made or after."""
