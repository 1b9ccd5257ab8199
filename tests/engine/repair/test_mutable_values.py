"""A power cut can keep some pages of an update and lose others. Then the step is named, and can be mended."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.engine.live.test_updates import IDS, STEPS, WIDTH, create, torn, version
from tests.helpers import run_and_die

TORN = 7


def lose_a_page(path, name, id, old):
    """The start of that step's value is as it was before."""
    size = WIDTH if name == "state" else 1
    rows = (first := next((path / "a" / name).glob("c.0*"))).stat().st_size // (4 * size)
    with open(first.with_name(first.name.replace("0", str(id // rows), 1)), "r+b") as file:
        file.seek(4 * size * (id % rows))
        file.write(np.full(min(size, 1024), old, np.float32).tobytes())


@pytest.fixture(params=["state", "rewards"])
def after_a_cut(request, buffer, path):
    """Either a part of one value is old, or one whole value among the step's three."""
    create(buffer).update(IDS, version(2))
    buffer.close()
    lose_a_page(path, request.param, TORN, 1)
    with mr.open(path) as opened:
        yield opened


def named(buffer):
    return [id for damage in buffer.verify() for id in damage.steps]


def test_verify_names_the_step_until_all_its_fields_are_updated(after_a_cut):
    task, (damage,) = after_a_cut["a"], after_a_cut.verify()
    assert "mutable values" in damage.problem and any("state" in name for name in damage.files)
    assert len(task) == STEPS and named(after_a_cut) == [TORN]
    task.update([TORN], next_state=[[3, 3]])
    task.add_field("late", mr.Field((), "int8", default=0, mutable=True))
    assert named(after_a_cut) == [TORN]
    task.update([TORN], version(4, 1), late=[4])
    assert named(after_a_cut) == []


def test_no_copy_hides_it(after_a_cut, tmp_path):
    after_a_cut.snapshot(tmp_path / "snapshot")
    with mr.open(tmp_path / "snapshot", "r") as snapshot:
        assert named(snapshot) == [TORN]
    with pytest.raises(errors.DamagedError, match=f"mutable values of step {TORN} .* one `update`"):
        after_a_cut.task("copy").extend_from(after_a_cut["a"])


def test_repair_keeps_the_step_and_resets_its_mutable_values(after_a_cut, path, tmp_path):
    after_a_cut.close()
    assert [loss.steps for loss in mr.repair(path, tmp_path / "new")] == [range(TORN, TORN + 1)]
    with mr.open(tmp_path / "new", "r") as new:
        steps = new["a"].read()
        assert steps["obs"].tolist() == IDS.tolist() and not torn(steps) and new.verify() == []
        assert steps["rewards"].tolist() == np.where(IDS == TORN, 0, 2).tolist()


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_an_uncommitted_step_that_lost_its_mutable_value_is_dropped(buffer, path, mode):
    def add_three(other):
        for _ in range(3):
            other["a"].extend(version(5, 1), obs=[0], actions=np.ones((1, 3), np.uint8), terminals=[False])

    create(buffer)
    buffer.close()
    run_and_die(path, add_three)
    lose_a_page(path, "state", STEPS + 1, 0)
    with mr.open(path, mode) as opened:
        assert (opened["a"].stop, opened.verify()) == (STEPS + 1, [])
