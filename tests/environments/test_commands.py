import asyncio
import sys

import pytest

from streamflow.jobs.environments import CommandError, CommandResult, base
from tests.environments.support import Sleepers, lease_of
from tests.jobs.support import until

pytestmark = pytest.mark.parametrize("name", ["filesystem", pytest.param("sandbox", marks=pytest.mark.full)])


async def test_a_command_gives_its_output_and_exit_code(name):
    async with lease_of(name) as lease:
        ran = await lease.run(r"cat > made; printf 'a\377'; echo $WORD >&2; exit 3", stdin="é", env={"WORD": "b"})
        assert ran == CommandResult(3, "a\ufffd", "b\n")
        assert (lease.cwd / "made").read_text() == "é"
        assert (await lease.run(["printf", "%s", "$HOME; x"])).stdout == "$HOME; x"
        assert (await lease.run(["no-such-program"])).exit_code == 127
        assert (await lease.run("kill -9 $$")).exit_code == 137
        assert (await lease.run("yes | head -1", stdin="unread" * 100_000)) == CommandResult(0, "y\n", "")


async def test_a_command_inherits_no_secret(name, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "planted-secret")
    async with lease_of(name) as lease:
        shown = (await lease.run("env")).stdout
    assert "PATH=" in shown
    assert "planted-secret" not in shown


async def test_what_a_command_leaves_running_ends_with_it(name):
    sleepers = Sleepers()
    async with lease_of(name) as lease:
        running = asyncio.create_task(lease.run(f"{sleepers.detached} until [ -e go ]; do sleep 0.01; done"))
        await until(lambda: sleepers.count() == 1)
        (lease.cwd / "go").touch()
        assert (await running).exit_code == 0
        assert sleepers.count() == 0


async def test_cancelling_leaves_no_process(name):
    sleepers = Sleepers()
    async with lease_of(name) as lease:
        running = asyncio.create_task(lease.run(sleepers.line))
        await until(lambda: sleepers.count() == 2)
        for _ in range(3):
            running.cancel()
            await asyncio.sleep(0)
        with pytest.raises(asyncio.CancelledError):
            await running
        assert sleepers.count() == 0


async def test_a_timeout_and_endless_output_end_the_command(name, monkeypatch):
    monkeypatch.setattr(base, "LARGEST_OUTPUT", 2**20)
    sleepers = Sleepers()
    async with lease_of(name) as lease:
        with pytest.raises(CommandError, match=r"after 0\.1 seconds"):
            await lease.run(sleepers.line, timeout=0.1)
        assert sleepers.count() == 0
        with pytest.raises(CommandError, match="over 1 MiB"):
            await lease.run("yes")


async def test_our_own_death_leaves_no_process(name):
    sleepers = Sleepers()
    script = f"""
import asyncio
from streamflow.jobs.environments import get_environment
async def main():
    async with get_environment({name!r}) as environment:
        await (await environment.lease(None)).run({sleepers.line!r})
asyncio.run(main())
"""
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", script)
    try:
        await until(lambda: sleepers.count() == 2)
    finally:
        child.kill()
        await child.wait()
    await until(lambda: sleepers.count() == 0)
