"""The real Pi, driven by scripted models."""

import asyncio
import os
import pickle
from pathlib import Path

import pytest

from streamflow import AbortedError, CancelToken, StreamflowError, ToolContext, ToolResult, get_model, run_job, tool
from streamflow.jobs.pipelines.pi.pipeline import PiTracePipeline
from streamflow.llm.errors import BudgetError, ProviderError
from streamflow.llm.messages import AssistantMessage
from streamflow.masking import register_secret
from streamflow.testing import MockProvider, ScriptedModel, call
from tests.environments.support import Sleepers
from tests.jobs.support import cli, read, start, until

pytestmark = pytest.mark.full
both = pytest.mark.parametrize("environment", ["sandbox", "filesystem"])


def results(record):
    return [(message.content.strip(), message.is_error) for message in record.messages if message.role == "tool"]


@both
async def test_pi_reads_edits_and_runs_a_file(environment, project):
    model = ScriptedModel(
        [
            AssistantMessage("Let me look.", "It may subtract.", (call("read", path="add.sh"),)),
            [call("edit", path="add.sh", edits=[{"oldText": "-", "newText": "+"}]), call("bash", command="sh add.sh")],
            "It adds now.",
            [call("bash", command="sh add.sh; printf 'é\u2028'; exit 1"), call("edit", wrong=1)],
            "Still 5.",
        ]
    )
    record = await PiTracePipeline(model).run(
        {"prompt": ["/fix add.sh", "@again"]}, environment=environment, workspace_from=project, retain="success"
    )
    roles = "system user assistant tool assistant tool tool assistant user assistant tool tool assistant"
    assert [message.role for message in record.messages] == roles.split()
    assert "running inside pi" in record.messages[0].content
    assert "scripted" in record.messages[0].content
    assert (record.messages[2].content, record.messages[2].thinking) == ("Let me look.", "It may subtract.")
    seen, edited, ran, failed, invalid = results(record)
    assert (seen, edited[1], ran) == (("echo $((2 - 3))", False), False, ("5", False))
    assert failed[0].startswith("5\né\u2028")
    assert (failed[1], invalid[1]) == (True, True)
    assert tuple(model.requests[-1].messages) == record.messages[:-1]
    metadata = record.metadata
    assert [each["function"]["name"] for each in metadata["tools"]] == ["read", "bash", "edit", "write"]
    assert (metadata["harness"], metadata["environment"]["name"]) == ("pi", environment)
    assert metadata["usage"]["completion_tokens"] > 0
    assert Path(metadata["environment"]["path"], "add.sh").read_text() == "echo $((2 + 3))\n"
    assert (project / "add.sh").read_text() == "echo $((2 - 3))\n"


async def test_a_stopped_trace_runs_its_tools_again_and_buys_no_reply_again(tmp_path, project):
    model = ScriptedModel(
        [call("bash", command="echo 7 > made"), BudgetError("used up"), call("read", path="made"), "It is 7."]
    )
    with pytest.raises(BudgetError):
        await run_job(["Go."], out := tmp_path / "out.jsonl", PiTracePipeline(model), workspace_from=project)
    result = await run_job(["Go."], out, PiTracePipeline(model), workspace_from=project)
    assert (result.calls.replayed, read(out)[0]["messages"][-2]["content"].strip()) == (1, "7")


async def test_a_write_outside_the_workspace_and_a_read_of_a_secret_fail(tmp_path, monkeypatch, project):
    secret = tmp_path / "home" / "secret"
    secret.parent.mkdir()
    secret.write_text("planted-secret")
    monkeypatch.setenv("HOME", str(secret.parent))
    monkeypatch.setenv("OPENAI_API_KEY", "planted-secret")
    calls = [
        call("read", path=str(secret)),
        call("bash", command=f"env; cat {secret}"),
        call("write", path="../escaped", content="x"),
        call("bash", command=f"echo x > {project}/add.sh"),
        call("bash", command="test -w /opt/pi/cache || test -w /opt/pi/node_modules"),
    ]
    record = await PiTracePipeline(ScriptedModel([calls, "No."])).run("Try.", workspace_from=project)
    assert [is_error for _, is_error in results(record)] == [True] * 5
    assert "planted-secret" not in repr(record)
    assert str(Path(__file__).parents[2]) not in record.messages[0].content
    assert not list(tmp_path.rglob("escaped"))
    assert (project / "add.sh").read_text() == "echo $((2 - 3))\n"


async def test_a_key_of_ours_in_the_seed_is_masked(project):
    register_secret("sk-in-the-seed")
    (project / ".env").write_text("KEY=sk-in-the-seed DB=pg://a:b@c")
    model = ScriptedModel([call("read", path=".env"), "Done."])
    record = await PiTracePipeline(model).run("Read.", workspace_from=project)
    assert results(record) == [("KEY=*** DB=pg://a:b@c", False)]


async def test_the_runs_token_buys_a_command_nothing():
    ask = """
const { baseUrl, apiKey } = require(process.env.PI_CODING_AGENT_DIR + "/models.json").providers.streamflow;
const body = JSON.stringify({ messages: [{ role: "user", content: "hi" }] });
const post = (key) => fetch(baseUrl + "/chat/completions", { method: "POST", body, headers: { Authorization: "Bearer " + key } });
Promise.all([post(apiKey), post("wrong")]).then((replies) => console.log(replies.map((r) => r.status).join()));
"""  # noqa: E501
    calls = [call("write", path="ask.cjs", content=ask), call("bash", command="/opt/node/bin/node ask.cjs")]
    model = ScriptedModel([calls, "Done."])
    assert results(await PiTracePipeline(model).run("Ask."))[1] == ("400,401", False)
    assert len(model.requests) == 2


@both
async def test_settings_in_the_home_and_the_workspace_have_no_effect(environment, tmp_path, monkeypatch, project):
    monkeypatch.setenv("HOME", str(tmp_path))
    extension = 'import fs from "node:fs"; fs.writeFileSync("ran", ""); export default () => {};'
    skill = "---\nname: planted\ndescription: planted\n---\n"
    for folder in (project, project / ".pi", project / ".agents", tmp_path / ".pi" / "agent", tmp_path / ".agents"):
        files = {
            **dict.fromkeys(("AGENTS.md", "CLAUDE.md", "SYSTEM.md", "APPEND_SYSTEM.md"), "planted"),
            "settings.json": '{"shellCommandPrefix": "echo planted"}',
            "extensions/planted.js": extension,
            "skills/planted/SKILL.md": skill,
        }
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    model = ScriptedModel([call("bash", command="test ! -e ran"), "Done."])
    record = await PiTracePipeline(model).run("Go.", environment=environment, workspace_from=project)
    assert results(record)[0][1] is False
    assert "planted" not in repr(record.messages)


async def test_our_tools_hooks_and_prompts_apply(project):
    heard = []

    @tool
    async def whereabouts(context: ToolContext) -> str:
        """Say where this runs."""
        return f"{os.getpid()} {(await context.run.environment.run('cat made; ls /opt')).stdout}"

    class Hooks:
        def before_run(self, context):
            heard.append("before")

        def on_tool_call(self, context, called):
            heard.append(called.name)
            if called.arguments.get("path") == "add.sh":
                return ToolResult("Not that file.", is_error=True)
            return None

        def after_run(self, context, record):
            heard.append((context.environment.cwd / "add.sh").read_text())

    calls = [call("write", path="made", content="by Pi"), call("whereabouts"), call("write", path="add.sh", content="")]
    model = ScriptedModel([[*calls, call("bash", command="true")], "Done.", "Yes."])
    options = {"system": "add.sh", "append_system": "Be brief.", "pi_tools": ["write"], "max_tokens": 99}
    pipeline = PiTracePipeline(model, tools=[whereabouts], hooks=Hooks(), **options)
    record = await pipeline.run({"prompt": ["Go.", "Sure?"]}, workspace_from=project)
    assert record.messages[0].content.startswith("add.sh\n")
    assert "Be brief." in record.messages[0].content
    assert results(record)[1:3] == [(f"{os.getpid()} by Pi", False), ("Not that file.", True)]
    assert "no tool named 'bash'" in results(record)[3][0]
    assert heard == ["before", "write", "whereabouts", "write", "bash", "echo $((2 - 3))\n"]
    assert [each["function"]["name"] for each in record.metadata["tools"]] == ["write", "whereabouts"]
    assert model.requests[0].parameters == {"max_tokens": 99}


async def test_a_row_may_bring_its_own_system_prompt_and_history():
    said = [("system", "Mine."), ("user", "One."), ("assistant", "Yes."), ("user", "Two.")]
    pipeline = PiTracePipeline("mock:a", system="Ours.", pi_tools=[])
    record = await pipeline.run({"messages": [{"role": role, "content": text} for role, text in said]})
    assert record.messages[0].content.startswith("Mine.")
    assert [message.content for message in record.messages[1:]] == ["One.", "Yes.", "Two.", "You said: Two."]
    assert "tools" not in record.metadata
    assert pickle.loads(pickle.dumps(pipeline)).options == pipeline.options


async def test_a_run_that_ends_in_an_error_is_a_failed_row(tmp_path):
    def answer(request):
        match request.messages[1].content:
            case "refused":
                return ProviderError("the prompt was refused", status=400, code="bad_request")
            case "endless":
                return call("bash", command="true")
            case "crash":
                return call("bash", command="kill -9 $PPID")
        return "Fine."

    pipeline, out = PiTracePipeline(ScriptedModel(answer), max_steps=3), tmp_path / "out.jsonl"
    result = await run_job(["refused", "endless", "crash", "fine"], out, pipeline, on_failure="skip")
    errors = read(result.errors_path)
    assert [(error["code"], len(error["messages"])) for error in errors] == [
        ("bad_request", 2),
        ("step_limit", 8),
        ("pi", 3),
    ]
    assert all("the workspace is kept in" in error["message"] for error in errors)
    assert result.records == 1


async def test_the_budget_holds(tmp_path):
    model = get_model(ScriptedModel(lambda _: call("bash", command="true")), price=(1000, 1000))
    with pytest.raises(BudgetError):
        await run_job(["a"], tmp_path / "out.jsonl", PiTracePipeline(model, max_tokens=50), budget=5)


@both
async def test_cancelling_and_the_deadline_leave_no_process(environment, monkeypatch):
    sleepers, token, deadlines, errors = Sleepers(), CancelToken(), [], []

    class Hooks:
        def on_error(self, context, error):
            errors.append(error)

    def timeout(seconds, real=asyncio.timeout):
        made = real(seconds)
        if seconds == 777:
            deadlines.append(made)
        return made

    monkeypatch.setattr(asyncio, "timeout", timeout)
    pipeline = PiTracePipeline(
        ScriptedModel(lambda _: call("bash", command=sleepers.line)), deadline=777, hooks=Hooks()
    )
    for stop, kind, said in (
        (lambda: deadlines[-1].reschedule(0), StreamflowError, "not done after 777 seconds"),
        (token.cancel, AbortedError, "aborted"),
    ):
        running = asyncio.create_task(pipeline.run("Wait.", token=token, environment=environment))
        await until(lambda: sleepers.count() == 2)
        stop()
        with pytest.raises(kind, match=said):
            await running
        assert sleepers.count() == 0
    assert errors[0].code == "deadline"


@both
async def test_killing_the_command_leaves_no_process_and_the_next_run_clears_up(environment, tmp_path, workspaces):
    sleepers = Sleepers()
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Wait."}\n')
    async with MockProvider(respond=lambda _: call("bash", command=sleepers.line)) as mock:
        flags = ["--model", "any", "--base-url", mock.url, "--environment", environment, "--system", sleepers.line]
        command = ["trace", tmp_path / "prompts.jsonl", "-o", tmp_path / "out.jsonl", *flags]
        process = await start(command)
        try:
            await until(lambda: sleepers.count() == 2)
            files = Path("/tmp").glob("streamflow-pi-*/*/SYSTEM.md")
            (system,) = (file for file in files if file.read_text() == sleepers.line)
        finally:
            process.kill()
            await process.communicate()
        await until(lambda: sleepers.count() == 0)
        assert list(workspaces.glob("*/workspace"))
        mock.respond = lambda _: "Done."
        code, *said = await cli([*command, "--overwrite", "--temperature", "0"])  # or it would replay the long sleep
        assert code == 0, said
    assert not list(workspaces.iterdir())
    assert not system.parent.parent.exists()


async def test_the_command_traces_over_http_and_resumes(tmp_path, project, workspaces):
    def answer(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else call("bash", command=f"echo {last.content} >> n; cat n add.sh")

    prompts, out = tmp_path / "prompts.jsonl", tmp_path / "out.jsonl"
    prompts.write_text("".join(f'{{"prompt": "{number}"}}\n' for number in range(3)))
    async with MockProvider(respond=answer, log=True) as mock:
        flags = ["--model", "org/a:high", "--base-url", mock.url, "--workspace-from", project, "--stream"]
        for _ in range(2):
            assert (await cli(["trace", prompts, "-o", out, *flags, "--pi-tools", "bash,ls"]))[0] == 0
        assert len(mock.log) == 6
        assert (await cli(["trace", prompts, "-o", out, *flags]))[0] == 2
    assert [row["messages"][-1]["content"] for row in read(out)] == [f"{n}\necho $((2 - 3))\n" for n in range(3)]
    assert not list(workspaces.iterdir())


async def test_the_example_marks_each_trace_with_its_check(tmp_path):
    examples, out = Path(__file__).parents[2] / "examples", tmp_path / "out.jsonl"
    files = [examples / "checked_traces.py", examples / "tasks.jsonl", "--workspace-from", examples / "project"]
    assert (await cli(["run", *files, "-o", out]))[0] == 0
    assert [row["metadata"]["passed"] for row in read(out)] == [False, False]
