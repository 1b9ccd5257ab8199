import pytest
from hypothesis import HealthCheck, settings

import mmreplay as mr
from mmreplay._storage import layout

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
    """Chunks of a few rows, so that small tests cross many of them."""
    monkeypatch.setattr(layout, "_SMALLEST_CHUNK_BYTES", 16)
    monkeypatch.setattr(layout, "_UNBOUNDED_CHUNK_ROWS", 8)
    monkeypatch.setattr(layout, "_LEAST_REACH_ENVS", 1)
    monkeypatch.setattr(layout, "_SMALLEST_SHARD_ROWS", 4)
