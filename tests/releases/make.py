"""Make the archive that later releases must open. Run it once for each format version, and never again.

python -m tests.releases.make
"""

import json
import pickle
import tarfile
import tempfile
from pathlib import Path

import numcodecs
import numpy as np

import mmreplay as mr
from mmreplay._format import chunking
from mmreplay._format.catalog import FORMAT_VERSION
from tests.fields import robot
from tests.helpers import TINY_CHUNKS, every_kind, run_and_die, write_every_kind
from tests.releases.contents import contents
from tests.schema.test_values import DTYPES

PICKLED = [mr.Field(3, "int8", codec="zstd"), mr.NStep(3, 0.5), mr.Sequence(4, pad=(1, 2)), mr.Recent(5)]
PICKLED_SINCE_2 = [
    mr.Field((None, 2), "f4"),
    mr.Field((), str),
    mr.Field((8, 8), "u1", codec="jpeg:75"),
    mr.Offsets({"obs": [-1, 0]}),
    mr.Future(0.9),
    mr.Shuffled(1, 0, 2),
    mr.Sequence(3, mask=True),
]


def more_kinds(buffer):
    """Add a task with every dtype and codec, a stack with channels last, odd names and a dropped field."""
    rng = np.random.default_rng(0)
    fields = {
        "dtypes": {np.dtype(dtype).name: mr.Field(2, dtype) for dtype in DTYPES},
        "zstd": mr.Field((), "float64", codec="zstd"),
        "gzip": mr.Field((2, 3), "int32", codec=numcodecs.GZip()),
        "blosc": mr.Field(9, "float32", codec=numcodecs.Blosc("zstd", shuffle=2)),
        "channels last": mr.Field((2, 2, 6), "uint8", dedupe=True, stack=2, stack_axis=-1),
        "scalar": mr.Field((), "int16", dedupe=True),
        "log/größe%": mr.Field(2, "uint16", default=[1, 2]),
        "dropped": mr.Field((), "int8"),
        "truncations": mr.Field((), "float32"),
    }

    def values(node):
        if isinstance(node, dict):
            return {name: values(child) for name, child in node.items()}
        return rng.integers(0, 5, (20, *node.shape)).astype(node.dtype)

    task = buffer.task("zarr.json", fields=fields, attrs={"é": [1e-5, 1e22, 0.1, None, "😀"]})
    task.extend(values(fields) | {"truncations": np.arange(20) % 6 == 5})
    task.drop_field("dropped")


def features(buffer):
    """Add tasks that use every feature of format 2."""
    arm = buffer.task(
        "arm", capacity=30, fields=robot.fields() | {"wrist": mr.Field((3, 8, 8), "uint8", codec="jpeg:75")}
    )
    for x in range(40):
        arm.add(robot.step(x), wrist=np.full((3, 8, 8), x, np.uint8))
    arm.label([14, 21], operator=["é", ""], score=[float("nan"), 0.5], tries=3, good=True)
    arm.discard(28)
    arm.update_attrs(stage=2)
    with arm.consumer("learner") as consumer:
        consumer.take(5), consumer.ack()
    flags = np.array([[0, 0], [1, 0], [1, 1], [0, 0], [0, 1]], bool)
    buffer.task("agents").extend(terminals={"a": flags[:3, 0], "b": flags[:3, 1]})
    for ends in ("any", "all"):
        buffer.task(f"ends {ends}", ends=ends).extend(rewards=flags * 1.0, terminals=flags)


def make(folder, version=FORMAT_VERSION):
    """Write a closed buffer, a killed one, a snapshot, a backup and pickles, with what they must show."""
    with mr.open(folder / "closed", seed=0) as buffer:
        every_kind(buffer)
        more_kinds(buffer)
        if version > 1:
            features(buffer)
            (folder / "views.pickle").write_bytes(pickle.dumps(PICKLED_SINCE_2))
        buffer.snapshot(folder / "snapshot")
        buffer.backup(folder / "backup")
        (folder / "rng_state.json").write_text(json.dumps(buffer.rng_state))
        np.savez(folder / "closed.npz", **contents(buffer))
        buffer["all"].sample(30, pick=(shuffled := mr.Shuffled()))
        rest = buffer["all"].sample(40, pick=pickle.loads(pickle.dumps(shuffled)))["ids"].tolist()
        (folder / "options.pickle").write_bytes(pickle.dumps((PICKLED, shuffled, rest)))

    def leave_steps_uncommitted(buffer):
        write_every_kind(buffer["all"], 3)
        if version > 1:
            buffer["arm"].label(35, operator="in the journal")
            buffer["arm"].update_attrs(stage=3)
        np.savez(folder / "killed.npz", **contents(buffer))

    mr.restore(folder / "snapshot", folder / "killed").close()
    run_and_die(folder / "killed", leave_steps_uncommitted)


if __name__ == "__main__":
    vars(chunking).update(TINY_CHUNKS)
    file = Path(__file__).with_name(f"version-{FORMAT_VERSION}.tar.xz")
    with tempfile.TemporaryDirectory() as name, tarfile.open(file, "x:xz") as archive:
        make(Path(name))
        archive.add(
            name, ".", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False)
        )
