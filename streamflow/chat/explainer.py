"""`Explainer`: an answer drawn only from numbered evidence, with its citations checked."""

import secrets
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import cache, lru_cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, TypedDict, Unpack

import msgspec
from msgspec import Struct

from streamflow.atomic import StrPath
from streamflow.chat.evidence import (
    INSUFFICIENT_EVIDENCE,
    OPENING,
    Answer,
    Evidence,
    Explanation,
    ExplanationMeta,
    as_evidence,
    cited_text,
    references,
    show,
    trim_evidence,
    unfounded,
)
from streamflow.errors import ConfigError
from streamflow.flow import CancelToken
from streamflow.llm.config import LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.errors import ContextOverflowError, LoopError, TruncatedError
from streamflow.llm.loop import run_loop
from streamflow.llm.model import Model
from streamflow.llm.options import LoopOptions
from streamflow.llm.redaction import Redact, Redactor, map_text
from streamflow.llm.request import estimate_message, estimate_tokens
from streamflow.llm.resource import Resource, logger
from streamflow.llm.templates import compile_template
from streamflow.llm.usage import Meter, current_meter
from streamflow.options import Count
from streamflow.providers.factory import get_model

Domains = Mapping[str, str] | StrPath | None
"""More templates by name, or a TOML file of them. Each is one line that says what to look for."""

_compiled = lru_cache(maxsize=256)(compile_template)

_TASKS = {
    "explain": "Explain what happened and why.",
    "narrate": "Tell what happened, in order of time.",
    "summarize": "Summarize the main points.",
    "label": "Give the labels that fit best, and say briefly why.",
}
_SHORTER = "That was cut off. Reply with the whole JSON again, in half the words."
_REPAIR_TOKENS = 200  # for the request to repair, and the chat template's markers
_GREEDY = {"temperature": 0, "seed": 0}


class Explainer(Resource):
    """Takes any number of calls at once. Entering it keeps its model open between them.

    `deterministic` means greedy and seeded. `domains` are more templates, and `parameters` go to the model.
    """

    def __init__(
        self,
        model: str | Model,
        deterministic: bool = True,
        *,
        domains: Domains = None,
        parameters: Mapping[str, Any] | None = None,
        redact: Redact | None = None,
    ) -> None:
        self.model = get_model(model)
        self._parameters: dict[str, Any] = {**(_GREEDY if deterministic else {}), **(parameters or {})}
        self.deterministic = deterministic and self._parameters["temperature"] == 0
        self._domains = _all_domains(domains)
        self._config = LoopConfig(output_schema=Answer, redact=redact)
        self._redact = Redactor(redact or str).text

    async def open(self, stack: AsyncExitStack) -> None:
        await stack.enter_async_context(self.model)

    async def explain(
        self,
        task: str = "explain",
        domain: str = "general",
        context: Mapping[str, Any] | None = None,
        evidence: Iterable[Evidence | Mapping[str, Any]] = (),
        max_tokens: int = 256,
        *,
        token: CancelToken | None = None,
    ) -> Explanation:
        """Do `task` from `evidence`, most important first. A provider's failure is raised, never made an answer."""
        given = as_evidence(evidence)
        # Quoting or cutting a secret would hide it from the pattern that is to find it.
        items = [Evidence(item.id, self._redact(item.source), self._redact(item.excerpt)) for item in given]
        settings = {"parameters": self._parameters, "max_tokens": max_tokens}
        options = LoopOptions.parse({**settings, "max_steps": 2, "max_repairs": 1})
        prelude = self._prelude(task, domain, context or {}, max_tokens)
        outer = current_meter.get()
        meter = Meter(outer.account if outer else None)
        metering = current_meter.set(meter)
        try:
            shown, answer = await self._fitted(prelude, items, options, token or CancelToken())
        finally:
            current_meter.reset(metering)
            if outer is not None:
                outer.include(meter)
        excerpts = {item.id: item.excerpt for item in shown}
        omitted = tuple(item.id for item in items if item.id not in excerpts)
        shortened = tuple(item.id for item in items if excerpts.get(item.id, item.excerpt) != item.excerpt)
        meta = partial(ExplanationMeta, self.model.name, meter.usage, self.deterministic, omitted, shortened)
        if isinstance(answer, str):
            return Explanation(INSUFFICIENT_EVIDENCE, (), (), meta(answer))
        sources = {item.id: item.source for item in given}
        return Explanation(cited_text(answer, shown), answer.labels, references(answer, shown, sources), meta(None))

    def _prelude(self, task: str, domain: str, context: Mapping[str, Any], max_tokens: int) -> str:
        if task not in _TASKS:
            raise ConfigError(f"task must be one of {', '.join(_TASKS)}, not {task!r}")
        try:
            values = map_text(msgspec.to_builtins(dict(context)), self._redact)
            known = f"Context: {msgspec.json.encode(values).decode()}\n" if context else ""
        except (TypeError, ValueError) as error:
            raise ConfigError(f"context must be a mapping of JSON values: {error}") from None
        focus = render_template(domain, context, self._domains)
        return f"Task: {_TASKS[task]} {focus} Use at most {max_tokens // 3} words in all.\n{known}Evidence:\n"

    async def _fitted(
        self, prelude: str, items: list[Evidence], options: LoopOptions, token: CancelToken
    ) -> tuple[list[Evidence], Answer | str]:
        """The evidence that was shown, and the answer or else the reason that there is none."""
        if not items:
            return [], "no evidence was given"
        async with self:
            shown = items
            if window := self.model.context_window:
                # There must be room for an answer, and then for its repair.
                reserved = 2 * (options.max_tokens or 0) + _REPAIR_TOKENS + sum(map(estimate_message, OPENING))
                shown = trim_evidence(prelude, items, window - reserved)
            while shown:
                listing = "".join(map(show, shown))
                prompt = prelude + listing
                context = RunContext(None, secrets.token_hex(8), prompt, {}, [*OPENING], self.model, token, logger)
                try:
                    return shown, await self._ask(context, shown, options)
                except ContextOverflowError:  # the window is unknown, or the text is denser than its estimate
                    shown = trim_evidence("", items, estimate_tokens(listing) // 2)
        return [], "none of the evidence fits the model's context window"

    async def _ask(self, context: RunContext, shown: Sequence[Evidence], options: LoopOptions) -> Answer | str:
        config = self._config.replace(options=options, check=lambda _, value: unfounded(_as_answer(value), shown))
        try:
            try:
                result = await run_loop(context, config, [context.prompt])
            except TruncatedError:
                repaired = len(context.messages) > len(OPENING) + 2
                if repaired or not context.messages[-1].content:  # with no text, all was spent on reasoning
                    raise
                once = msgspec.structs.replace(options, max_steps=1, max_repairs=0)
                result = await run_loop(context, config.replace(options=once), [_SHORTER])
        except TruncatedError:
            return f"the answer did not fit in {options.max_tokens} tokens; raise max_tokens"
        except LoopError as error:
            return "the model gave no valid answer in two tries" if error.code == "step_limit" else str(error)
        answer = _as_answer(result.output)
        if answer.explanation.strip().startswith(INSUFFICIENT_EVIDENCE):
            return "the model found no answer in the evidence"
        return answer if cited_text(answer, shown) else "the explanation cites no evidence"


def _as_answer(value: Any) -> Answer:
    return msgspec.convert(value, Answer, strict=False)


class ExplainerKeywords(TypedDict, total=False):
    """The settings of an `Explainer`."""

    deterministic: bool
    domains: Domains
    parameters: Mapping[str, Any] | None
    redact: Redact | None


class _Payload(Struct, rename="camel"):
    task: str | None = None
    domain: str | None = None
    context: dict[str, Any] | None = None
    evidence: list[dict[str, Any]] | None = None
    model: str | None = None
    max_tokens: Count | None = None


async def explain_payload(
    payload: Mapping[str, Any] | str | bytes, model: str | Model | None = None, **settings: Unpack[ExplainerKeywords]
) -> dict[str, Any]:
    """`explain`, from gitsema's JSON to a dict. `model` replaces the payload's, and `settings` are the Explainer's."""
    try:
        given = msgspec.convert(msgspec.json.decode(payload) if isinstance(payload, str | bytes) else payload, _Payload)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(f"the payload is not a request to explain: {error}") from None
    if (chosen := model or given.model) is None:
        raise ConfigError('the payload names no "model"; add one, or pass model')
    result = await Explainer(chosen, **settings).explain(
        given.task or "explain", given.domain or "general", given.context, given.evidence or (), given.max_tokens or 256
    )
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(result))
    plain["meta"]["tokensUsed"] = result.meta.usage and result.meta.usage.total_tokens
    return plain


def render_template(domain: str, variables: Mapping[str, Any] | None = None, domains: Domains = None) -> str:
    """The line for `domain`, filled in with `variables`. `domains` add to the built-in ones, or replace them."""
    known = _all_domains(domains)
    if domain not in known:
        raise ConfigError(f"there is no domain {domain!r}; add it to domains, or use one of {', '.join(known)}")
    return _compiled(known[domain])(variables or {})


def _all_domains(own: Domains) -> dict[str, str]:
    given = {} if own is None else own if isinstance(own, Mapping) else _read(Path(own))
    for name, template in given.items():
        if not isinstance(template, str):
            raise ConfigError(f"the template of domain {name!r} must be a string")
        try:
            _compiled(template)
        except ConfigError as error:
            raise ConfigError(f"domain {name!r}: {error}") from None
    return {**_built_in(), **given}


@cache
def _built_in() -> dict[str, Any]:
    return tomllib.loads(files("streamflow.chat").joinpath("domains.toml").read_text("utf-8"))


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f'{path} must be a TOML file of lines like name = "template": {error}') from None
