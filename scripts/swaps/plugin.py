"""A pytest plugin that swaps a library's buffers for mmreplay's, and logs how each test that uses one ends.

If SWAP_LIBRARY is empty, it swaps nothing, and logs every test.
"""

import importlib
import inspect
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

import mmreplay as mr

SCRATCH = Path(os.environ["SWAP_SCRATCH"])
LIBRARY = os.environ["SWAP_LIBRARY"]

# The running test's folders and open buffers, which its teardown cleans up.
folders: list[str] = []
opened: list[mr.Buffer] = []


def new_path() -> str:
    """Return a path for a new buffer. A test that asks for one counts as using a buffer."""
    folders.append(tempfile.mkdtemp(dir=SCRATCH))
    return os.path.join(folders[-1], "replay.zarr")


def pytest_addoption(parser):
    parser.addoption("--only", type=Path, help="a JSON list of the tests to run")


def pytest_configure():
    if LIBRARY:
        importlib.import_module(f"swaps.{LIBRARY}").swap()


def pytest_collection_modifyitems(config, items):
    if config.option.only:
        wanted = set(json.loads(config.option.only.read_text()))
        items[:] = [item for item in items if item.nodeid in wanted]


def pytest_runtest_setup(item):
    """Skip the tests that cannot be using a buffer, since many of them take long."""
    given = repr(getattr(getattr(item, "callspec", None), "params", ""))
    source = inspect.getsource(item.function).partition("def ")[2]
    if LIBRARY and not importlib.import_module(f"swaps.{LIBRARY}").may_use_a_buffer(given, source):
        pytest.skip("it uses no replay buffer")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if (call.when == "call" or report.failed) and not report.skipped and (folders or not LIBRARY):
        error = call.excinfo.value if report.failed and call.excinfo else None
        outcome = "refused" if isinstance(error, mr.errors.Error) else report.outcome
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200] if error else ""
        with open(SCRATCH / "results.jsonl", "a") as results:
            print(json.dumps([item.nodeid, outcome, reason]), file=results)
    if call.when == "teardown":
        while opened:
            opened.pop().close()
        while folders:
            shutil.rmtree(folders.pop(), ignore_errors=True)
    return report
