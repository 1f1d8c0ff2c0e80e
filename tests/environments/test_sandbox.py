import asyncio

import pytest

from tests.environments.support import lease_of

pytestmark = pytest.mark.full


async def test_only_the_workspace_is_writable(seed):
    async with lease_of("sandbox", sandbox_read=seed) as lease:
        assert (await lease.run(f"cp {seed}/sub/note.txt .")).exit_code == 0
        assert (lease.cwd / "note.txt").read_text() == "seeded"
        for path in (f"{seed}/sub/note.txt", f"{seed}/new", "../new"):
            assert "Read-only" in (await lease.run(f"echo changed > {path}")).stderr
        assert (await lease.run("test -w /usr/bin || test -w /etc")).exit_code == 1
        await lease.run(f"echo scratch > {seed.parent}/scratch")
    assert (seed / "sub" / "note.txt").read_text() == "seeded"
    assert not (seed.parent / "scratch").exists()


@pytest.mark.parametrize("parent_is_readable", [False, True])
async def test_the_home_other_workspaces_and_variables_are_out_of_sight(parent_is_readable, tmp_path, monkeypatch):
    secret = tmp_path / "home" / ".key"
    secret.parent.mkdir()
    secret.write_text("planted-secret")
    monkeypatch.setenv("HOME", str(secret.parent))
    monkeypatch.setenv("SOME_KEY", "planted-secret")
    readable = [tmp_path] * parent_is_readable
    async with lease_of("sandbox") as other, lease_of("sandbox", sandbox_read=readable) as lease:
        (other.cwd / "file").write_text("planted-secret")
        (lease.cwd / "link").symlink_to(secret)
        line = f"cat {secret} ~/.key link {other.cwd}/file; env"
        assert (await lease.run(line)).stderr.count("No such file") == 4
        assert "planted-secret" not in (await lease.run(f"{line}; cat /proc/[0-9]*/environ")).stdout
        assert str(tmp_path) not in (await lease.run("cat /proc/[0-9]*/cmdline")).stdout


@pytest.mark.parametrize(("network", "reached"), [(None, False), ("host", True)])
async def test_a_server_on_our_loopback_is_out_of_reach_by_default(network, reached):
    def greet(_, writer):
        writer.write(b"hello")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        async with lease_of("sandbox", sandbox_network=network) as lease:
            said = await lease.run(["bash", "-c", f"cat < /dev/tcp/127.0.0.1/{port}"])
            interfaces = (await lease.run("cat /proc/net/dev")).stdout.count(":")
    assert said.stdout == ("hello" if reached else "")
    assert reached or interfaces == 1


async def test_a_file_stops_at_1_gib_unless_the_command_lifts_the_limit():
    async with lease_of("sandbox") as lease:
        lines = ("truncate -s 1G file", "echo >> file", "ulimit -S -f unlimited; echo >> file")
        assert [(await lease.run(line)).exit_code == 0 for line in lines] == [True, False, True]
