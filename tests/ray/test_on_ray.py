"""Runs each check_*.py beside this file in a pytest of its own, where there is no network but loopback."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("checks", sorted(path.name for path in HERE.glob("check_*.py")))
def test_in_a_network_namespace(checks):
    command = [sys.executable, "-m", "tests.ray.test_on_ray", HERE / checks]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    from benchmarks.harness import isolate
    from benchmarks.scale import ray_variables

    isolate()
    # Ray leaves files and processes to the garbage collector, and warns of its own plans.
    allowed = ["-Wignore::ResourceWarning", "-Wignore::FutureWarning"]
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= ray_variables(Path(folder))
        sys.exit(pytest.main(["-p", "no:cacheprovider", *allowed, *sys.argv[1:]]))
