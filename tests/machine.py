"""A state machine that writes to a task and to the list-based model, and compares the two."""

import shutil
import tempfile
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import zarr
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
)

import mmreplay as mr
from mmreplay._util.trees import flatten, nest
from tests.helpers import assert_same
from tests.model import Model, is_terminal
from tests.sampling.expected import rows_of, stacked

WIDE = 40
FIELDS = {
    "obs": {"state": mr.Field(3, "float32"), "image": mr.Field((2, 2), "uint8")},
    "actions": mr.Field((), "int64"),
    "rewards": mr.Field((), "float32", mutable=True),
    "memory": mr.Field(WIDE, "int64", mutable=True),
    "next_obs": {"state": mr.Field(3, "float32")},
    "terminals": mr.Field((), "bool"),
    "truncations": mr.Field((), "bool"),
}
ENVS, KEEP = 3, 3

capacities = st.none() | st.integers(1, 60)
endings = st.sampled_from([None] * 7 + ["terminals", "truncations", "jump"])
stream_numbers = st.integers(0, 2)
handles = st.integers(0, 1)
continuings = st.sampled_from([True, None, False])
masks = st.lists(st.booleans(), min_size=ENVS, max_size=ENVS)
CREATION = {
    "capacity": capacities,
    "ends": st.sampled_from([None, "all"]),
    "jumps": st.sampled_from(["cut", "allow"]),
}


def is_undo(id):
    return id.endswith("-undo")


def kept(ids, spared):
    """Return `spared`, and the ids with fewer than `KEEP` later ones. An undo displaces only undos."""

    def count_later(id):
        return sum(each > id and (is_undo(id) or not is_undo(each)) for each in ids)

    return [id for id in ids if id == spared or count_later(id) < KEEP]


class WritingMachine(RuleBasedStateMachine):
    """Two handles write one task, through three single streams and a vector of three.

    `places` has each handle's streams by the kind of writer, which is how a rewind hands them out. The second
    handle never writes through its task, and the first has no vector, so it only keeps such a place for
    later.
    """

    fields = FIELDS
    extra = mr.Field(2, "int32", default=7, mutable=True)
    has_agents = False

    def __init__(self):
        super().__init__()
        self.directory = tempfile.mkdtemp()
        self.path = f"{self.directory}/replay.zarr"
        self.buffers = []
        self.made = 0
        self.backup = f"{self.directory}/backup"
        self.saved, self.local, self.remote = (
            {},
            [],
            [],
        )  # Each id's moment, and the ids in each place.

    @initialize(**CREATION)
    def create(self, capacity, ends, jumps):
        self.model = Model(capacity, jumps == "cut")
        # After a rewind, a task cannot tell whether some agents were done, and those may jump.
        self.checks_resumed_episodes = jumps == "cut" and ends is None and not self.has_agents
        with mr.open(self.path, "x") as buffer:
            buffer.task("task", capacity=capacity, fields=self.fields, ends=ends, jumps=jumps)
        self.attach()

    def attach(self):
        self.buffers = [mr.open(self.path, mode, seed=0) for mode in ("a", "r+", "r")]
        self.task, other, self.reader = (buffer["task"] for buffer in self.buffers)
        self.writers = [self.task, self.task.writer(), other.writer()]
        self.vector = other.writer(ENVS)
        self.rewound_to = {}  # By handle, until its next checkpoint.
        self.begin_streams()

    def begin_streams(self):
        self.model.cut_streams()
        sizes = {"task": 1, "single": 1, "vector": ENVS}
        self.places = [
            {kind: [self.model.stream() for _ in range(size)] for kind, size in sizes.items()}
            for _ in range(2)
        ]

    @property
    def streams(self):
        return self.places[0]["task"] + self.places[0]["single"] + self.places[1]["single"]

    @property
    def vector_streams(self):
        return self.places[1]["vector"]

    def teardown(self):
        for buffer in self.buffers:
            buffer.close()
        shutil.rmtree(self.directory)

    def step(self, ending, stream):
        self.made += 1
        n = self.made
        if ending == "jump" and stream.open_episode and stream.open_episode.ids[-1] < self.model.start:
            ending = None  # A task need not notice a jump from a step that it has evicted.
        place, stream.place = -n if ending == "jump" else stream.place, n
        return {
            "obs": {"state": [place, place + 1, place % 3], "image": np.full((2, 2), n % 256, np.uint8)},
            "next_obs": {"state": [n, n + 1, n % 3]},
            "actions": n,
            "rewards": float(n % 7),
            "memory": np.full(WIDE, n),
            "terminals": ending == "terminals",
            "truncations": ending == "truncations",
            **({"extra": [n, n]} if "extra" in self.fields else {}),
        }

    @rule(stream=stream_numbers, ending=endings)
    def add(self, stream, ending):
        step = self.step(ending, self.streams[stream])
        assert self.writers[stream].add(step) == self.model.add(self.streams[stream], step)

    @rule(stream=stream_numbers, some=st.lists(endings, max_size=25))
    def extend(self, stream, some):
        steps = [self.step(ending, self.streams[stream]) for ending in some]
        ids = self.writers[stream].extend(stacked(steps, self.fields))
        assert ids.tolist() == [self.model.add(self.streams[stream], step) for step in steps]

    @rule(some=st.lists(endings, min_size=ENVS, max_size=ENVS), where=st.none() | masks)
    def add_vector(self, some, where):
        streams = zip(self.vector_streams, where or [True] * ENVS, strict=True)
        steps = list(
            map(self.step, some, [stream if chosen else replace(stream) for stream, chosen in streams])
        )
        ids = self.vector.add(stacked(steps, self.fields), where=where)
        stored = zip(self.vector_streams, steps, where or [True] * ENVS, strict=True)
        assert ids.tolist() == [
            self.model.add(stream, step) if chosen else -1 for stream, step, chosen in stored
        ]

    @rule(some=st.lists(st.lists(endings, min_size=ENVS, max_size=ENVS), min_size=1, max_size=6))
    def extend_vector(self, some):
        pairs = [
            (stream, self.step(ending, stream))
            for row in some
            for stream, ending in zip(self.vector_streams, row, strict=True)
        ]
        flat = flatten(stacked([step for _, step in pairs], self.fields))
        ids = self.vector.extend(nest((p, a.reshape(len(some), ENVS, *a.shape[1:])) for p, a in flat.items()))
        assert ids.ravel().tolist() == [self.model.add(stream, step) for stream, step in pairs]

    @rule(stream=stream_numbers)
    def refused_step(self, stream):
        with pytest.raises(mr.errors.ArgumentError):
            self.writers[stream].add({**self.step(None, replace(self.streams[stream])), "actions": 0.5})

    @rule(stream=stream_numbers)
    def end_episode(self, stream):
        self.writers[stream].end_episode()
        self.model.end_episode(self.streams[stream])

    @rule(where=masks)
    def end_vector_episodes(self, where):
        self.vector.end_episode(where)
        for stream in np.compress(where, self.vector_streams):
            self.model.end_episode(stream)

    @rule()
    def replace_writer(self):
        self.writers[1].close()
        self.streams[1].alive = False
        self.writers[1], self.places[0]["single"] = self.task.writer(), [self.model.stream()]

    @rule(capacity=capacities)
    def resize(self, capacity):
        self.task.resize(capacity)
        self.model.resize(capacity)

    @rule(really=st.sampled_from([True, False, False]))
    def clear(self, really):
        if really:
            self.task.clear()
            self.model.clear()

    @rule(data=st.data(), handle=handles)
    def update(self, data, handle):
        """Updates some of the mutable fields. Of an id that is given twice, the last row counts."""
        ids = data.draw(st.lists(st.integers(-1, self.model.stop - 1), max_size=5))
        mutable = [path[0] for path, field in flatten(self.fields).items() if field.mutable]
        names = data.draw(st.lists(st.sampled_from(mutable), min_size=1, unique=True))
        self.made += 1
        values = {}
        for name in names:
            shape = (len(ids), *self.fields[name].shape)
            values[name] = (self.made + np.arange(np.prod(shape)).reshape(shape)) % 5
        self.buffers[handle]["task"].update(ids, values)
        for row, id in enumerate(ids):
            if id >= 0:
                self.model.steps[id] |= {name: rows[row].tolist() for name, rows in values.items()}

    @rule(with_values=st.booleans())
    def add_or_drop_a_field(self, with_values):
        if "extra" in self.fields:
            self.task.drop_field("extra")
            self.fields = {name: field for name, field in self.fields.items() if name != "extra"}
            return
        for id, step in enumerate(self.model.steps):
            step["extra"] = [id, -id] if with_values else [7, 7]
        values = [step["extra"] for step in self.model.steps[self.model.start :]] if with_values else None
        self.fields = {**self.fields, "extra": self.extra}
        self.task.add_field("extra", self.fields["extra"], values)

    @rule(data=st.data())
    def prioritize(self, data):
        self.task.prioritize(alpha=1)
        stored = self.model.stored_ids()
        if stored:
            chosen = data.draw(st.sets(st.sampled_from(stored), min_size=1, max_size=3))
            self.task.update_priorities(stored, [id in chosen for id in stored])
            for task in (self.task, self.reader):
                assert set(task.sample(100, pick=mr.Prioritized())["ids"]) == chosen

    @rule()
    def flush(self):
        self.buffers[0].flush()
        group = zarr.open_group(self.path, mode="r", use_consolidated=False)["task"]
        assert group.attrs["cursor"] == {"start": self.model.start, "stop": self.model.stop}
        ids = self.model.stored_ids()
        assert_same(group["actions"][:][ids], self.rows(ids)["actions"])
        assert self.buffers[2].verify() == []

    @rule(copy=st.booleans())
    def reopen(self, copy):
        if copy:
            shutil.copytree(self.path, moved := tempfile.mkdtemp(dir=self.directory), dirs_exist_ok=True)
            self.path = moved
        for buffer in self.buffers:
            buffer.close()
        self.attach()

    def moment(self, handle):
        ids = self.model.stored_ids()
        priorities = None if self.task.alpha is None else self.task.priorities(ids).tolist()
        return *deepcopy((self.model, self.places[handle])), self.fields, priorities

    @rule(handle=handles, is_sent=st.booleans())
    def checkpoint(self, handle, is_sent):
        taken = self.buffers[handle].checkpoint(keep=KEEP, backup=self.backup if is_sent else None)
        assert taken.stop == {"task": self.model.stop}
        self.saved[taken.id] = self.moment(handle)
        spared = self.rewound_to.pop(handle, None)
        self.local = kept([*self.local, taken.id], spared)
        self.remote = kept([*self.remote, taken.id], spared) if is_sent else self.remote
        assert [each.id for each in self.buffers[2].checkpoints()] == self.local

    @precondition(lambda self: self.local)
    @rule(data=st.data(), handle=handles, continues=continuings)
    def rewind(self, data, handle, continues):
        ids = sorted({*self.local, *self.remote})
        id, left = ids[data.draw(st.integers(0, len(ids) - 1))], self.moment(handle)
        self.go_back(id, handle, continues)
        undo = self.buffers[2].checkpoints()[-1]
        assert undo.is_undo and undo.stop == {"task": left[0].stop}
        self.saved[undo.id] = left
        ids = sorted({*self.local, id, undo.id})
        self.local = [each for each in ids if each in kept(ids, id) or not is_undo(each)]
        assert [each.id for each in self.buffers[2].checkpoints()] == self.local

    @precondition(lambda self: self.remote)
    @rule(data=st.data(), handle=handles, continues=continuings)
    def lose_the_disk(self, data, handle, continues):
        """All three handles have the new directory open before one of them fetches a checkpoint."""
        for buffer in self.buffers:
            buffer.close()
        shutil.rmtree(self.path)
        with mr.open(self.path, "x") as buffer:
            buffer.task("task", fields=self.fields)
        self.attach()
        self.local = [self.remote[data.draw(st.integers(0, len(self.remote) - 1))]]
        self.go_back(self.local[0], handle, continues)

    def go_back(self, id, handle, continues):
        assert self.buffers[handle].rewind(id, backup=self.backup, continue_episodes=continues).id == id
        self.model, saved_places = deepcopy(self.saved[id][:2])
        self.fields, priorities = self.saved[id][2:]
        self.rewound_to[handle] = id
        self.begin_streams()
        keeps_open_episodes = continues or self.checks_resumed_episodes
        for kind, streams in saved_places.items() if continues is not False else ():
            for env, stream in enumerate(streams):
                is_kept_for_later = (handle, kind) == (0, "vector")
                if is_kept_for_later or self.model.can_resume(stream, keeps_open_episodes):
                    self.places[handle][kind][env], stream.alive = stream, not is_kept_for_later
        # A handle takes the ids in its first call after another's rewind for ids from before it.
        assert self.buffers[1 - handle]["task"].stop == self.model.stop
        assert self.moment(handle)[3] == priorities

    @contextmanager
    def unless_most_steps_jump(self):
        """A few steps with two jumps among them may be refused."""
        try:
            yield
        except mr.errors.AmbiguityError as error:
            if "in most steps" not in str(error) or self.model.stored_jumps() < 2:
                raise

    def rows(self, ids):
        return rows_of(self.model, self.fields, ids)

    @invariant()
    def holds_the_models_steps(self):
        model = self.model
        for task in (self.task, self.reader):
            assert (task.start, task.stop, task.capacity) == (model.start, model.stop, model.capacity)
            assert_same(task.read(), self.rows(ids := model.stored_ids()))
            if ids:
                batch = task.sample(16)
                assert set(batch["ids"].tolist()) <= set(ids)
                assert_same(batch, self.rows(batch["ids"]))

    @invariant()
    def lists_the_models_episodes(self):
        with self.unless_most_steps_jump():
            self.compare_episodes(self.reader.episodes())

    def compare_episodes(self, found):
        episodes = [[self.model.steps[id] for id in ids] for ids in self.model.whole_episodes()]
        assert found["first_ids"].tolist() == [ids[0] for ids in self.model.whole_episodes()]
        assert found["lengths"].tolist() == [len(steps) for steps in episodes]
        assert found["returns"].tolist() == [sum(step["rewards"] for step in steps) for steps in episodes]
        assert found["terminated"].tolist() == [is_terminal(steps[-1]) for steps in episodes]
