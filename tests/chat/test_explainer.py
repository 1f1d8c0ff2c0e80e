"""The Explainer: citations, repairs, trimming, domains and gitsema's payload."""

import json
import re

import pytest

from streamflow import ConfigError, Explainer, ProviderError, Reply, Usage, get_model
from streamflow.chat import (
    INSUFFICIENT_EVIDENCE,
    estimate_tokens,
    explain_payload,
    render_template,
    trim_evidence,
)
from streamflow.chat.explainer import show
from streamflow.llm.errors import ContextOverflowError
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.request import estimate_request
from streamflow.llm.usage import Meter, current_meter
from streamflow.testing import MockProvider, ScriptedModel

EVIDENCE = [
    {"id": 1, "source": "auth.py", "excerpt": "2024-03-15: sessions were replaced by tokens"},
    {"id": 2, "source": "cli.py", "excerpt": "2024-04-02: stopped reading argv[0]"},
]
LONG = [{"id": n, "source": "log", "excerpt": "line " * 200} for n in range(1, 21)]
DOMAINS = """general evolution security performance docs api ux infra legal compliance data testing architecture search
search-explain clusters cluster-label cluster-diff cluster-timeline change-points file-change-points diff health
lifecycle"""


def answer(explanation, cites=(), labels=(), stop="stop"):
    references = [{"id": n, "claim": f"claim {n}"} for n in cites]
    text = json.dumps({"explanation": explanation, "labels": labels, "references": references})
    return Reply(AssistantMessage(text if stop == "stop" else text[:20]), stop, Usage(100, 10, 110))


async def test_an_answer_has_labels_and_references_with_the_evidences_own_sources():
    label = {"name": "rewrite", "rationale": "Tokens came in [1].", "confidence": 0.9}
    model = ScriptedModel([answer("Tokens came in [1]. It dropped argv[0] [2].", [1], [label])])
    result = await Explainer(model).explain("narrate", "evolution", {"filePath": "auth.py"}, EVIDENCE)
    assert [(r.id, r.source, r.claim) for r in result.references] == [
        (1, "auth.py", "claim 1"),
        (2, "cli.py", "It dropped argv[0] [2]."),
    ]
    assert (result.labels[0].confidence, result.meta.reason, result.meta.deterministic) == (0.9, None, True)
    [request] = model.requests
    assert request.parameters == {"temperature": 0, "seed": 0, "max_tokens": 256}
    assert "how auth.py changed" in request.messages[-1].content and request.output_schema


SLIPS = {
    "valid JSON": Reply(AssistantMessage("It changed."), usage=Usage(100, 10, 110)),
    r"\[7\]": answer("It changed [1, 7]."),
    r"\[8\]": answer("It changed [1].", [8]),
    "earlier task": answer("The build failed on Monday [1]."),
    "confidence": answer("It changed [1].", labels=[{"name": "a", "rationale": "b", "confidence": 80}]),
    "max_tokens": answer("It changed [1].", stop="length"),
}


@pytest.mark.parametrize("reason", SLIPS)
async def test_a_slip_gets_one_repair_and_both_tries_are_counted(reason):
    mended = await Explainer(ScriptedModel([SLIPS[reason], answer("It changed [1].")])).explain(evidence=EVIDENCE)
    failed = await Explainer(ScriptedModel([SLIPS[reason]] * 2)).explain(evidence=EVIDENCE)
    assert (mended.explanation, failed.explanation, failed.references) == ("It changed [1].", INSUFFICIENT_EVIDENCE, ())
    assert reason.replace("\\", "") in failed.meta.reason
    assert mended.meta.usage.total_tokens == failed.meta.usage.total_tokens == 220


@pytest.mark.parametrize("slips", [("valid JSON", "max_tokens"), ("max_tokens", "valid JSON")])
async def test_two_kinds_of_slip_share_the_one_repair(slips):
    result = await Explainer(ScriptedModel([SLIPS[slip] for slip in slips])).explain(evidence=EVIDENCE)
    assert result.explanation == INSUFFICIENT_EVIDENCE


@pytest.mark.parametrize(
    ("replies", "evidence", "reason"),
    [
        ([], [], "no evidence was given"),
        ([answer("It changed.")], EVIDENCE, "cites no evidence"),
        ([answer(INSUFFICIENT_EVIDENCE)], EVIDENCE, "found no answer"),
    ],
)
async def test_no_citation_means_insufficient_evidence(replies, evidence, reason):
    result = await Explainer(ScriptedModel(replies)).explain(evidence=evidence)
    assert result.explanation == INSUFFICIENT_EVIDENCE and reason in result.meta.reason


async def test_evidence_is_trimmed_to_the_window_and_what_was_left_out_cannot_be_cited():
    model = ScriptedModel([answer("It logs [20]."), answer("It logs [1].")])
    result = await Explainer(get_model(model, context_window=2100)).explain(evidence=LONG)
    [cut] = result.meta.shortened
    assert (result.explanation, result.meta.omitted) == ("It logs [1].", tuple(range(cut + 1, 21)))
    assert 1000 < estimate_request(model.requests[1]) < 2100 - 256
    tiny = await Explainer(get_model(model, context_window=600)).explain(evidence=LONG)
    assert ("none of the evidence fits" in tiny.meta.reason, len(tiny.meta.omitted)) == (True, 20)


async def test_an_overflow_trims_further_and_other_failures_are_raised():
    model = ScriptedModel(lambda r: ContextOverflowError("long") if estimate_request(r) > 2500 else answer("Yes [1]."))
    result = await Explainer(model).explain(evidence=LONG)
    assert (result.explanation, 20 in result.meta.omitted) == ("Yes [1].", True)
    with pytest.raises(ProviderError):
        await Explainer(ScriptedModel([ProviderError("down")])).explain(evidence=EVIDENCE)


def test_trimming_passes_over_a_long_item_and_gives_it_the_room_left():
    evidence = [{"id": 0, "source": "big", "excerpt": "漢" * 5000}, *EVIDENCE]
    kept = trim_evidence("prelude " * 50, evidence, 300)
    assert [item.id for item in kept] == [0, 1, 2] and kept[0].excerpt.endswith("[...]")
    assert 290 < estimate_tokens("prelude " * 50 + "".join(map(show, kept))) <= 300
    assert trim_evidence("prelude " * 50, evidence, 100) == []


async def test_a_rows_meter_hears_of_the_explainers_use():
    current_meter.set(meter := Meter())
    await Explainer(ScriptedModel([answer("Yes [1].")])).explain(evidence=EVIDENCE)
    assert meter.usage.total_tokens == 110


@pytest.mark.parametrize(("api", "seeded"), [("chat", True), ("messages", False), ("responses", False)])
async def test_a_seed_is_sent_only_in_a_format_that_has_one(api, seeded):
    async with MockProvider(respond=lambda _: answer("Yes [1]."), log=True) as provider:
        model = get_model("m", base_url=provider.url, api=api)
        assert (await Explainer(model).explain(evidence=EVIDENCE)).explanation == "Yes [1]."
        await Explainer(model, deterministic=False).explain(evidence=EVIDENCE)
    greedy, free = (entry.body for entry in provider.log)
    assert (greedy["temperature"], "seed" in greedy, "temperature" in free) == (0, seeded, False)


async def test_every_domain_is_one_line_and_users_add_their_own(tmp_path):
    lines = {render_template(domain, {"query": None}) for domain in DOMAINS.split()}
    assert len(lines) == 24 and not any("\n" in line for line in lines)
    assert "match {{ 1 + 1 }}" in render_template("search", {"query": "{{ 1 + 1 }}"})
    (tmp_path / "domains.toml").write_text('cooking = "Judge the {{ dish }}."')
    model = ScriptedModel([answer("Yes [1].")])
    await Explainer(model, domains=tmp_path / "domains.toml").explain("label", "cooking", {"dish": "soup"}, EVIDENCE)
    assert "Judge the soup." in model.requests[0].messages[-1].content


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"task": "guess"}, "task must be one of"),
        ({"domain": "cooking"}, "no domain 'cooking'"),
        ({"evidence": [{"id": 1}]}, "a source and an excerpt"),
        ({"evidence": EVIDENCE * 2}, "have the id 1"),
        ({"maxTokens": 0}, "maxTokens"),
        ({"model": None}, "names no"),
    ],
)
async def test_a_bad_request_is_refused(change, reason):
    with pytest.raises(ConfigError, match=reason):
        await explain_payload({"model": "mock:echo", "evidence": EVIDENCE} | change)


async def test_gitsemas_payload_gives_plain_json():
    model = ScriptedModel([answer("Yes [1].", [1])])
    payload = {"model": "theirs", "task": "narrate", "domain": "evolution", "evidence": EVIDENCE, "maxTokens": 512}
    result = await explain_payload(json.dumps(payload), model)
    assert result == json.loads(json.dumps(result))
    assert result["references"] == [{"id": 1, "source": "auth.py", "claim": "claim 1"}]
    assert (result["meta"]["tokensUsed"], model.requests[0].parameters["max_tokens"]) == (110, 512)


async def test_references_stand_for_citations_that_the_text_lacks():
    result = await Explainer(ScriptedModel([answer("It changed.", [2, 1])])).explain(evidence=EVIDENCE)
    assert result.explanation == "It changed. [2][1]"


@pytest.mark.full
@pytest.mark.timeout(600)
async def test_a_real_local_model_gives_the_same_cited_answer_twice():
    from tests.llama import MODEL

    evidence = [
        {"id": 1, "source": "auth.py", "excerpt": "sessions were replaced by tokens"},
        {"id": 2, "source": "auth.py", "excerpt": "tokens now expire after one hour"},
    ]
    async with Explainer(f"local:{MODEL}") as explainer:
        first, second = [await explainer.explain("summarize", evidence=evidence) for _ in range(2)]
    assert first == second
    assert "token" in first.explanation and "[1]" in first.explanation
    assert first.references[0].source == "auth.py" and first.meta.usage.completion_tokens > 10


@pytest.mark.parametrize("window", [None, 1200])
async def test_redaction_sees_evidence_and_context_before_they_are_quoted_or_cut(window):
    def redact(text):
        return re.sub(r'key="[^"]*"', "[key]", text)

    secret = f'key="{"hunter2 " * 600}"'
    model = ScriptedModel([answer("It has a key [1].")])
    explainer = Explainer(get_model(model, context_window=window), redact=redact)
    evidence = [{"id": 1, "source": 'key="hunter2"', "excerpt": secret}]
    result = await explainer.explain(context={"notes": ['key="hunter2"']}, evidence=evidence)
    assert "hunter2" not in model.requests[0].messages[-1].content
    assert (result.references[0].source, result.meta.shortened) == ('key="hunter2"', ())
