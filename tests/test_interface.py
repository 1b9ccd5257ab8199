"""What a release promises to keep."""

import pickle
import pickletools
import pkgutil
import subprocess
import sys

import numcodecs
import pytest

import mmreplay as mr

PACKAGES = {"errors", "formats", "integrations", "presets", "types"}


def test_there_are_twenty_public_names_at_most():
    modules = {module.name for module in pkgutil.iter_modules(mr.__path__)}
    public = {name for name in {*dir(mr), *modules} if not name.startswith("_")}
    assert public == {*mr.__all__, *PACKAGES}
    assert len(public) <= 20


def test_importing_it_loads_no_other_library_than_numpy():
    program = (
        "import sys, numpy; before = set(sys.modules); import mmreplay\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {name for name in loaded if "cython" not in name} <= {"mmreplay", "numpy"}


@pytest.mark.parametrize(
    "value",
    [
        mr.Field((2, 8), "uint8", default=3, dedupe=True, stack=2, codec=numcodecs.GZip(4)),
        mr.NStep(3, 0.5),
        mr.Sequence(4, pad=(1, 2)),
        mr.Hindsight(max, ratio=0.5),
        mr.Recent(5),
        mr.Prioritized(0.5),
        mr.Shuffled(),
    ],
    ids=repr,
)
def test_the_pickles_that_checkpoints_hold_name_no_private_module(value):
    data = pickle.dumps(value)
    assert not any("mmreplay." in str(argument) for _, argument, _ in pickletools.genops(data))
    assert repr(pickle.loads(data)) == repr(value)
