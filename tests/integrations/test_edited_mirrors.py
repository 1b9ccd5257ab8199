"""A mirror gives the host's batches after steps have been erased, rewritten or displaced."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.integrations.devices import DEVICES, assert_draws_alike
from tests.integrations.test_on_device import pixels

# isort: split
from mmreplay.integrations.torch import OnDevice, _mirror

VIEWS = [None, mr.NStep(3, 0.9), mr.History(3), mr.Sequence(4, pad=(2, 3)), mr.Episode()]
pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture
def mirrors(monkeypatch):
    """The mirror of each batch that was served from one."""
    used, cover = [], _mirror.Mirror.cover

    def note(self, *arguments):
        is_covered = cover(self, *arguments)
        used.extend([self] * is_covered)
        return is_covered

    monkeypatch.setattr(_mirror.Mirror, "cover", note)
    return used


def assert_mirrored(buffer, task, on_device, mirrors, views=VIEWS):
    for view in views:
        before = len(mirrors)
        batch = assert_draws_alike(
            buffer, lambda each, view=view: each.sample(64, view=view), task, on_device
        )
        assert isinstance(batch, dict) and len(mirrors) > before


def steps_of(buffer, count):
    pixels(buffer, "source", count)
    steps = buffer["source"].read()
    del steps["ids"]
    return buffer["source"].fields, lambda first, last: {
        name: each[first:last] for name, each in steps.items()
    }


@pytest.mark.parametrize("capacity", [None, 45])
def test_after_a_purge_and_a_rewrite(buffer, device, mirrors, capacity):
    fields, steps = steps_of(buffer, 120)
    task = buffer.task("a", capacity, fields=fields)
    task.extend(steps(0, 60))
    on_device = OnDevice(task, device, resident=True)
    assert_mirrored(buffer, task, on_device, mirrors)
    task.discard([20, 40])
    task.purge()
    assert_mirrored(buffer, task, on_device, mirrors)
    assert assert_draws_alike(buffer, lambda each: each.read([39, 40]), task, on_device)[0] is errors.IdError
    old = task.read(np.arange(30, 40))
    task.rewrite(old["ids"], obs=~old["obs"], next_obs=~old["next_obs"], wide=-old["wide"], rewards=7)
    assert_mirrored(buffer, task, on_device, mirrors)
    for first in range(60, 120, 15):  # With a capacity, the erased steps are evicted bit by bit.
        task.extend(steps(first, first + 15))
        assert_mirrored(buffer, task, on_device, mirrors)


@pytest.mark.parametrize("unit", ["episode", "step"])
def test_with_a_keep(buffer, device, mirrors, unit):
    fields, steps = steps_of(buffer, 200)
    task = buffer.task(
        "a", 40, fields=fields, keep=mr.Best("rewards" if unit == "step" else "returns", unit=unit)
    )
    on_device = OnDevice(task, device, resident=True)
    for first in range(0, 200, 20):
        task.extend(steps(first, first + 20))
        if first == 100:
            assert task.purge().steps
        assert_mirrored(buffer, task, on_device, mirrors, VIEWS if unit == "episode" else [None])


def test_the_mirror_of_a_reservoir_stays_near_its_capacity(buffer, device, mirrors):
    capacity = 4000
    task = buffer.task("a", capacity, keep=mr.Reservoir())
    on_device = OnDevice(task, device, resident=True)
    x = np.arange(2000)
    for _ in range(45):
        task.extend(x=x, wide=np.ones((len(x), 600), np.uint8), terminals=x % 50 == 49)
        assert_mirrored(buffer, task, on_device, mirrors, [None])
    assert task.stop - task.start > 3 * capacity and max(each.size for each in mirrors) <= 2 * capacity
