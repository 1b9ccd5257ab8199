"""The examples and the short campaigns in `scripts/`, run as users run them."""

import re
import shutil
import subprocess
import sys
import time

import pytest

import mmreplay as mr
from tests.helpers import ROOT, eventually, require
from tests.mounts import require_mounts

pytestmark = pytest.mark.slow


def command(name, *arguments):
    return [sys.executable, ROOT / "scripts" / name, *map(str, arguments)]


def start_of_sac(lines):
    line = next(line for line in lines if line.startswith("Starting at step"))
    return map(int, re.findall(r"\d+", line))


def steps_added(path):
    time.sleep(0.1)
    with mr.open(path, "r") as buffer:
        return sum(buffer[name].stop for name in buffer.tasks)


@pytest.mark.timeout(400)
def test_sac_learns_though_it_is_killed_twice_and_loses_its_disk(tmp_path):
    require("stable_baselines3")
    local = tmp_path / "local"
    train = command("train_sac.py", "--dir", local, "--backup", tmp_path / "backup")
    for step in (900, 2500):  # Each is 100 steps past a checkpoint.
        with subprocess.Popen(train, stdout=subprocess.PIPE, text=True) as process:
            try:
                first_step, stored = start_of_sac(process.stdout)
                eventually(lambda step=step: steps_added(local / "replay.zarr") >= step, 200)
            finally:
                process.kill()
    assert 800 <= first_step == stored
    shutil.rmtree(local)
    output = subprocess.run(train, capture_output=True, text=True).stdout
    first_step, stored = start_of_sac(output.splitlines())
    assert 2400 <= first_step == stored
    if float(output.split()[-1]) < -250:  # The kills' timing decides the data, and some runs learn later.
        output = subprocess.run([*train, "--steps", "8000"], capture_output=True, text=True).stdout
    assert float(output.split()[-1]) > -250


def test_actors_and_a_learner():
    result = subprocess.run(command("actor_learner.py"), capture_output=True, text=True, check=True)
    assert re.search(r"Killed the learner.*back at update \d+00,.*reaches the goal", result.stdout, re.DOTALL)
    assert result.stderr == "", "no actor should crash or warn"


def campaign(*arguments):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the campaigns need Linux and a C compiler")
    if {"power", "full"} & set(arguments):
        require_mounts("ext4")
    return subprocess.run(
        command("faults.py", "--short", *arguments), capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    "name", ["kills", "power", "failures", "outages", "full", "damage", "company", "soak"]
)
def test_no_fault_breaks_a_promise(name):
    result = campaign(name)
    assert result.returncode == 0 and "no promise broken" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("sync", "power"),
        ("lock", "kills"),
        ("tail-check", "power"),
        ("update-journal", "kills"),
        ("update-checksums", "power"),
        ("checkpoint-sync", "power"),
        ("rewind-commit", "power"),
        ("rewind-recovery", "kills"),
        ("rewind-notice", "company"),
    ],
)
def test_the_campaign_can_fail(part, name):
    group = "checkpoints" if part.startswith(("checkpoint", "rewind")) else "steps"
    assert_fails(campaign(name, "--only", group, "--without", part, "--rounds", 300))


@pytest.mark.parametrize(
    ("part", "name", "call"),
    [
        ("rewrite-staging", "kills", "rewrite"),
        ("rewrite-sync", "power", "rewrite"),
        ("purge-sync", "power", "purge"),
        ("purge-journal", "kills", "purge"),
        ("erased-checksum", "damage", "purge"),
        ("keep-cutoff", "kills", "reservoir"),
    ],
)
def test_the_campaigns_on_editing_can_fail(part, name, call):
    assert_fails(campaign(name, "--only", "editing", "--call", call, "--without", part, "--rounds", 300))


def assert_fails(result):
    assert result.returncode == 1 and "A PROMISE IS BROKEN" in result.stdout, result.stdout + result.stderr
    # Any exception in a child counts as a broken promise, even a mistake in taking the part out.
    assert not re.search(r"^(Attribute|Name|Type)Error", result.stderr, re.MULTILINE), result.stderr


def test_the_fuzzers_run(tmp_path):
    """One of them, since each takes ten seconds to begin. The others only read their good inputs."""
    require("atheris")
    output = subprocess.run(
        command("fuzz.py", "--seconds", 2, "--out", tmp_path, "pickles"), capture_output=True, text=True
    )
    assert output.returncode == 0 and "no fault" in output.stdout, output.stdout
    program = """if True:
        import pathlib, tempfile, fuzz, campaigns.parsers
        for name in fuzz.TARGETS:
            seeds, parse = getattr(campaigns.parsers, name)(pathlib.Path(tempfile.mkdtemp(dir=sys.argv[1])))
            assert [parse(seed) for seed in seeds]
    """
    subprocess.run(
        [sys.executable, "-c", f"import sys\n{program}", tmp_path], cwd=ROOT / "scripts", check=True
    )
