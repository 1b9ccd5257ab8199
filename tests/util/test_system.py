"""The package's Python code reaches the operating system through one module."""

import re

from tests.helpers import ROOT

SEAM = ROOT / "mmreplay/_util/system.py"


def test_only_the_system_module_names_files_relative_to_a_descriptor():
    """ruff's `banned-api` does the same for `fcntl`, `mmap` and fork hooks."""
    sources = (ROOT / "mmreplay").rglob("*.py")
    assert [path for path in sources if re.search(r"dir_fd|\.fd\b", path.read_text())] == [SEAM]
