"""Whatever the layout, an import or the command that it advises first gives the right task."""

import numpy as np
import pytest

import mmreplay as mr
from mmreplay.errors import FormatError
from mmreplay.formats import import_data
from tests.formats.advice import commands_in, run_line, stored
from tests.formats.layouts import joined
from tests.formats.random_layouts import write_case
from tests.helpers import assert_same, extra

extra("duckdb"), extra("pandas"), extra("h5py")


def assert_right(path, case):
    wanted, steps = joined(case.episodes), stored(path)[0]
    order = np.argsort(steps["actions"][:, 0])
    for name in ("obs", "actions", "rewards", *["next_obs"] * (case.about["next_obs"] != "none")):
        np.testing.assert_allclose(steps[name][order], wanted[name], rtol=1e-12, err_msg=name)
    np.testing.assert_array_equal((steps["terminals"] | steps["truncations"])[order], wanted["done"])
    with mr.open(path, "r") as buffer:
        task = buffer[buffer.tasks[0]]
        pairs = task.read(view=mr.Sequence(2))["actions"][..., 0]
        assert (np.diff(pairs) == 1).all() and len(pairs) == len(order) - len(case.episodes)


def import_case(folder, seed):
    """Return whether the import was right at once, right by its advice, or refused."""
    case = write_case(folder, np.random.default_rng(seed))
    print(seed, case.about)
    try:
        done = import_data(case.source, folder / "buffer")
    except FormatError as error:
        print(error)
        for line in commands_in(error)[:1]:
            run_line(line)
            assert_right(folder / "buffer", case)
        for line in commands_in(error)[1:]:
            run_line(f"{line} --dry-run --task other")
        return "advised" if commands_in(error) else "refused"
    assert_right(folder / "buffer", case)
    if not any("another layout" in note for note in done.notes):
        import_data(case.source, folder / "again", **done.layout)
        assert_same(stored(folder / "again")[0], stored(folder / "buffer")[0])
    return "right"


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (100, 200, 300))]
)
def test_no_layout_and_no_advice_gives_a_wrong_task(tmp_path, first):
    outcomes = []
    for seed in range(first, first + (100 if first else 25)):
        (tmp_path / str(seed)).mkdir()
        outcomes.append(import_case(tmp_path / str(seed), seed))
    assert outcomes.count("refused") <= len(outcomes) / 10
