"""A TorchRL buffer's saved state names a checkpoint, and loading it rewinds to that."""

import json
import pickle
import shutil

import numpy as np
import pytest

import mmreplay as mr
from tests.integrations.stored import unpack_release_2
from tests.integrations.test_torchrl import steps, torch
from tests.sharding.checkpoint_cases import write, xs
from tests.sharding.local_cluster import open_sharded

# isort: split
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl import checkpoint, collectors, data, envs, objectives, trainers

from mmreplay.integrations.torch import OnDevice
from mmreplay.integrations.torchrl import replay_buffer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def filled(task, count=20, **options):
    replay = replay_buffer(task, 4, **options)
    replay.extend(steps(0, count))
    return replay


def draws(replay, count=3):
    return [replay.sample()["observation"].ravel().tolist() for _ in range(count)]


def through_a_file(state, tmp_path):
    torch.save(state, tmp_path / "state.pt")
    return torch.load(tmp_path / "state.pt", weights_only=True)


OPTIONS = {
    "priorities": lambda: {"pick": mr.Prioritized()},
    "pass": lambda: {"pick": mr.Shuffled()},
    "sampler": lambda: {"sampler": data.SamplerWithoutReplacement()},
    "windows": lambda: {"view": mr.Sequence(7)},
}


@pytest.mark.parametrize(
    ("kind", "is_dump"), [("priorities", False), ("pass", True), ("sampler", False), ("windows", True)]
)
def test_a_run_goes_on_exactly_here_and_on_a_new_machine(path, tmp_path, kind, is_dump):
    def start(seed):
        buffer = mr.open(path, seed=seed)
        task = buffer.task("a", capacity=30)
        return buffer, replay_buffer(task, 4, backup=tmp_path / "backup", **OPTIONS[kind]())

    def go_on(replay):
        seen = draws(replay)
        replay.extend(steps(25, 15, td_error=torch.ones(15)))  # This continues an open episode, and evicts.
        batch = replay.sample()
        batch["td_error"] = batch["observation"] * 100
        replay.update_tensordict_priority(batch)
        return seen + draws(replay, 20), replay.write_count

    def load(replay):
        replay.loads(tmp_path / "dump") if is_dump else replay.load_state_dict(state)
        return replay

    buffer, replay = start(seed=0)
    replay.extend(steps(0, 25, td_error=torch.arange(25.0))), replay.sample()
    state = replay.dumps(tmp_path / "dump") if is_dump else through_a_file(replay.state_dict(), tmp_path)
    wanted = go_on(replay)
    assert go_on(load(replay)) == wanted
    buffer.close()
    shutil.rmtree(path)
    buffer, replay = start(seed=1)
    assert go_on(load(replay)) == wanted
    buffer.close()


def test_siblings_keep_their_states_and_load_in_any_order(path):
    with mr.open(path, seed=0) as buffer:
        replays = [filled(buffer.task(name), 5, keep=2, pick=mr.Shuffled()) for name in "abc"]
        rounds = []
        for _ in range(3):
            states = [replay.state_dict() for replay in replays]
            rounds.append((states, [draws(replay) for replay in replays]))
            for replay in replays:
                replay.extend(steps(len(replay), 5))
        for number, order in [(1, [2, 1, 0]), (2, [0, 1, 2])]:
            states, wanted = rounds[number]
            for i in order:
                replays[i].load_state_dict(states[i])
            assert [len(replay) for replay in replays] == [5 + 5 * number] * 3
            assert [draws(replay) for replay in replays] == wanted
        with pytest.raises(mr.errors.NotFoundError):
            replays[2].load_state_dict(rounds[0][0][2])


def test_siblings_that_were_saved_apart_are_reported(buffer):
    demos, online = filled(buffer.task("demos")), filled(buffer.task("online"), 5)
    early = demos.state_dict()
    online.extend(steps(5, 5))
    late = online.state_dict()
    demos.load_state_dict(early), online.load_state_dict(late)
    assert len(online) == 10
    online.load_state_dict(late)
    with pytest.warns(mr.errors.DataWarning, match="'online' was loaded at step 10.*to step 5"):
        demos.load_state_dict(early)


def test_an_ensemble_is_saved_and_loaded(buffer, tmp_path):
    members = [filled(buffer.task(name), keep=2) for name in "abc"]
    ensemble = data.ReplayBufferEnsemble(*members, batch_size=6, sample_from_all=True)
    ensemble.dumps(tmp_path / "dump")
    wanted = draws(ensemble)
    members[1].extend(steps(20, 5))
    state = ensemble.state_dict()
    ensemble.loads(tmp_path / "dump")
    assert len(members[1]) == 20 and draws(ensemble) == wanted
    ensemble.load_state_dict(state)
    assert len(members[1]) == 25


def test_a_pruned_state_says_how_to_go_on(buffer):
    replay = filled(task := buffer.task("a"), keep=2)
    old = replay.state_dict()
    replay.extend(steps(20, 5)), replay.state_dict(), replay.state_dict()
    with pytest.raises(mr.errors.NotFoundError, match=r"was pruned.*keep=2.*rewind=False"):
        replay.load_state_dict(old)
    replay_buffer(task, rewind=False).load_state_dict(old)
    assert len(task) == 25
    with pytest.raises(ValueError, match="made after 20 steps"):
        replay_buffer(buffer.task("empty"), rewind=False).load_state_dict(old)


def test_with_keep_0_no_checkpoint_is_taken(buffer):
    replay = pickle.loads(pickle.dumps(filled(buffer.task("a"), keep=0)))
    state = replay.state_dict()
    replay.extend(steps(20, 5)), replay.load_state_dict(state)
    assert len(replay) == 25 and buffer.checkpoints() == []


def test_options_that_cannot_work_are_refused(buffer, tmp_path):
    task = buffer.task("a")
    with mr.open(tmp_path / "other") as other, mr.open(buffer.path, "r") as reader:
        for source, options, message in [
            (task, {"keep": 1}, "at least 2"),
            (task, {"storage_options": {}}, "pass backup="),
            (task, {"keep": 0, "backup": tmp_path}, "those of 0"),
            (reader["a"], {"backup": tmp_path}, "those of 0"),
            (mr.Mix({task: 1, other.task("a"): 1}), {"backup": tmp_path}, "those of 2"),
        ]:
            with pytest.raises(mr.errors.ArgumentError, match=message):
                replay_buffer(source, **options)


@pytest.mark.parametrize("kind", ["selection", "device"])
def test_other_sources_of_a_task_are_rewound(buffer, kind):
    writer = filled(task := buffer.task("a"))
    source = task.select(episodes=True) if kind == "selection" else OnDevice(task, "cpu", resident=True)
    replay = replay_buffer(source, 30)
    state, wanted = replay.state_dict(), draws(replay)
    writer.extend(steps(100, 20)), draws(replay)
    replay.load_state_dict(state)
    assert draws(replay) == wanted
    writer.extend(steps(200, 20))
    seen = np.ravel(draws(replay))
    assert (seen >= 200).any() and not ((seen >= 100) & (seen < 200)).any()


def test_all_buffers_of_a_mix_are_rewound_or_none(buffer, tmp_path):
    with mr.open(tmp_path / "demos") as demos:
        filled(demos.task("a"))
    with mr.open(tmp_path / "demos", "r") as demos, mr.open(tmp_path / "second") as second:
        writers = [filled(each.task("a")) for each in (buffer, second)]
        replay = replay_buffer(mr.Mix({each["a"]: 1 for each in (demos, buffer, second)}), 9)
        state, wanted = replay.state_dict(), draws(replay)
        for writer in writers:
            writer.extend(steps(20, 5))
        replay.load_state_dict(state)
        assert len(replay) == 60 and draws(replay) == wanted
        writers[0].extend(steps(20, 5))
        second.checkpoint(keep=1)
        with pytest.raises(mr.errors.NotFoundError, match="rewind=False"):
            replay.load_state_dict(state)
        assert len(replay) == 65


def test_a_reader_saves_its_draws_and_is_never_rewound(buffer, tmp_path):
    def reader():
        return replay_buffer(mr.open(buffer.path, "r")["a"], 8, pick=mr.Shuffled())

    writer = filled(buffer.task("a"))
    first, second = reader(), reader()
    first.sample()
    second.load_state_dict(through_a_file(first.state_dict(), tmp_path))
    assert draws(second, 6) == draws(first, 6) and buffer.checkpoints() == []

    state = writer.state_dict()
    second.load_state_dict(state)
    writer.extend(steps(20, 5))
    with pytest.raises(mr.errors.ReadOnlyError, match="rewind=False"):
        second.load_state_dict(state)


def test_groups_of_agents_outlast_a_rewind_to_the_empty_task(buffer):
    replay = replay_buffer(buffer.task("a"), 4)
    state = replay.state_dict()
    for _ in range(2):
        replay.extend(steps(0, 5, agents=TensorDict({"x": torch.zeros(5, 3, 1)}, [5, 3])))
        assert replay.sample()["agents"].batch_size == (4, 3)
        replay.load_state_dict(state)
        assert len(replay) == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_dump", [False, True])
@pytest.mark.parametrize("name", ["bridges", "torchrl-pass"])
def test_a_state_of_release_2_loads_and_rewinds_nothing(tmp_path, name, is_dump):
    def load(replay):
        replay.loads(stored / "dump") if is_dump else replay.load_state_dict(torch.load(stored / "state.pt"))

    stored = unpack_release_2(tmp_path, name)
    with mr.open(stored / "torchrl.zarr") as buffer:
        load(replay := replay_buffer(buffer["a"], sampler=data.SamplerWithoutReplacement()))
        rest = [id for _ in range(3) for id in replay.sample()["index"].tolist()]
        if name == "torchrl-pass":
            assert rest == json.loads((stored / "rest.json").read_text())
        replay.extend(TensorDict({"observation": torch.zeros(2, 1)}, [2])), load(replay)
        assert len(replay) == 22
        with pytest.raises(ValueError, match="made after 20 steps"):
            load(replay_buffer(buffer.task("empty")))


@pytest.mark.parametrize("is_selection", [False, True])
def test_a_state_rewinds_all_shards(tmp_path, is_selection):
    def on(task):
        source = task.select(episodes=True) if is_selection else task
        return replay_buffer(source, 5, pick=mr.Shuffled(), backup=tmp_path / "backup")

    def draws(replay):
        return [replay.sample()["x"].tolist() for _ in range(4)]

    with open_sharded(tmp_path / "run", 2, seed=0) as buffer:
        replay = on(task := write(buffer.task("a"), 0))
        replay.sample()
        state, wanted = replay.state_dict(), draws(replay)
        write(task, 100)
        replay.load_state_dict(state)
        assert xs(task) == list(range(6)) and draws(replay) == wanted
    shutil.rmtree(tmp_path / "run")
    with open_sharded(tmp_path / "run", 2, seed=1) as buffer:
        replay = on(task := buffer.task("a"))
        replay.load_state_dict(state)
        assert xs(task) == list(range(6)) and draws(replay) == wanted


class Regression(objectives.LossModule):
    def __init__(self):
        super().__init__()
        self.policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])

    def forward(self, batch):
        return TensorDict({"loss": self.policy(batch)["action"].square().mean()})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["torch", "memmap", "checkpoint"])
def test_a_trainer_comes_back_with_its_buffer(buffer, tmp_path, monkeypatch, backend):
    def make_trainer():
        loss, replay = Regression(), replay_buffer(buffer.task("a"), 4, keep=2)
        trainer = trainers.Trainer(
            collector=collectors.Collector(
                envs.GymEnv("Pendulum-v1"), loss.policy, frames_per_batch=10, total_frames=20
            ),
            total_frames=20,
            frame_skip=1,
            optim_steps_per_batch=1,
            loss_module=loss,
            optimizer=torch.optim.SGD(loss.parameters(), 0.01),
            progress_bar=False,
            save_trainer_file=tmp_path / "trainer",
            checkpoint=checkpoint.Checkpoint() if backend == "checkpoint" else None,
        )
        trainers.ReplayBufferTrainer(replay).register(trainer)
        return trainer, replay

    monkeypatch.setenv("CKPT_BACKEND", "memmap" if backend == "memmap" else "torch")
    trainer, replay = make_trainer()
    trainer.train()
    assert len(buffer.checkpoints()) == 1
    wanted = draws(replay)
    replay.extend(replay[:5].exclude("index"))
    trainer, replay = make_trainer()
    trainer.load_from_file(tmp_path / "trainer")
    assert (trainer.collected_frames, len(replay)) == (20, 20) and draws(replay) == wanted
