"""Find how many streams each of two servers holds within an SLO. Both are mocks, so it needs no key."""

import asyncio

from streamflow import run_bench
from streamflow.testing import MockProvider


async def main() -> None:
    async with (
        MockProvider(latency=0.02, token_rate=1000, answer_tokens=16, slots=4) as small,
        MockProvider(latency=0.02, token_rate=1000, answer_tokens=16, slots=16) as large,
    ):
        report = await run_bench(
            endpoints={"small": {"base_url": small.url}, "large": {"base_url": large.url}},
            model="mock",
            max_tokens=16,
            concurrency=[4, 16],
            requests=32,
            rounds=2,
            slo="ttft_p90=100ms",
            html="comparison.html",
        )
    for run in report.runs:
        print(f"{run.name}, {run.load}: TTFT p90 {run.ttft_ms.p90:.0f} ms, {run.output_tokens_per_s:.0f} tokens/s")
    print("Highest load within the SLO:", report.highest_load)


if __name__ == "__main__":
    asyncio.run(main())
