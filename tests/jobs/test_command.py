import json
import os
import subprocess
import sys

import pytest

from tests.jobs.support import cli, numbered, read, start

TOOLS = '''
from streamflow import tool
from sibling_of_tools import ANSWER

@tool
def lookup() -> str:
    """Look it up."""
    return ANSWER
'''


def test_a_job_ends_with_a_summary_and_the_next_command_on_stderr(desk, generate):
    code, err = generate("--system", "- Be brief.", "--param", "temperature=.5", "--param", "stop=END", "--no-progress")
    assert (code, generate.out) == (0, "")
    assert "3 written" in err
    assert err.endswith("Next: streamflow inspect out.jsonl\n")
    assert desk.rows[0]["metadata"]["parameters"] == {"temperature": 0.5, "stop": "END"}


def test_failed_rows_exit_3_and_the_next_command_holds_no_secret_and_no_overwrite(generate):
    code, err = generate("--max-tokens", "1", "--overwrite", "--param", "api_key=hunter2hunter2")
    assert code == 3
    assert "--max-tokens 1 --param 'api_key=***' --retry-failed  # with your secrets" in err
    assert generate("--max-tokens", "1", "--overwrite", "--on-failure", "skip")[0] == 0
    assert generate("--max-tokens", "1", "--overwrite", "--on-failure", "stop")[0] == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--concurrency", "many"], "--concurrency"),
        (["--concurrency", "0"], "--concurrency"),
        (["--system", "--dry-run"], "--system needs a value"),
        (["--concurency", "1"], "--concurrency"),
        (["--param", "temperature"], "KEY=VALUE"),
        (["--param", "stop=['a']"], "not JSON"),
        (["--tools", "absent.py"], "absent.py: no such file"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--budget", "1"], "--price"),
        (["--budget", "1", "--dry-run"], "--price"),
        (["--budget", "1", "--price", "1,1", "--dry-run"], "--max-tokens"),
        (["--param", "n=4"], "--samples"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_2(generate, flags, words):
    code, err = generate(*flags)
    assert code == 2
    assert words in err.splitlines()[-1]
    assert "Traceback" not in err


def test_a_missing_input_or_model_is_a_usage_error(generate):
    assert generate(base=["absent.jsonl", "-o", "out.jsonl", "--model", "mock:m"])[0] == 2
    assert generate(base=["prompts.jsonl", "-o", "out.jsonl"]) == (2, "streamflow: --model is required\n")


def test_tools_and_validators_come_from_files(desk, generate):
    (desk.folder / "sibling_of_tools.py").write_text("ANSWER = 'found'")
    (desk.folder / "json.py").write_text(TOOLS)
    (desk.folder / "checks.py").write_text("def not_first(record):\n    return record.metadata['index'] > 0\n")
    assert generate("--tools", "json.py", "--validators", "checks.py")[0] == 0
    assert desk.answers == ["You said: p1 | lookup said: found", "You said: p2 | lookup said: found"]
    assert sys.modules["json"] is json


def test_an_error_in_a_users_file_names_its_line(desk, generate):
    (desk.folder / "broken.py").write_text("x = 1\nimport absent_library\n")
    assert generate("--tools", "broken.py")[1].startswith("streamflow: broken.py:2: ModuleNotFoundError")


def test_a_schema_file_gives_parsed_output(desk, generate):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    (desk.folder / "schema.json").write_text(json.dumps(schema))
    assert generate("--schema", "schema.json")[0] == 0
    assert type(desk.rows[0]["metadata"]["output"]["n"]) is int


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("job.toml", 'model = "mock:m"\noutput = "o.jsonl"\nmax-tokens = 1\n[param]\nseed = 1\ntop_p = 1\n'),
        ("job.yaml", "model: mock:m\r\noutput: o.jsonl\r\nmax_tokens: 1\r\nparameters: {seed: 1, top_p: 1}\r\n"),
        ("job.json", '\ufeff{"model": "mock:m", "output": "o.jsonl", "param": {"seed": 1, "top_p": 1}}'),
    ],
)
def test_flags_win_over_a_config_file_whose_paths_are_relative_to_it(desk, generate, name, text):
    (desk.folder / "jobs").mkdir()
    (desk.folder / "jobs" / name).write_text(text)
    assert (
        generate("--config", f"jobs/{name}", "--max-tokens", "50", "--param", "seed=2", base=["prompts.jsonl"])[0] == 0
    )
    assert read(desk.folder / "jobs/o.jsonl")[0]["metadata"]["parameters"] == {"seed": 2, "top_p": 1, "max_tokens": 50}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("concurency = 1", "did you mean 'concurrency'"),
        ('api_key = "sk-literal"', "holds a secret"),
        ('header = {Authorization = "Bearer sk-literal"}', "holds a secret"),
        ('base_url = "http://me:sk-literal@127.0.0.1/v1"', "holds a secret"),
        ("model = ", "job.toml"),
    ],
)
def test_a_config_file_is_checked(desk, generate, text, words):
    (desk.folder / "job.toml").write_text(text)
    code, err = generate("--config", "job.toml")
    assert (code, words in err, "sk-literal" in err) == (2, True, False)


def test_a_dry_run_checks_and_estimates_but_leaves_no_file(desk, generate):
    with desk.prompts.open("a") as file:
        file.write("{oops\n")
    base = ["prompts.jsonl", "-o", "out.jsonl", "--model", "openai:gpt-4o-mini"]
    assert generate("--dry-run", "--price", "0,1000", "--max-tokens", "100", "--samples", "2", base=base)[0] == 3
    for words in ('"content": "p0"', "prompts.jsonl:4:", "Rows: 8, of which 2", "600 completion", "$0.6000"):
        assert words in generate.out
    assert desk.files() == ["prompts.jsonl"]


async def test_stdin_to_stdout_resumes_with_a_journal(desk):
    desk.write(numbered(3))
    outputs = []
    for _ in range(2):
        with desk.prompts.open() as stdin:
            command = ["generate", "-", "-o", "-", "--model", "mock:m", "--journal", str(desk.journal)]
            outputs.append(await cli(command, stdin=stdin))
    (code, first, _), (_, second, err) = outputs
    assert (code, first) == (0, second)
    assert [json.loads(line)["metadata"]["index"] for line in first.splitlines()] == [0, 1, 2]
    assert "3 finished earlier" in err


async def test_a_closed_stdout_stops_the_job_without_a_traceback(desk):
    desk.write(numbered(3))
    reading, writing = os.pipe()
    os.close(reading)
    process_arguments = ["generate", str(desk.prompts), "-o", "-", "--model", "mock:m"]
    process = await start(process_arguments, stdout=writing)
    os.close(writing)
    _, err = await process.communicate()
    assert (process.returncode, b"stdout cannot be written" in err, b"Traceback" in err) == (1, True, False)


@pytest.mark.parametrize("redirection", ["2>&-", "2>&0"], ids=["closed", "with no reader"])
def test_a_job_needs_no_stderr(desk, redirection):
    desk.write(numbered(3))
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "streamflow", "generate", desk.prompts, "-o", "-", "--model", "mock:m"]
    printed = subprocess.check_output(["sh", "-c", f'"$@" {redirection}', "sh", *command], stdin=writing)
    os.close(writing)
    assert [json.loads(line)["metadata"]["index"] for line in printed.splitlines()] == [0, 1, 2]


def test_a_schema_may_be_a_type_in_a_python_file(desk, generate):
    (desk.folder / "shapes.py").write_text("import msgspec\n\nclass Review(msgspec.Struct):\n    stars: int\n")
    assert generate("--schema", "shapes.py:Review")[0] == 0
    assert list(desk.rows[0]["metadata"]["output"]) == ["stars"]
    for reference in "shapes.py", "shapes.py:Reviews":
        code, err = generate("--schema", reference)
        assert (code, "shapes.py:NAME" in err) == (2, True)
