import asyncio
import json
from itertools import cycle

import pytest

from streamflow import ProviderError, run_bench
from streamflow.bench.tables import throughput
from streamflow.cli.app import run
from streamflow.cli.bench import _lines
from streamflow.testing import ScriptedModel


def bench(*flags):
    return run(["bench", "--requests", "5", *map(str, flags)])


def test_it_prints_tables_and_writes_its_files(tmp_path, capsys):
    files = {kind: tmp_path / f"out.{kind}" for kind in ("json", "jsonl", "html")}
    assert bench("--model", "mock:echo", "--concurrency", "2,1", *(f"--{k}={v}" for k, v in files.items())) == 0
    assert "TTFT" in capsys.readouterr().out
    report = json.loads(files["json"].read_text())
    assert [(each["name"], each["concurrency"]) for each in report["runs"]] == [("mock:echo", 1), ("mock:echo", 2)]
    for name in ("ttft_ms", "tpot_ms", "latency_ms"):
        figures = report["runs"][0][name]
        assert 0 < figures["p50"] <= figures["p90"] <= figures["p99"]
    assert {name for name in report["runs"][0] if name.endswith(("_ms", "_per_s"))} <= report["formulas"].keys()
    lines = [json.loads(line) for line in files["jsonl"].read_text().splitlines()]
    assert sorted((line["concurrency"], line["index"]) for line in lines) == [(c, i) for c in (1, 2) for i in range(5)]
    assert all(part in files["html"].read_text() for part in ("against throughput", "Distributions", "Timeline"))
    assert len(list(tmp_path.iterdir())) == 3


def test_an_slo_that_is_missed_or_not_judged_exits_with_3(capsys):
    assert bench("--model", "mock:echo", "--slo", "ttft_p50=100s") == 0
    assert bench("--model", "mock:echo", "--slo", "ttft_p99=100s") == 3
    assert "NO VERDICT" in capsys.readouterr().out
    assert bench("--model", "mock:echo", "--slo", "ttft_p50=100s", "--slo", "latency_p50=0ms") == 3
    assert "SLO missed: 1 at once: latency_p50=0ms" in capsys.readouterr().out


def test_endpoints_come_from_a_config_file_and_their_names_stay_text(tmp_path, capsys):
    config = tmp_path / "compare.toml"
    config.write_text(
        'html = "out.html"\n[endpoints."<i>\\u001b[2J"]\nmodel = "mock:a"\n[endpoints.b]\nmodel = "mock:b"\n'
    )
    assert bench("--config", config) == 0
    printed = "".join(capsys.readouterr())
    assert "95% intervals" in printed
    assert "\x1b" not in printed
    assert "<i>" not in (tmp_path / "out.html").read_text()


def test_a_comparison_with_errors_fits_80_columns_and_loses_no_figure():
    turns = cycle([True, False])

    def fails_often(request):
        return ProviderError("out of memory " * 20, status=500) if next(turns) else "two words"

    endpoints = {name: {"model": ScriptedModel(fails_often)} for name in ("a-hosted-endpoint", "our-own-endpoint")}
    report = asyncio.run(run_bench(endpoints=endpoints, concurrency=[1, 2], slo="ttft_p99=1s", price="1,1"))
    lines = list(_lines(report, 80))
    assert max(map(len, lines)) <= 80
    assert all(word in " ".join(lines) for word in (*throughput(report)[0], "Errors: our-own-endpoint, 2 at once: "))


def test_a_pipeline_is_loaded_from_its_file(tmp_path, capsys):
    (tmp_path / "benched.py").write_text("import streamflow\npipeline = streamflow.ChatPipeline('mock:echo')\n")
    assert bench("--pipeline", tmp_path / "benched.py") == 0
    assert "Conversation" in capsys.readouterr().out


def test_with_no_model_it_says_what_to_give(capsys):
    assert bench() == 2
    assert "--model" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["json", "jsonl", "html"])
def test_only_a_benchmarks_own_file_is_replaced(tmp_path, capsys, kind):
    path, mine = tmp_path / "out", '{"prompt": "mine"}\n'
    path.write_text(mine)
    assert bench("--model", "mock:echo", f"--{kind}", path) == 2
    assert ("another name" in capsys.readouterr().err, path.read_text()) == (True, mine)
    path.write_text("")
    for name in ("mock:first", "mock:second"):
        assert bench("--model", name, f"--{kind}", path) == 0
        assert name in path.read_text()


def test_a_blank_objective_does_not_pass(capsys):
    assert bench("--model", "mock:echo", "--slo", "") == 2
    assert "ttft_p99=500ms" in capsys.readouterr().err


def test_a_regression_exits_with_3(tmp_path, capsys):
    old, flags = tmp_path / "old.json", ["--model", "mock:echo", "--requests", "30", "--input-tokens", "50±9"]
    assert run(["bench", *flags, "--json", str(old)]) == 0
    stored = json.loads(old.read_text())
    stored["runs"][0]["latency_ms"] |= {"p50": -9, "ci95": {"p50": [-9, -9]}}
    old.write_text(json.dumps(stored))
    assert run(["bench", *flags, "--baseline", str(old)]) == 3
    assert "REGRESSED" in capsys.readouterr().out
