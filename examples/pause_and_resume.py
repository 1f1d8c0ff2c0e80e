"""A run pauses for approval, is saved as JSON, and resumes in a new context, as it could in another process."""

import asyncio
import logging

from streamflow import CancelToken, RunContext, get_model, run_loop, tool
from streamflow.llm.config import LoopConfig
from streamflow.llm.state import LoopState
from streamflow.testing import ScriptedModel, call
from streamflow.types import ManagedModel


@tool(approval="always")
def cancel_order(order_id: str) -> str:
    """Cancel an order."""
    return "cancelled"


def new_context(model: ManagedModel) -> RunContext:
    return RunContext(
        job_id=None,
        run_id="run-1",
        prompt="Cancel order 12.",
        metadata={},
        messages=[],
        model=model,
        token=CancelToken(),
        logger=logging.getLogger(),
    )


async def main() -> None:
    config = LoopConfig(tools=[cancel_order])
    async with get_model(ScriptedModel([call("cancel_order", order_id="12"), "Done."])) as model:
        paused = await run_loop(new_context(model), config)
        assert paused.state is not None
        saved = paused.state.to_json()

        decisions = {waiting.id: True for waiting in paused.pending}
        result = await run_loop(new_context(model), config, state=LoopState.from_json(saved), decisions=decisions)
    assert result.answer == "Done."
    print(result.answer)


if __name__ == "__main__":
    asyncio.run(main())
