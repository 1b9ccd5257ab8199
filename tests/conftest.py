import os

import pytest
from hypothesis import HealthCheck, settings

import mmreplay as mr
from mmreplay._format import chunking
from tests.helpers import TINY_CHUNKS
from tests.servers import ftp, place, s3, s3_server, server, sftp, sshd, web  # noqa: F401

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "replay.zarr"


@pytest.fixture
def buffer(path):
    with mr.open(path, seed=0) as opened:
        yield opened


@pytest.fixture
def tiny_chunks(monkeypatch):
    for name, value in TINY_CHUNKS.items():
        monkeypatch.setattr(chunking, name, value)
