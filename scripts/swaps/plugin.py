"""The pytest plugin: it has the library swapped, and notes how each test that uses a buffer ends."""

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

paths: list[str] = []  # Those of the running test.
opened: list[mr.Buffer] = []


def new_path() -> str:
    paths.append(tempfile.mkdtemp(dir=SCRATCH))
    return os.path.join(paths[-1], "replay.zarr")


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
    """Many of the others take long."""
    given = repr(getattr(getattr(item, "callspec", None), "params", ""))
    source = inspect.getsource(item.function).partition("def ")[2]
    if LIBRARY and not importlib.import_module(f"swaps.{LIBRARY}").may_use_a_buffer(given, source):
        pytest.skip("it uses no replay buffer")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if (call.when == "call" or report.failed) and not report.skipped and (paths or not LIBRARY):
        error = call.excinfo.value if report.failed and call.excinfo else None
        outcome = "refused" if isinstance(error, mr.errors.Error) else report.outcome
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200] if error else ""
        with open(SCRATCH / "results.jsonl", "a") as results:
            print(json.dumps([item.nodeid, outcome, reason]), file=results)
    while call.when == "teardown" and opened:
        opened.pop().close()
    while call.when == "teardown" and paths:
        shutil.rmtree(paths.pop(), ignore_errors=True)
    return report
