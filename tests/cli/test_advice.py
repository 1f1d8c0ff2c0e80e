import sys

from streamflow.cli.app import run


def test_a_bad_line_is_to_be_mended_not_retried(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("streamflow.cli.jobs.prepare_for_load", lambda: None)
    prompts = tmp_path / "p.jsonl"
    words = ["generate", str(prompts), "-o", str(tmp_path / "out"), "--model", "mock:m"]
    monkeypatch.setattr(sys, "argv", ["streamflow", *words])

    def advice(lines, *flags):
        prompts.write_text("\n".join(lines))
        return run([*words, *flags]), capsys.readouterr().err.splitlines()[-1]

    code, said = advice(['"a"', '{"prompt": ""}', '{"prompt": "c'])
    assert (code, "mend those lines" in said, "--retry-failed" in said) == (3, True, False)
    assert advice(['"a"', '"b"', '"c"'])[0] == 0
    code, said = advice(['"a"', '{"prompt": ""}', '"c d"'], "--max-tokens", "3", "--overwrite")
    assert (code, said.endswith("--retry-failed")) == (3, True)
