"""baseten-performance-client, written in Rust. It takes and returns the whole job as lists."""

import sys
from pathlib import Path

import msgspec
from baseten_performance_client import PerformanceClient, RequestProcessingPreference

url, prompts_path, out_path, concurrency = sys.argv[1:]

rows = msgspec.json.Decoder().decode_lines(Path(prompts_path).read_bytes())
conversations = [[{"role": "user", "content": row["prompt"]}] for row in rows]
replies = PerformanceClient(url.removesuffix("/v1"), api_key="none", http_version=1).batch_post(
    "/v1/chat/completions",
    [{"model": "m", "messages": messages} for messages in conversations],
    preference=RequestProcessingPreference(max_concurrent_requests=int(concurrency)),
)
with Path(out_path).open("wb") as out:
    for messages, reply in zip(conversations, replies.data, strict=True):
        messages.append(reply["choices"][0]["message"])
        out.write(msgspec.json.encode({"messages": messages}) + b"\n")
