import pytest


@pytest.fixture
def tmp_path(tmp_path_factory):
    """Not on the disk, where these tests would wait for thousands of syncs. The campaigns run there."""
    return tmp_path_factory.mktemp("checkpoints").resolve()
