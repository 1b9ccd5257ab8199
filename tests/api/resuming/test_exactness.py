"""A run that keeps going back to its checkpoints draws the same batches as one that never takes any."""

import pickle
import shutil
import zlib
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

import mmreplay as mr
from mmreplay._util.trees import flatten_batch
from tests.fields import test_kinds as kinds
from tests.helpers import assert_same, extra
from tests.sampling import test_conformance as sampling

pytestmark = pytest.mark.usefixtures("tiny_chunks")

PICKS = {
    "default": lambda: None,
    "recent": lambda: mr.Recent(30),
    "prioritized": mr.Prioritized,
    "shuffled": mr.Shuffled,
}
VIEWS = tuple(view for view in sampling.VIEWS if type(view).__name__ in mr.__all__)
ROUNDS, STEPS_A_ROUND, FIRST_DRAW, CAPACITY = 11, 5, 3, 40
SAVE_AT, SEND_AT = (0, 4, 8), 4
# By round, what happens when the run first gets there. Its last checkpoint is always some rounds old.
INTERRUPTIONS = {2: "reopen", 6: "rewind", 7: "new machine", 10: "rewind, save and reopen"}


@dataclass(frozen=True)
class Program:
    """The ways in which a user may write a run."""

    pick: str = "prioritized"
    views: tuple = (mr.NStep(3, 0.5), mr.Sequence(4, cross_episodes=True), mr.Episode())
    writer: str = "vector"
    has_next_obs: bool = True
    continue_episodes: bool | None = None
    saves_pick_by: str = "picks"
    extra_fields: tuple = ()
    prefetches: bool = False


@dataclass
class State:
    """What the program saves itself. `checksums` stands for its model: all that it writes depends on it."""

    round: int = 0
    positions: np.ndarray = field(default_factory=lambda: np.zeros(2))
    checksums: list = field(default_factory=lambda: [0])
    last_ids: list | None = None
    pick: object = None


class Run:
    """One process's objects, and the training loop."""

    def __init__(self, folder, program):
        self.folder, self.program = folder, program
        self.open()

    def open(self):
        self.buffer = mr.open(self.folder / "local", seed=0)
        self.state, self.pick, self.task = State(), PICKS[self.program.pick](), None

    def attach(self):
        program, extras = self.program, dict(zip("abcdefghij", self.program.extra_fields, strict=False))
        goals = {"achieved_goal": mr.Field((), "float64"), "desired_goal": mr.Field((), "float64")}
        fields = {
            "obs": goals,
            **({"next_obs": goals} if program.has_next_obs else {}),
            "rewards": mr.Field((), "float32"),
            "terminals": mr.Field((), "bool"),
            "score": mr.Field((), "float32", default=1, mutable=True),
        }
        self.task = self.buffer.task("steps", capacity=CAPACITY, fields=fields | extras)
        self.task.prioritize(0.7)
        self.selection, self.extras = self.task.select("rewards > 0.1"), extras
        if program.prefetches:
            self.batches = self.task.batches(5, view=mr.NStep(2, 0.5), pick=self.pick)
        if program.writer == "task":
            self.writers = [self.task]
        elif program.writer == "two":
            self.writers = [self.task.writer(), self.task.writer()]
        else:
            self.writers = [self.task.writer(2, after=self.state.last_ids)]

    def picks(self):
        return {"train": self.pick} if self.pick and self.program.saves_pick_by == "picks" else None

    def state_to_save(self):
        last_ids = self.writers[0].last_ids if self.program.writer == "after" else None
        pick = self.pick if self.program.saves_pick_by == "pickle" else None
        return pickle.dumps(replace(self.state, last_ids=last_ids, pick=pick))

    def load(self, file):
        self.state = pickle.loads(file.read_bytes())
        self.pick = self.state.pick or self.pick
        if self.task is None or self.program.writer == "after":
            self.attach()

    def save(self, state=None):
        files = {"state": state or self.state_to_save()}
        backup = self.folder / "backup" if self.state.round == SEND_AT else None
        self.buffer.checkpoint(files, backup=backup, picks=self.picks())

    def rewind(self):
        return self.buffer.rewind(
            backup=self.folder / "backup",
            picks=self.picks(),
            continue_episodes=self.program.continue_episodes,
        ).files["state"]

    def interrupt(self, how):
        if how == "rewind, save and reopen":  # The checkpoint is taken before any writer has been made.
            self.buffer.close()
            self.open()
            file = self.rewind()
            self.save(file.read_bytes())
        if how != "rewind":
            self.buffer.close()
            if how == "new machine":
                shutil.rmtree(self.folder / "local")
            self.open()
        self.load(self.rewind())

    def step_of(self, env, rng):
        position, is_last = self.state.positions[env], rng.random() < 0.2 or self.state.positions[env] > 2.5
        following = position + rng.random()
        self.state.positions[env] = 0 if is_last else following
        step = {"obs": {"achieved_goal": position, "desired_goal": 3}, "rewards": rng.random()}
        if self.program.has_next_obs:
            step["next_obs"] = {"achieved_goal": following, "desired_goal": 3}
        number = rng.integers(100)
        extras = {name: kinds.unpadded(each, number, number + 1)[0] for name, each in self.extras.items()}
        return step | extras | {"terminals": is_last}

    def write(self, rng):
        for _ in range(STEPS_A_ROUND):
            if self.program.writer in ("task", "two"):
                for env, writer in enumerate(self.writers):
                    writer.add(self.step_of(env, rng))
            else:
                self.writers[0].add(stacked(self.step_of(0, rng), self.step_of(1, rng)))

    def draw(self, source, view, rng):
        if self.program.pick == "prioritized" and view == mr.Sequence(4, pad=(2, 1), mask=True):
            return  # Several of its windows would share one priority, so it is refused.
        batch = source.sample(5, view=view, pick=self.pick)
        self.state.checksums.append(checksum(batch))
        ids = batch["ids"].reshape(5, -1).max(axis=1)
        self.task.update_priorities(ids, rng.random(5) + 0.1)
        self.task.update(ids, score=rng.random(5) + 0.1)

    def train_one_round(self):
        rng = np.random.default_rng([self.state.round, *self.state.checksums])
        self.write(rng)
        if self.state.round >= FIRST_DRAW:
            for view in self.program.views:
                self.draw(self.task, view, rng)
            self.draw(self.selection, None, rng)
            self.draw(self.buffer, None, rng)
            if self.program.prefetches:
                self.state.checksums += [checksum(next(self.batches)) for _ in range(3)]
            self.task.label(self.task.stop - 1, round=self.state.round)
        self.state.round += 1

    def finish(self):
        """Train to the end, and return all that the run has drawn and stored."""
        while self.state.round < ROUNDS:
            self.train_one_round()
        with self.buffer:
            steps = self.task.read()
            assert self.task.start > 0 and self.buffer.verify() == []
            return {
                "batches": np.array(self.state.checksums),
                "steps": steps,
                "priorities": self.task.priorities(steps["ids"]),
                "episodes": self.task.episodes(),
            }


def stacked(one, other):
    if isinstance(one, dict):
        return {name: stacked(one[name], other[name]) for name in one}
    return [one, other]


def checksum(batch):
    return zlib.crc32(repr([(path, array.tolist()) for path, array in flatten_batch(batch).items()]).encode())


def undisturbed(folder, program):
    run = Run(folder / "undisturbed", program)
    run.attach()
    return run.finish()


def interrupted(folder, program):
    run = Run(folder / "interrupted", program)
    run.attach()
    saves, interruptions = set(SAVE_AT), dict(INTERRUPTIONS)
    while interruptions:
        if run.state.round in saves:
            saves.remove(run.state.round)
            run.save()
        run.train_one_round()
        if how := interruptions.pop(run.state.round, None):
            run.interrupt(how)
    return run.finish()


def assert_exact(folder, program):
    assert_same(interrupted(folder, program), undisturbed(folder, program))


@pytest.mark.parametrize("pick", PICKS)
def test_every_pick_with_every_view(tmp_path, pick):
    assert_exact(tmp_path, Program(pick, views=VIEWS))


def test_every_kind_of_field(tmp_path):
    extra("imagecodecs")
    assert_exact(tmp_path, Program(writer="task", extra_fields=tuple(kinds.FIELDS)))


@pytest.mark.parametrize("pick", ["prioritized", "shuffled"])
def test_an_iterator_that_draws_ahead(tmp_path, pick):
    assert_exact(tmp_path, Program(pick, views=(), prefetches=True))


@pytest.mark.parametrize(
    "program",
    [
        Program(writer="task"),
        Program(writer="task", has_next_obs=False, continue_episodes=True),
        Program(writer="two", has_next_obs=False, continue_episodes=True),
        Program(writer="after", has_next_obs=False),
        Program("shuffled", writer="after", saves_pick_by="pickle"),
    ],
    ids=["task.add", "task.add without next_obs", "two writers", "after=", "after= and a pickled Shuffled"],
)
def test_every_way_to_write_and_to_save(tmp_path, program):
    assert_exact(tmp_path, program)


@pytest.mark.parametrize(
    "program",
    [Program(writer="task", has_next_obs=False), Program("shuffled", saves_pick_by="nothing")],
    ids=["the episodes are cut", "the pass is not saved"],
)
def test_a_run_that_leaves_something_out_differs(tmp_path, program):
    found, expected = interrupted(tmp_path, program), undisturbed(tmp_path, program)
    assert found["batches"].tolist() != expected["batches"].tolist()


@pytest.mark.parametrize("way", ["snapshot", "backup"])
def test_a_restored_copy_goes_on_as_exactly(tmp_path, way):
    program = Program("shuffled", writer="after", saves_pick_by="pickle")
    run = Run(tmp_path, program)
    run.attach()
    while run.state.round < ROUNDS // 2:
        run.train_one_round()
    getattr(run.buffer, way)(tmp_path / "copy")
    (tmp_path / "state").write_bytes(run.state_to_save())
    run.finish()
    run.buffer = mr.restore(tmp_path / "copy", tmp_path / "local", replace=True)
    run.load(tmp_path / "state")
    assert_same(run.finish(), undisturbed(tmp_path, program))
