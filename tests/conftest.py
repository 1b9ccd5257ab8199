import os
import shutil
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import mmreplay as mr
from mmreplay._format import chunking
from mmreplay._util.system import usable_cores
from tests.helpers import TINY_CHUNKS
from tests.servers import ftp, place, s3, s3_server, server, sftp, sshd, web  # noqa: F401

MEMORY = "/dev/shm"

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of many child processes would compile its imports.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Most tests would spend their time waiting for syncs. Those of the engine stay on the disk."""
    os.environ.setdefault("MMREPLAY_TEST_DISK", tempfile.gettempdir())
    is_usable = os.access(MEMORY, os.W_OK) and not os.statvfs(MEMORY).f_flag & getattr(os, "ST_NOEXEC", 0)
    if "TMPDIR" not in os.environ and is_usable and shutil.disk_usage(MEMORY).free > 4 << 30:
        tempfile.tempdir = os.environ["TMPDIR"] = MEMORY


def pytest_xdist_auto_num_workers(config):
    """One more than the cores, since many tests wait for other processes."""
    return min(usable_cores() + 1, 8)


@pytest.fixture(autouse=True)
def _usual_sigterm():
    """pygame and Ray take the signal over for good, so that a later test could not end its children."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "replay.zarr"


@pytest.fixture
def buffer(path):
    with mr.open(path, seed=0) as opened:
        yield opened


@pytest.fixture
def before(monkeypatch):
    """Gives a function that has an action run just before the next call of another function."""

    def arrange(owner, name, action):
        original = getattr(owner, name)

        def act_first(*arguments, **options):
            monkeypatch.setattr(owner, name, original)
            action()
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, act_first)

    return arrange


@pytest.fixture
def tiny_chunks(monkeypatch):
    for name, value in TINY_CHUNKS.items():
        monkeypatch.setattr(chunking, name, value)
