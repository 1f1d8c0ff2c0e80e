import asyncio
from collections import Counter

import pytest

from streamflow import CancelToken, ChatPipeline, get_model
from streamflow.errors import AbortedError
from streamflow.jobs.batches import cancel_batches
from streamflow.jobs.journal.store import read_journal
from tests.jobs.support import Desk, until

NEVER = 10_000  # as a batch's delay


class BatchDesk(Desk):
    """A job against the mock provider, in the format `api`. A token costs a dollar at the usual price."""

    def __init__(self, folder, mock, api):
        super().__init__(folder)
        self.mock, self.api = mock, api

    def model(self, **options):
        return get_model("m", **{"base_url": self.mock.url, "api": self.api, "price": (1e6, 1e6)} | options)

    def pipeline(self, model=None, **options):
        return ChatPipeline(model or self.model(), **options)

    async def run(self, prompts=None, pipeline=None, **options):
        return await super().run(prompts, pipeline, **{"batch_api": True} | options)

    async def leave_running(self, prompts=None, pipeline=None, batches=1, **options):
        """Interrupt the job when it has that many batches out. From then on, batches end at once."""
        self.mock.configure(batch_delay=NEVER)
        drain = CancelToken()
        job = asyncio.create_task(self.run(prompts, pipeline, drain=drain, **options))
        await until(lambda: job.done() or sum(batch.ending is None for batch in self.mock.batches) >= batches)
        drain.cancel()
        with pytest.raises(AbortedError):
            await job

    def let_end(self):
        self.mock.configure(batch_delay=0)

    async def cancel(self, **options):
        return await cancel_batches(self.out, base_url=self.mock.url, **options)

    @property
    def sizes(self):
        return [batch.size for batch in self.mock.batches]

    @property
    def requested(self):
        return Counter(request.prompt for request in self.mock.log)

    @property
    def tokens(self):
        return self.mock.stats.prompt_tokens + self.mock.stats.completion_tokens

    @property
    def spend(self):
        with read_journal(self.journal) as journal:
            return journal.spend


def echoes(prompts):
    return [f"You said: {prompt}" for prompt in prompts]


def name_in(error):
    """The batch that an error says how to forget."""
    return str(error).partition("--forget ")[2].partition("`")[0]
