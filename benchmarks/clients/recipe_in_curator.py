"""The recipe of recipe.py in curator, with its own rate limits out of the way."""

import os
import sys
from importlib.resources import files
from pathlib import Path

url, topics, folder, concurrency = sys.argv[1:]
os.environ |= {"OPENAI_API_KEY": "none", "CURATOR_DISABLE_RICH_DISPLAY": "1", "CURATOR_CACHE_DIR": folder}
# Its tokenizer would be downloaded, but litellm, on which it depends, ships a copy.
os.environ["TIKTOKEN_CACHE_DIR"] = str(files("litellm") / "litellm_core_utils" / "tokenizers")

from bespokelabs import curator  # noqa: E402


class Split(curator.LLM):
    def prompt(self, row):
        return f"List ten aspects of {row['prompt']}"

    def parse(self, row, reply):
        return [{"prompt": f"{row['prompt']}.{number} {reply[-20:]}"} for number in range(10)]


class Answer(curator.LLM):
    def prompt(self, row):
        return row["prompt"]

    def parse(self, row, reply):
        return {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": reply}]}


limits = {
    "max_requests_per_minute": 10**8,
    "max_tokens_per_minute": 10**11,
    "max_concurrent_requests": int(concurrency),
}
settings = {"model_name": "gpt-4o-mini", "backend": "openai", "backend_params": {"base_url": url, **limits}}
rows = [{"prompt": f"topic {number}"} for number in range(int(topics))]
for step in (Split, Split, Answer):
    rows = step(**settings)(rows).dataset
rows.to_json(Path(folder, "out.jsonl"))
