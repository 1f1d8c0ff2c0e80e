"""Error bodies and rate-limit headers. Any of them gives a short error with no secret, and a wait that is a number."""

import json
import math
import pickle

import atheris

from fuzz.harness import Choices, damaged, pick, run, several

with atheris.instrument_imports(include=["streamflow.wire", "streamflow.providers"]):
    from streamflow.llm.model import ProviderTool, Request
    from streamflow.masking import register_secret
    from streamflow.providers.pacing.rate_limit import RateLimitHeaders
    from streamflow.wire.errors import refused

KEY = "sk-planted-in-the-body"
REQUEST = Request([], (ProviderTool({"type": "web_search"}),))
WORDS = (KEY, "x" * 990, "tool ", "not supported", "overloaded", "invalid_api_key", "\n", "\x1b[2J", "429")
VALUES = (
    *("1", "0", "-", ".", "e999", "9" * 400, "nan", "ms", "s", "m", "h", "T", "Z", " ", "\udc80"),
    *("2030-01-01T00:00:00", "0001-01-01T00:00:00", "9999-12-31T23:59:59", "+23:59"),
    *("Wed, 21 Oct ", "2030 ", "07:28:00", " GMT", ":", ","),
)
HEADERS = ("retry-after", "retry-after-ms", *(f"x-ratelimit-{part}-tokens" for part in ("limit", "remaining", "reset")))


def check(choices: Choices) -> None:
    message, name = ("".join(several(choices, WORDS, 4)) for _ in range(2))
    fields = {"message": message, "code": name, "type": name, "retry_after": 1, "metadata": {"raw": message}}
    payload = pick(choices, ({"error": fields}, [{"error": fields}], fields, {"detail": [fields]}))
    for _ in range(choices.ConsumeIntInRange(0, 2)):
        payload = damaged(choices, payload)
    depth = pick(choices, (0, 0, 0, choices.ConsumeIntInRange(900, 1000)))
    body = b"[" * depth + json.dumps(payload).encode() + b"]" * depth + pick(choices, (b"", b"", b"\xff"))
    headers = {name: "".join(several(choices, VALUES, 4)) for name in HEADERS}

    error = refused(pick(choices, (400, 401, 404, 429, 500, 302, 999)), body, REQUEST, headers)
    shown = f"{error} {error.details}"
    assert KEY[:10] not in shown and len(shown.encode()) < 5000, shown
    assert error.retry_after is None or 0 <= error.retry_after < math.inf, headers
    assert pickle.loads(pickle.dumps(error)).code == error.code

    allowance = RateLimitHeaders("tokens")
    allowance.read(headers, 0.0, 0.0)
    assert allowance.ready_at(1.0) < math.inf, headers


if __name__ == "__main__":
    register_secret(KEY)
    run(check)
