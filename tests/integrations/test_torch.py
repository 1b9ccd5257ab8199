import itertools
import json
import os
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import mmreplay as mr
from tests.helpers import ROOT, assert_numbered, extra, numbered
from tests.timelines import ABANDONED, assert_not_abandoned, rewind_elsewhere, with_a_future

torch = extra("torch")

from torch.utils.data import DataLoader  # noqa: E402

from mmreplay.integrations.torch import ReplayDataset, to_tensors  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def task(buffer):
    task = buffer.task("walker")
    task.extend(numbered(0, 1000))
    return task


def ids_of(loader):
    batches = [{name: tensor.numpy() for name, tensor in batch.items()} for batch in loader]
    for batch in batches:
        assert_numbered(batch)
    return [tuple(batch["ids"].ravel().tolist()) for batch in batches]


@pytest.mark.parametrize(("context", "workers"), [("fork", 4), ("spawn", 2)])
@pytest.mark.slow
def test_workers_do_not_repeat_each_other_or_an_epoch(task, context, workers):
    pick = mr.Shuffled()
    task.sample(1, pick=pick)
    dataset = ReplayDataset(task, 8, view=mr.Sequence(3), pick=pick, length=7)
    loader = DataLoader(
        dataset, None, num_workers=workers, multiprocessing_context=context, persistent_workers=True
    )
    assert len(loader) == 7
    first, second = ids_of(loader), ids_of(loader)
    assert len(set(first + second)) == 14
    assert len({start for ids in first for start in ids[::3]}) == 7 * 8


def test_torchs_seed_fixes_the_workers_draws(task):
    loader = DataLoader(ReplayDataset(task, 8, length=4), None, num_workers=2, multiprocessing_context="fork")
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(ids_of(loader) + ids_of(loader))
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 8


RANK = """
import json, sys
import torch
import mmreplay as mr
from mmreplay.integrations.torch import ReplayDataset

buffer = mr.open(sys.argv[1], "r", seed=0)
buffer["walker"].sample(1, pick=(begun := mr.Shuffled()))
datasets = [  # Made before the process group, as many programs do.
    ReplayDataset(buffer["walker"], 8, length=3),
    ReplayDataset(buffer["walker"], 8, pick=begun, length=3),
    ReplayDataset(buffer, 8, mix={"walker": 1}, view=mr.NStep(2, 1), length=3),
]
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[3]), world_size=2)
loaders = [torch.utils.data.DataLoader(dataset, None) for dataset in datasets]
print(json.dumps([batch["ids"].tolist() for loader in loaders for batch in loader]))
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_distributed_ranks_with_one_seed_draw_their_own_batches(task, path, tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", RANK, path, tmp_path / "meeting"]
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, env=environment) for rank in "01"]
    batches = [tuple(ids) for rank in ranks for ids in json.loads(rank.communicate()[0])]
    assert len(set(batches)) == 18


def test_a_rank_resumes_by_the_random_state_and_its_pass(buffer, task, monkeypatch):
    def ids(pick, length):
        return ids_of(ReplayDataset(task, 100, pick=pick, length=length))

    monkeypatch.setenv("RANK", "1")
    before, state, saved = ids(pick := mr.Shuffled(), 4), buffer.rng_state, pickle.dumps(pick)
    after = ids(pick, 6) + ids(None, 2)
    assert sorted(itertools.chain(*before, *after[:6])) == list(range(1000))
    buffer.rng_state = state
    assert ids(pickle.loads(saved), 6) + ids(None, 2) == after
    monkeypatch.setenv("RANK", "0")
    buffer.rng_state = state
    assert set(ids(pickle.loads(saved), 6) + ids(None, 2)).isdisjoint(after)


def test_a_mix_on_a_device(buffer, task):
    buffer.task("other").extend(numbered(0, 5))
    dataset = ReplayDataset(buffer, 4, mix={"other": 1, "walker": 3}, view=mr.History(2))
    assert [batch["task_ids"].tolist() for batch in itertools.islice(dataset, 2)] == [[1, 0, 0, 0]] * 2
    batch = next(iter(ReplayDataset(task, 4, view=mr.History(2), device="meta")))
    assert (batch["history"]["obs"].device.type, batch["history"]["obs"].shape) == ("meta", (4, 2, 3))
    loader = DataLoader(
        ReplayDataset(task, 4, device="meta"), None, num_workers=1, multiprocessing_context="fork"
    )
    with pytest.raises(ValueError, match="pin_memory"):
        next(iter(loader))


def test_every_dtype_becomes_a_tensor():
    batch = {code: np.ones(2, code) for code in ("?", "i1", "u2", "u8", "f2", "c16")}
    for code, array in batch.items():
        assert np.shares_memory(to_tensors(batch)[code].numpy(), array)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device")
def test_cuda(task):
    for batch in itertools.islice(ReplayDataset(task, 4096, device="cuda"), 50):
        assert batch["obs"].is_cuda
        assert_numbered({name: tensor.cpu().numpy() for name, tensor in batch.items()})


def distributed_recipe():
    page = (ROOT / "docs/integrations.md").read_text()
    return re.search(r"^## Distributed PyTorch.*?^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1]


@pytest.mark.slow
def test_the_distributed_recipe_resumes_with_the_same_batches(tmp_path):
    """Each rank reports the ids of its batches, and the first run is killed in mid-epoch."""
    reporting = """
import os, signal, torch.utils.data
class Reporting(torch.utils.data.DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            if len(seen) == int(os.environ["DIE_AFTER"]):
                torch.distributed.barrier()
                os.killpg(0, signal.SIGKILL)
            seen.append(print(*batch["ids"].tolist(), flush=True))
            yield batch
seen, torch.utils.data.DataLoader = [], Reporting
"""

    def run(folder, die_after):
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": "lo",
            "DIE_AFTER": str(die_after),
            "OMP_NUM_THREADS": "1",
        }
        # A file in the place of the rendezvous server, which would listen on every interface.
        meeting = f'"gloo", "file://{folder}/meeting{die_after}", rank=int(os.environ["RANK"]), world_size=2'
        command = [sys.executable, "-c", reporting + distributed_recipe().replace('"gloo"', meeting)]
        options = {"cwd": folder, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        ranks = [subprocess.Popen(command, env=environment | {"RANK": rank}, **options) for rank in "01"]
        return [rank.communicate()[0].splitlines() for rank in ranks]

    with mr.open(tmp_path / "whole/run/replay.zarr") as buffer:
        rng = np.random.default_rng(0)
        buffer.task("replay").extend(
            obs=rng.random((32 * 2 * 7 + 5, 3), np.float32),
            actions=rng.random((32 * 2 * 7 + 5, 1), np.float32),
        )
    shutil.copytree(tmp_path / "whole", tmp_path / "killed")
    whole, before, after = (
        run(tmp_path / "whole", -1),
        run(tmp_path / "killed", 11),
        run(tmp_path / "killed", -1),
    )
    for epoch in range(3):
        ids = " ".join(line for lines in whole for line in lines[7 * epoch : 7 * epoch + 7]).split()
        assert len(set(ids)) == len(ids) == 32 * 2 * 7
    assert len(set(whole[0])) == 21
    assert (before, after) == ([lines[:11] for lines in whole], [lines[10:] for lines in whole])
    weights = [torch.load(tmp_path / name / "run/checkpoint.pt")["model"] for name in ("whole", "killed")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.slow
def test_a_seeded_epoch_is_the_same_with_any_workers(task, workers):
    def dataset():
        source = mr.Mix({task.select(np.arange(500)): 1, task.select(np.arange(500, 1000)): 2})
        return ReplayDataset(source, 7, pick=mr.Shuffled(5, 1, 2), length=8)

    plain = dataset()
    epochs = [ids_of(plain) for _ in range(3)]
    options = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    loader = DataLoader(resumed := dataset(), None, num_workers=workers, **options)
    assert ids_of(loader) == epochs[0] != epochs[1]
    resumed.set_epoch(1, done=4)
    assert (ids_of(loader), ids_of(loader)) == (epochs[1][4:], epochs[2])
    copy = pickle.loads(pickle.dumps(dataset()))
    next(iter(copy))  # A look at one batch counts as an epoch for all workers.
    loader = DataLoader(copy, None, num_workers=workers, **options | {"persistent_workers": False})
    assert [ids_of(loader), ids_of(loader)] == epochs[1:]
    with pytest.raises(ValueError, match="seeded"):
        ReplayDataset(task, 7).set_epoch(1)


def forked(dataset, workers, **options):
    return DataLoader(dataset, None, num_workers=workers, multiprocessing_context="fork", **options)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_share_one_pass_in_each_epoch(task, persistent):
    dataset = ReplayDataset(task, 50, pick=mr.Shuffled(), length=20)
    loader = forked(dataset, 2, persistent_workers=persistent)
    first, second = ids_of(loader), ids_of(loader)
    assert sorted(itertools.chain(*first)) == sorted(itertools.chain(*second)) == list(range(1000))
    assert first != second


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("change", ["evict", "discard"])
def test_no_step_comes_twice_while_steps_go(buffer, seed, change):
    task = buffer.task("ring", capacity=2000)
    task.extend(numbered(0, 2000) | {"terminals": np.arange(2000) % 20 == 19})
    ids = []
    for number, batch in enumerate(forked(ReplayDataset(task, 50, pick=mr.Shuffled(seed), length=24), 3)):
        ids += batch["ids"].tolist()
        if change == "evict":
            task.extend(numbered(task.stop, task.stop + 20) | {"terminals": np.arange(20) == 19})
        else:
            task.discard(20 * number)
    assert len(set(ids)) == len(ids) == 1200


def test_two_loaders_of_one_dataset_have_a_pass_each(task):
    dataset = ReplayDataset(task, 100, pick=mr.Shuffled(), length=10)
    for batches in zip(*zip(forked(dataset, 2), forked(dataset, 2), strict=True), strict=True):
        assert sorted(itertools.chain(*ids_of(batches))) == list(range(1000))


def test_the_default_device_does_not_move_a_batch(task):
    with torch.device("meta"):
        batches = [to_tensors(task.sample(4)), *ReplayDataset(task, 4, pick=mr.Shuffled(0), length=1)]
    assert {tensor.device.type for batch in batches for tensor in batch.values()} == {"cpu"}


@pytest.mark.parametrize("pick", [None, mr.Shuffled()], ids=repr)
def test_workers_follow_a_rewind(buffer, path, pick):
    dataset = ReplayDataset(with_a_future(buffer), 10, pick=pick)
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork", persistent_workers=True)
    batches = iter(loader)
    assert max(next(batches)["obs"].max() for _ in range(3)) >= ABANDONED
    rewind_elsewhere(path)
    after_those_queued = itertools.islice(batches, 4, 24)
    assert max(assert_not_abandoned(batch).max() for batch in after_those_queued) >= 100
    ids = np.concatenate([assert_not_abandoned(batch) for batch in itertools.islice(loader, 15)])
    assert pick is None or sorted(ids) == list(range(150))
