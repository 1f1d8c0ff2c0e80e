import subprocess
import sys
from pathlib import Path

import pytest

CHAINS = Path(__file__).with_name("typed_chains.py")


@pytest.mark.full
@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_checkers_infer_the_item_type_along_a_chain(checker, tmp_path):
    options = {
        "mypy": ["--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"],
        "pyright": ["--pythonpath", sys.executable],
    }
    command = [sys.executable, "-m", checker, *options[checker], CHAINS]
    result = subprocess.run(command, cwd=CHAINS.parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
