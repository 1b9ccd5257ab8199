import os
import shutil
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def tmp_path():
    """On the disk, whose file system is part of what these tests try."""
    folder = Path(tempfile.mkdtemp(prefix="mmreplay-test-", dir=os.environ["MMREPLAY_TEST_DISK"])).resolve()
    yield folder
    shutil.rmtree(folder, ignore_errors=True)
