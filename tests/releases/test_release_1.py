"""This release and the real release 1, which is built from its commit, share a buffer."""

import os
import subprocess
import sys

import numpy as np
import pytest

import mmreplay as mr
from tests.helpers import ROOT, assert_same, every_kind
from tests.releases.contents import contents

COMMIT = "bba7b85"


def installed(folder):
    """Install release 1 into `folder`, and return a function that starts a program under it."""
    if not os.environ.get("MMREPLAY_TEST_EXTRAS"):
        pytest.skip("it downloads build tools and compiles release 1; set MMREPLAY_TEST_EXTRAS=1")
    if subprocess.run(["git", "archive", "-o", folder / "source.tar", COMMIT], cwd=ROOT).returncode:
        pytest.skip("it needs the project's git history")
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder / "site"]
    subprocess.run(
        [*install, folder / "source.tar"], check=True, env=os.environ | {"MMREPLAY_CFLAGS": "-O0 -g0"}
    )

    def run(program):
        opening = f"import sys; sys.path.insert(0, {str(folder / 'site')!r})\nimport mmreplay as mr\n"
        opening += f"assert mr.__file__.startswith({str(folder)!r})\n"
        command = [sys.executable, "-u", "-c", opening + program]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder)

    return run


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_it_opens_what_uses_nothing_new_and_refuses_the_rest(tmp_path):
    """This is one long test, so that release 1 is built only once."""
    run = installed(tmp_path)
    with mr.open(tmp_path / "buffer") as buffer:
        every_kind(buffer, mutable=False)
        wanted = contents(buffer)
    program = f"""
import numpy
sys.path.append({str(ROOT)!r})
from tests.releases.contents import contents
with mr.open("buffer") as buffer:
    assert buffer.verify() == []
    numpy.savez("seen.npz", **contents(buffer))
    buffer.task("theirs").extend(x=[0, 1])
    buffer.backup("backup")
"""
    assert run(program).communicate() == ("", None)
    with np.load(tmp_path / "seen.npz") as seen:
        assert_same(dict(seen), wanted)
    buffer = mr.open(tmp_path / "buffer")
    task = buffer["theirs"]
    assert len(task) == 2

    attached = run("""
import os
def attempt(call):
    try:
        print(call())
    except mr.errors.FormatError as error:
        print(error)
task = (buffer := mr.open("buffer", sync_every=3600))["theirs"]
print("attached"), input()
for call in (lambda: task.add(x=2), buffer.flush, lambda: buffer["agents"], lambda: mr.open("buffer", "r")):
    attempt(call)
attempt(lambda: mr.restore("backup", "restored"))
os._exit(0)
""")
    assert attached.stdout.readline() == "attached\n"
    buffer.task("agents").add(terminals={"a": False})
    buffer.backup(tmp_path / "backup")
    added, *refusals = attached.communicate("\n")[0].splitlines()
    assert added == "2" and len(refusals) == 4
    assert all(
        line.endswith("version 2, and this mmreplay reads version 1; upgrade mmreplay") for line in refusals
    )
    assert task.read()["x"].tolist() == [0, 1, 2] and buffer.verify() == []
    assert not (tmp_path / "restored").exists()
    buffer.close()
