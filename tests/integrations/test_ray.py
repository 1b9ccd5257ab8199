"""Ray runs only in a network namespace that has nothing but loopback, so its tests run in a process there."""

import json
import os
import subprocess
import sys

import pytest

from scripts.campaigns.ray_cluster import isolating_command
from tests.helpers import PATIENCE_S, ROOT, extra

LIMIT_S = max(280, PATIENCE_S)
pytestmark = [pytest.mark.slow, pytest.mark.timeout(LIMIT_S + 20)]


def run(*command):
    extra("ray")
    if subprocess.run(
        ["sh", "-c", '"$@"', "sh", *isolating_command(), "true"], capture_output=True
    ).returncode:
        (pytest.fail if os.environ.get("MMREPLAY_TEST_MOUNTS") else pytest.skip)(
            "it needs network namespaces"
        )
    environment = {**os.environ, "PYTEST_ADDOPTS": "-n0"}  # The cases must run in order, in one process.
    environment["RAY_worker_niceness"] = "0"  # By default, the tests that run beside these would starve Ray.
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=environment, timeout=LIMIT_S
    )
    assert result.returncode == 0, result.stdout[-9000:] + result.stderr[-3000:]
    return result.stdout.splitlines()[-1]


def test_the_interface():
    cases = "tests/integrations/ray_cases.py"
    options = ["-q", "--tb=short", "-m", "slow or not slow"]
    assert " passed" in run(*isolating_command(), sys.executable, "-m", "pytest", *options, cases)


def test_the_short_campaign():
    figures = json.loads(run(sys.executable, "scripts/ray_campaign.py", "--short"))
    assert figures["stored"] >= figures["acknowledged"] > 1000 and figures["largest_deviation"] < 5
