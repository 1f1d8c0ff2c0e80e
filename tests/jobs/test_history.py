"""Any history of runs, crashes and edits: no row that was seen to be saved is bought again, and no file is harmed."""

import asyncio
import shutil
import sqlite3
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from streamflow import AbortedError, CancelToken, ConflictError, IncompleteError, ProviderError
from streamflow.errors import JobStoppedError
from streamflow.jobs.journal.schema import decode_record
from streamflow.jobs.journal.store import Store, read_journal
from tests.jobs.support import Desk, read

FLAGS = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(["overwrite", "allow_changes", "retry_failed", "revalidate"], st.just(True)),
        "samples": st.just(2),
        "limit": st.integers(1, 6),
        "target": st.integers(1, 4),
    },
).filter(lambda flags: "overwrite" not in flags or not flags.keys() & {"allow_changes", "retry_failed", "revalidate"})


def not_e(record):
    return not record.answer.startswith("e")


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.desk = Desk(Path(tempfile.mkdtemp()))
        self.prompts = list("abca")
        self.saved = set()  # (sample, answer) for every answer that has been seen in a file or the journal
        self.users_text = None
        self.system = None

    def teardown(self):
        shutil.rmtree(self.desk.folder)

    @rule(prompts=st.lists(st.sampled_from("abcde"), min_size=1, max_size=8))
    def edit_the_input(self, prompts):
        self.prompts = prompts

    @rule(system=st.sampled_from([None, "Be brief."]))
    def change_a_setting(self, system):
        self.system = system

    @rule(text=st.sampled_from([None, "mine"]))
    def remove_or_edit_the_output(self, text):
        self.desk.out.unlink(missing_ok=True)
        self.users_text = text
        if text:
            self.desk.out.write_text(text)

    @rule(
        flags=FLAGS, fails=st.booleans(), end=st.sampled_from(["finish", "cancel", "crash"]), moment=st.integers(0, 4)
    )
    def run(self, flags, fails, end, moment):
        desk, token, commits = self.desk, CancelToken(), []
        already, before = len(desk.bought), desk.out.exists() and desk.out.read_bytes()

        async def before_answer(prompt):
            await asyncio.sleep(0.003 if prompt == "a" else 0)
            if end == "cancel" and len(desk.bought) - already >= moment:
                token.cancel()
            if fails and prompt == "d":
                raise ProviderError("refused")

        def commit(store, group, real=Store.commit):
            # As in a kill, nothing more reaches the journal.
            if end == "crash" and len(commits) >= moment:
                raise sqlite3.OperationalError("crashed")
            commits.append(real(store, group))

        desk.before_answer, result = before_answer, None
        options = {"token": token, "on_failure": "skip", "concurrency": 3, "validators": [not_e], **flags}
        with patch.object(Store, "commit", commit), patch("streamflow.jobs.journal.writer._GATHER_SECONDS", 0.001):
            try:
                result = asyncio.run(desk.run(self.prompts, desk.pipeline(system=self.system), **options))
            except IncompleteError as error:
                result = error.result
            except ConflictError:
                assert before == (desk.out.exists() and desk.out.read_bytes())
            except (AbortedError, JobStoppedError):
                assert end != "finish"
        if flags.get("overwrite"):
            self.saved, self.users_text = set(), None
            desk.partial.unlink(missing_ok=True)
        elif self.users_text:
            assert desk.out.read_text() == self.users_text
        self.check(flags, desk.bought[already:], result)

    def check(self, flags, bought, result):
        desk, samples = self.desk, flags.get("samples", 1)
        wanted = [(sample, prompt) for prompt in self.prompts[: flags.get("limit")] for sample in range(samples)]
        missing = Counter(wanted) - Counter((sample, answer[0]) for sample, answer in self.saved)
        assert Counter(bought) <= Counter(prompt for _, prompt in missing.elements())
        if result is None:
            # However a run ended, what it left at a row's place is not to be bought again.
            if desk.journal.exists():
                with read_journal(desk.journal) as journal:
                    query = "SELECT coalesce(sample, 0), body FROM places JOIN answers ON id = answer WHERE status != 3"
                    self.saved |= {(sample, decode_record(body).answer) for sample, body in journal.db.execute(query)}
            return
        rows, errors = desk.rows, read(desk.errors) if desk.errors.exists() else []
        indexes = [row["metadata"]["index"] for row in rows]
        assert indexes == sorted(indexes)
        assert len(set(desk.answers)) == len(rows) == result.records <= flags.get("target", len(wanted))
        assert desk.asked == [wanted[index][1] for index in indexes]
        accounted = sorted(indexes + [error["index"] for error in errors])
        assert accounted == list(range(len(accounted) if len(rows) == flags.get("target") else len(wanted)))
        rejected = [(e["index"] % samples, e["messages"][-1]["content"]) for e in errors if e["status"] == "rejected"]
        self.saved |= {*zip((index % samples for index in indexes), desk.answers, strict=True), *rejected}


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=30, stateful_step_count=16, derandomize=True, deadline=None, database=None)
