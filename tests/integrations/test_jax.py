"""JAX runs in processes of its own, since a process that has used it must not fork."""

import os
import subprocess
import sys

import pytest

import mmreplay as mr
from tests.helpers import ROOT, eventually, require

require("jax")

ENVIRONMENT = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}


def test_the_cases():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-n0",
        "-p",
        "no:cacheprovider",
        "tests/integrations/jax_cases.py",
    ]
    subprocess.run(command, cwd=ROOT, env=ENVIRONMENT | {"PYTEST_ADDOPTS": ""}, check=True)


@pytest.mark.slow
def test_the_learner_resumes_after_a_kill(tmp_path):
    command = [sys.executable, ROOT / "scripts/train_jax.py", tmp_path, "--rounds"]
    with subprocess.Popen([*command, "1000000"], env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as first:
        try:
            assert first.stdout.readline() == "from round 0, with 0 steps\n"
            weights = (buffer := mr.open(tmp_path / "replay.zarr", "r"))["weights"]
            eventually(lambda: weights.stop >= 20, 60)
        finally:
            first.kill()
    rounds, steps = weights.stop, len(buffer["corridor"])
    buffer.close()
    output = subprocess.check_output([*command, str(rounds + 100)], env=ENVIRONMENT, text=True)
    assert (
        output
        == f"from round {rounds}, with {steps} steps\nthe first cell is worth 0.430, and ideally 0.430\n"
    )
