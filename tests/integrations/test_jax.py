"""JAX runs in processes of its own, since a process that has used it must not fork."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import mmreplay as mr
from tests.helpers import ROOT, assert_same, eventually, require

require("jax")

ENVIRONMENT = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}


@pytest.mark.slow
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
def test_the_learner_ends_the_same_after_a_kill_and_the_loss_of_its_disk(tmp_path):
    def command(run, rounds):
        options = [tmp_path / run, "--backup", tmp_path / f"{run} backup", "--rounds", str(rounds)]
        return [sys.executable, ROOT / "scripts/train_jax.py", *options]

    def finish(run, rounds):
        output = subprocess.check_output(command(run, rounds), env=ENVIRONMENT, text=True)
        with mr.open(tmp_path / run / "replay.zarr") as buffer:
            task, file = buffer["corridor"], buffer.checkpoints()[-1].files["state.npz"]
            with np.load(file) as state:
                return output, {"state": dict(state), "steps": task.read(), "episodes": task.episodes()}

    steps_a_round = 16 * 32
    with subprocess.Popen(
        command("killed", 10**6), env=ENVIRONMENT, stdout=subprocess.PIPE, text=True
    ) as first:
        try:
            assert first.stdout.readline() == "from round 0, with 0 steps added\n"
            with mr.open(tmp_path / "killed/replay.zarr", "r") as buffer:
                eventually(lambda: buffer["corridor"].stop > 25 * steps_a_round, 60)
                first.kill()
                first.wait()
                rounds = buffer["corridor"].stop // steps_a_round + 100
        finally:
            first.kill()
    shutil.rmtree(tmp_path / "killed")
    output, found = finish("killed", rounds)
    done, added = map(int, re.match(r"from round (\d+), with (\d+) steps", output).groups())
    assert done >= 20 and added == done * steps_a_round
    assert output.endswith("the first cell is worth 0.430, and ideally 0.430\n")
    assert_same(found, finish("undisturbed", rounds)[1])
