import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

from tests.api.resuming.kills import run_in_fork


@pytest.fixture(scope="session")
def run_learner():
    """A function that starts a learner, as `run_in_fork` does, and returns a future.

    Each learner is forked from one process, which imports PyTorch once. That cannot be the tests' own, since
    PyTorch does not work in the child of a process in which it has trained.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield partial(pool.submit, run_in_fork)
