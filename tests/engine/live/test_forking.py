"""A fork at any moment leaves a child that works."""

import subprocess
import sys

import pytest

# The first use of each library is held up in its import, until after the fork has been asked for.
FORK_DURING_AN_IMPORT = """
import os, signal, sys, threading, time
import mmreplay as mr

class Slow:
    def find_spec(self, name, *_):
        if name.startswith(library + ".") and not importing.is_set():
            importing.set()

def slowly(event, arguments):
    if event == "exec" and importing.is_set() and threading.current_thread() is thread and not slept:
        slept.append(time.sleep(1))

def use(name):
    with mr.open(name) as buffer:
        task = buffer.task("a", fields={"x": mr.Field(9, "int8", codec=codec)})
        task.add(x=range(9))
        assert task.sample(1)["x"].tolist() == [list(range(9))]
        buffer.backup(name + " backup")

library, codec, importing, slept = sys.argv[1], sys.argv[2], threading.Event(), []
thread = threading.Thread(target=use, args=["parent"])
sys.meta_path.insert(0, Slow())
sys.addaudithook(slowly)
thread.start()
assert importing.wait(30)
if not (pid := os.fork()):
    signal.alarm(15)
    use("child")
    os._exit(0)
thread.join()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""

EVERY_LATE_IMPORT = """
import pickle, sys
import numpy as np
import mmreplay as mr
from mmreplay._util.imports import importing

class Watch:
    def find_spec(self, name, *_):
        if not importing()._is_owned():
            print(name)

sys.meta_path.insert(0, Watch())
with mr.open("replay.zarr") as buffer:
    for codec in (None, "zstd", "lz4"):
        fields = {"x": mr.Field(70_000, "i1", codec=codec), "rewards": mr.Field((), "f4")}
        task = buffer.task(str(codec), fields=fields)
        task.extend(x=np.ones((30, 70_000)), rewards=np.ones(30).view(np.recarray))
        task.end_episode()
        task.prioritize()
    for view in (None, mr.NStep(2, 1), mr.History(2), mr.Sequence(2, pad=(1, 1), stride=2), mr.Episode(2)):
        for pick in (None, mr.Shuffled(), mr.Prioritized()):
            buffer.update_priorities(buffer.sample(40, view=view, pick=pick), 1)
    task.episodes(), task.stats("x"), task.read(), next(task.batches(1)), pickle.loads(pickle.dumps(task))
    buffer.verify(), buffer.snapshot("snapshot"), buffer.backup("backup")
mr.restore("backup", "restored").close()
mr.repair("snapshot", "repaired")
sys.meta_path.pop(0)
"""


@pytest.mark.parametrize(
    ("library", "codec"), [("numcodecs", "lz4"), ("zstandard", "zstd"), ("fsspec", "zstd")]
)
@pytest.mark.slow
def test_a_fork_during_a_librarys_first_import(tmp_path, library, codec):
    subprocess.run([sys.executable, "-c", FORK_DURING_AN_IMPORT, library, codec], cwd=tmp_path, check=True)


def test_nothing_is_imported_late_without_holding_forks_off(tmp_path):
    assert subprocess.check_output([sys.executable, "-c", EVERY_LATE_IMPORT], cwd=tmp_path, text=True) == ""
