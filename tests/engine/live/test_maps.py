"""Maps are let go: under a limit on address space, and when their task is dropped."""

import resource
from pathlib import Path

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._format import chunking
from tests.helpers import assert_numbered, eventually, finish, linux_only, numbered, numbered_fields, start

MB = 1 << 20

pytestmark = linux_only


def limit_address_space(room_bytes):
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + room_bytes, resource.RLIM_INFINITY))


@pytest.mark.parametrize("options", [{}, {"codec": "zstd"}, {"dedupe": True}], ids=str)
def test_a_buffer_that_is_larger_than_the_address_space(path, monkeypatch, options):
    def steps(first, last):
        return numbered(first, last) | {"noise": noise + np.arange(first, last, dtype=np.uint16)[:, None]}

    def work():
        with mr.open(path, sync_every=None) as buffer:
            task = buffer["a"]
            task.read(0)
            limit_address_space(60 * MB)
            for view in (None, mr.Sequence(2), None):
                batch = task.sample(300, view=view)
                assert_numbered(batch)
                assert (batch["noise"] == noise + batch["ids"][..., None]).all()
                task.extend(steps(task.stop, task.stop + 100))
            assert np.ones(20 * MB, np.uint8).all()  # The program has been left some room.

    monkeypatch.setattr(chunking, "_LARGEST_CHUNK_BYTES", 2 * MB)
    noise = np.random.default_rng(0).integers(0, 50_000, 4096, np.uint16)
    with mr.open(path, sync_every=None) as buffer:
        task = buffer.task("a", fields=numbered_fields() | {"noise": mr.Field(4096, "uint16", **options)})
        for first in range(0, 15_000, 1000):
            task.extend(steps(first, first + 1000))
        assert task.disk_bytes() > 100 * MB
    finish(start(work))


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.slow
def test_the_maps_of_dropped_tasks_go(buffer, path, mode, is_held):
    with mr.open(path, mode) as other:
        held = []
        for number in range(30):
            buffer.task(name := f"task {number}").extend(numbered(0, 10))
            other[name].sample(4, view=mr.NStep(2, 1))
            other.sample(4)
            held += [other[name]] * is_held
            buffer.drop(name)
        eventually(lambda: str(path) not in Path("/proc/self/maps").read_text())
        assert other.tasks == [] and not other._tasks
        for task in held:
            with pytest.raises(mr.errors.UnknownTaskError):
                task.sample(1)
