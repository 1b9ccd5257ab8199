import json
import os
import pty
import signal
import subprocess
import sys

import pytest

import mmreplay as mr
from tests.helpers import ROOT, allow_ctrl_c, eventually, flip, numbered

COMMAND = [sys.executable, "-m", "mmreplay"]


def run(*arguments, status=0):
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return result


@pytest.mark.slow
def test_the_main_job():
    """Record, kill, resume, and sample from another process all the while."""
    result = subprocess.run(
        [sys.executable, ROOT / "scripts/demo.py", "--steps", "30000"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "30000 in all" in result.stdout and "is intact" in result.stdout


@pytest.mark.slow
def test_steps_is_the_total(path):
    record = ["record", "CartPole-v1", path, "--num-envs", 4, "--capacity", 500, "--seed", 1, "--steps"]
    assert "301 steps recorded, 301 in all" in run(*record, 301).stdout
    assert "701 steps recorded, 1002 in all, 500 stored" in run(*record, 1002).stdout
    assert "0 steps recorded" in run(*record, 1002).stdout
    (task,) = json.loads(run("info", path, "--json").stdout)["tasks"]
    assert (task["name"], task["steps"], task["stop"], task["capacity"]) == ("CartPole-v1", 500, 1002, 500)
    assert task["episodes"] > 5 and task["returns"]["mean"] == task["lengths"]["mean"] > 5
    assert {"name": "obs", "path": ["obs"], "shape": [4], "dtype": "float32"} in task["fields"]
    assert (
        "capacity is 7" in run("record", "CartPole-v1", path, "--steps", 1, "--capacity", 7, status=1).stderr
    )


def test_info_shows_any_task_as_text(buffer, path):
    buffer.task("[bold]\x1b[2J", attrs={"gravity": 9.8}).extend(rewards=[1, float("nan")], terminals=[1, 1])
    buffer.task("bare")
    text = run("info", path).stdout
    assert r"[bold]\x1b[2J" in text and "9.8" in text and "2 whole" in text and "not known yet" in text
    assert "NaN" not in run("info", path, "--json").stdout


def test_verify_names_files_and_steps(buffer, path):
    buffer.task("a", capacity=20_000).extend(numbered(0, 10_000))
    buffer.close()
    assert "is intact: 10000 steps" in run("verify", path).stdout
    flip(path / "a/rewards/c.0", 4 * 17)
    os.remove(path / "a/obs/c.2.0")
    missing, altered = run("verify", path, status=1).stdout.splitlines()
    assert missing == "task 'a': steps 2048 to 3071: missing: a/obs/c.2.0"
    assert "step 17:" in altered and "a/rewards/c.0" in altered


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["info", "{}"], 1, "there is no buffer at"),
        (["verify", "{}"], 1, "there is no buffer at"),
        (["record", "NoSuchEnv-v0", "{}", "--steps", "5"], 1, "cannot make the environment 'NoSuchEnv-v0'"),
        (["record", "no such:thing", "{}", "--steps", "5"], 1, "cannot make the environment 'no such:thing'"),
        (["record", "CartPole-v1", "/dev/null/x", "--steps", "5"], 1, "Not a directory: /dev/null/x"),
        (["record", "CartPole-v1", "{}", "--steps", "0"], 2, "Invalid value for '--steps'"),
        (["record", "CartPole-v1", "{}"], 2, "Missing option '--steps'"),
        (["frobnicate"], 2, "No such command"),
    ],
)
@pytest.mark.slow
def test_bad_input_gets_one_line(path, arguments, status, message):
    result = run(*(argument.format(path) for argument in arguments), status=status)
    assert result.stderr.startswith(f"mmreplay: error: {message}") and result.stderr.count("\n") == 1
    assert not path.exists()


@pytest.mark.parametrize("command", [[], ["record"], ["info"], ["verify"]])
def test_help(command):
    assert run(*command, "--help").stdout.startswith("Usage: mmreplay")


def test_a_progress_bar_on_a_terminal_and_a_clean_ctrl_c(path):
    terminal, other_end = pty.openpty()
    command = [*COMMAND, "record", "Pendulum-v1", path, "--steps", "100000000"]
    with subprocess.Popen(
        command,
        stderr=other_end,
        env={**os.environ, "TERM": "xterm"},
        preexec_fn=allow_ctrl_c,
    ) as process:
        os.close(other_end)
        shown = b""
        while b"/100000000" not in shown:
            shown += os.read(terminal, 4096)
        eventually(lambda: len(mr.open(path, "r")["Pendulum-v1"]) > 0)
        process.send_signal(signal.SIGINT)
        with pytest.raises(OSError):
            while True:
                shown += os.read(terminal, 4096)
    os.close(terminal)
    assert process.returncode == 130
    assert b"interrupted" in shown and b"Traceback" not in shown
    with mr.open(path, "r") as buffer:
        assert f'"stop": {buffer["Pendulum-v1"].stop}' in (path / "Pendulum-v1/zarr.json").read_text()


@pytest.mark.parametrize(
    ("options", "shape"), [([], [210, 160, 3]), (["--atari-preprocessing"], [4, 84, 84])]
)
@pytest.mark.slow
def test_recording_atari(path, options, shape):
    pytest.importorskip("ale_py", reason="needs the atari extra")
    for steps in (50, 100):
        run("record", "ALE/Pong-v5", path, "--steps", steps, "--num-envs", 2, "--codec", "zstd", *options)
    (task,) = json.loads(run("info", path, "--json").stdout)["tasks"]
    obs = task["fields"][0]
    assert (task["steps"], obs["shape"], obs["dedupe"], obs["codec"]) == (100, shape, True, "zstd")
    assert "codec=zstd dedupe" in run("info", path).stdout and "intact" in run("verify", path).stdout
