"""lm-deluge, with its own rate limits out of the way."""

import json
import os
import sys
from pathlib import Path

import lm_deluge
import lm_deluge.models

url, prompts_path, out_path, concurrency = sys.argv[1:]

os.environ["MOCK_KEY"] = "none"
lm_deluge.models.register_model("m", "m", url, "MOCK_KEY")
client = lm_deluge.LLMClient(
    "m", max_concurrent_requests=int(concurrency), max_requests_per_minute=10**9, max_tokens_per_minute=10**12
)
with Path(prompts_path).open() as lines:
    prompts = [json.loads(line)["prompt"] for line in lines]
responses = client.process_prompts_sync(prompts, show_progress=False)
with Path(out_path).open("w") as out:
    for prompt, response in zip(prompts, responses, strict=True):
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response.completion}]
        print(json.dumps({"messages": messages}), file=out)
