"""After any sequence of calls, a task with a `keep` holds what a sort of all its offers gives."""

import itertools
import re
import shutil
import signal
import tempfile
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import mmreplay as mr
from mmreplay._api import offering
from mmreplay._engine.live import ranking
from mmreplay._schema.scores import random_scores
from tests.engine.editing.secrets import all_bytes
from tests.helpers import die, finish, start

FIELDS = {
    "number": mr.Field((), "int64"),
    "text": mr.Field((), str),
    "rewards": mr.Field((), "float32"),
    "terminals": mr.Field((), "bool"),
}
KEEPS = [
    mr.Best("returns"),
    mr.Reservoir(),
    mr.Best("rewards", lowest=True),
    mr.Best("lengths"),
    mr.Best("rewards", unit="step"),
    mr.Reservoir(unit="step"),
]
LONGEST, ENVS, TEXT_BYTES = 4, 3, 24

capacities = st.integers(LONGEST, 14)
handles = st.integers(0, 1)
moves = st.tuples(st.integers(-2, 5), st.booleans())  # A reward, and whether the step ends its episode.


@dataclass(eq=False)
class Offer:
    score: float
    steps: list
    is_discarded: bool = False
    is_erased: bool = False  # It stays only to bar the offers that come after it in the order.


class KeepModel:
    def __init__(self, keep, capacity, salt):
        self.keep, self.capacity, self.salt = keep, capacity, salt
        self.offers, self.offered = [], 0
        self.ids = {}  # By the step's number, from when it is first seen.

    def offer(self, steps):
        rewards = [step["rewards"] for step in steps]
        if isinstance(self.keep, mr.Reservoir):
            score = random_scores(self.salt, self.offered, 1)[0]
        else:
            score = {"returns": sum(rewards), "lengths": len(steps), "rewards": rewards[-1]}[self.keep.by]
            score = -score if self.keep.lowest else score
        self.offers.append(Offer(score, steps))
        self.offered += 1

    def ranked(self):
        """Return the offers that are held, oldest first, and the best of the others."""
        order = sorted(self.offers, key=lambda offer: -offer.score)
        sizes = (np.inf if offer.is_erased else len(offer.steps) for offer in order)
        count = sum(total <= self.capacity for total in itertools.accumulate(sizes))
        return sorted(order[:count], key=self.offers.index), next(iter(order[count:]), None)

    def visible(self):
        return [offer for offer in self.ranked()[0] if not offer.is_discarded]

    def erase(self, capacity, with_discarded):
        """The best offer that did not fit goes on barring worse ones. With `Best`, room for it ends that."""
        self.capacity = min(capacity, self.capacity)
        held, bar = self.ranked()
        held, self.capacity = self.visible() if with_discarded else held, capacity
        if bar and held:
            has_room = sum(len(offer.steps) for offer in [*held, bar]) <= capacity
            if isinstance(self.keep, mr.Reservoir) or not has_room:
                bar.is_erased = True
                held.append(bar)
        self.offers = [offer for offer in self.offers if offer in held]


class KeepMachine(RuleBasedStateMachine):
    """Two handles offer, through two single writers and a vector of three. A third handle reads."""

    def __init__(self):
        super().__init__()
        self.directory = tempfile.mkdtemp()
        self.path = f"{self.directory}/replay.zarr"
        self.buffers, self.saved, self.made = [], {}, 0

    @initialize(
        keep=st.sampled_from(KEEPS), capacity=capacities, seed=st.integers(0, 99), is_plain=st.booleans()
    )
    def create(self, keep, capacity, seed, is_plain):
        """With only plain fields, `add` takes a shorter way."""
        self.is_plain = is_plain
        fields = FIELDS | ({"text": mr.Field(TEXT_BYTES, "uint8")} if is_plain else {})
        with mr.open(self.path, "x", seed=seed) as buffer:
            task = buffer.task("task", capacity, keep=keep, fields=fields)
            self.model = KeepModel(keep, capacity, task._handle.log().retention.salt)
        self.attach()

    def attach(self):
        self.buffers = [mr.open(self.path, mode, seed=0) for mode in ("a", "r+", "r")]
        *self.tasks, self.reader = (buffer["task"] for buffer in self.buffers)
        self.writers, self.vector = [self.tasks[0], self.tasks[1].writer()], self.tasks[1].writer(ENVS)
        self.odd = self.reader.select(lambda steps: steps["number"] % 2 == 1)
        self.open = {stream: [] for stream in (0, 1, "killed", *(("env", env) for env in range(ENVS)))}
        self.beheaded = set()  # A rewind has taken the beginning of these streams' open episodes.

    def teardown(self):
        for buffer in self.buffers:
            buffer.close()
        shutil.rmtree(self.directory)

    def text(self, number, suffix=""):
        text = f"<step {number}>{suffix}"
        return np.frombuffer(text.encode().ljust(TEXT_BYTES), np.uint8) if self.is_plain else text

    def step(self, stream, move):
        """Make the stream's next step, and give it to the model."""
        self.made += 1
        ends = move[1] or len(self.open[stream]) == LONGEST - 1
        step = {
            "number": self.made,
            "text": self.text(self.made),
            "rewards": float(move[0]),
            "terminals": ends,
        }
        self.open[stream].append(dict(step))
        if ends or self.model.keep.unit == "step":
            self.end(stream)
        return step

    def end(self, stream):
        if self.open[stream] and stream not in self.beheaded:
            self.model.offer(self.open[stream])
        self.beheaded.discard(stream)
        self.open[stream] = []

    def check_ids(self, steps, ids):
        """A call gives an id to just those of its steps that the task holds afterwards."""
        held = {step["number"] for offer in self.model.ranked()[0] for step in offer.steps}
        for step, id in zip(steps, np.ravel(ids).tolist(), strict=True):
            assert (id >= 0) == (step["number"] in held)
            if id >= 0:
                self.model.ids[step["number"]] = id

    @rule(stream=handles, some=st.lists(moves, min_size=1, max_size=8))
    def add(self, stream, some):
        for move in some:
            step = self.step(stream, move)
            self.check_ids([step], self.writers[stream].add(step))

    @rule(stream=handles, some=st.lists(moves, min_size=1, max_size=20))
    def extend(self, stream, some):
        steps = [self.step(stream, move) for move in some]
        self.check_ids(steps, self.writers[stream].extend(columns(steps)))

    @rule(some=st.lists(st.tuples(*[moves] * ENVS), min_size=1, max_size=5))
    def extend_vector(self, some):
        steps = [self.step(("env", env), move) for row in some for env, move in enumerate(row)]
        values = {name: rows.reshape(-1, ENVS, *rows.shape[1:]) for name, rows in columns(steps).items()}
        self.check_ids(steps, self.vector.extend(values))

    @rule(stream=handles, where=st.tuples(*[st.booleans()] * ENVS))
    def end_episodes(self, stream, where):
        self.writers[stream].end_episode()
        self.vector.end_episode(list(where))
        for each in (stream, *(("env", env) for env in range(ENVS) if where[env])):
            self.end(each)

    @rule(some=st.lists(moves, min_size=1, max_size=10), is_alone=st.booleans())
    def kill_a_writer(self, some, is_alone):
        """What it has offered counts, and its open episode does not. If it is alone, a recovery follows."""
        steps, self.open["killed"] = [self.step("killed", move) for move in some], []

        def write():
            task = mr.open(self.path, sync_every=3600)["task"]
            for step in steps:
                task.add(step)
            die()

        for buffer in self.buffers[:2] if is_alone else ():
            buffer.close()
        finish(start(write), -signal.SIGKILL)
        if is_alone:
            self.compare(self.reader)
            self.reopen(copy=False)

    @rule(copy=st.booleans())
    def reopen(self, copy):
        assert self.buffers[2].verify() == []
        for buffer in self.buffers:
            buffer.close()
        if copy:
            shutil.copytree(self.path, moved := tempfile.mkdtemp(dir=self.directory), dirs_exist_ok=True)
            self.path = moved
        self.attach()

    @rule(handle=handles, capacity=capacities)
    def resize(self, handle, capacity):
        self.tasks[handle].resize(capacity)
        self.model.erase(capacity, with_discarded=False)

    @rule(really=st.sampled_from([False, False, True]))
    def clear(self, really):
        if really:
            self.tasks[0].clear()
            self.model.offers = []

    @precondition(lambda self: self.model.ranked()[0])
    @rule(data=st.data(), handle=handles, is_discarded=st.sampled_from([True, True, False]))
    def discard(self, data, handle, is_discarded):
        """A discarded offer keeps its room until it is purged."""
        offer = self.draw_offer(data)
        self.tasks[handle].label(self.model.ids[offer.steps[-1]["number"]], discarded=is_discarded)
        offer.is_discarded = is_discarded

    @precondition(lambda self: self.model.ranked()[0])
    @rule(data=st.data(), handle=handles, move=moves)
    def rewrite(self, data, handle, move):
        """The offer keeps its score."""
        step = self.draw_offer(data).steps[-1]
        step.update(new := {"rewards": float(move[0]), "text": self.text(step["number"], f" is {move[0]}")})
        assert self.tasks[handle].rewrite(self.model.ids[step["number"]], new) == 1

    def draw_offer(self, data):
        held = self.model.ranked()[0]
        return held[data.draw(st.integers(0, len(held) - 1))]

    @rule(handle=handles)
    def purge(self, handle):
        self.tasks[handle].purge()
        self.model.erase(self.model.capacity, with_discarded=True)
        content = all_bytes(f"{self.path}/task") + all_bytes(f"{self.path}/_runtime")
        held = {step["number"] for offer in self.model.visible() for step in offer.steps}
        assert set(map(int, re.findall(rb"<step (\d+)>", content))) == held

    @rule(handle=handles)
    def checkpoint(self, handle):
        self.saved[self.buffers[handle].checkpoint().id] = deepcopy(self.model)

    @precondition(lambda self: self.saved)
    @rule(data=st.data(), handle=handles)
    def rewind(self, data, handle):
        listed = self.buffers[2].checkpoints()
        id = self.buffers[handle].rewind(listed[data.draw(st.integers(0, len(listed) - 1))]).id
        self.saved[self.buffers[2].checkpoints()[-1].id], self.model = self.model, deepcopy(self.saved[id])
        self.beheaded |= {stream for stream, steps in self.open.items() if steps}
        self.open = {stream: [] for stream in self.open}

    @invariant()
    def holds_the_best_offers(self):
        for task in (*self.tasks, self.reader):
            self.compare(task)

    def compare(self, task):
        model, offers, found = self.model, self.model.visible(), task.read()
        steps = [step for offer in offers for step in offer.steps]
        for name in FIELDS:
            assert found[name].tolist() == columns(steps)[name].tolist()
        assert (len(task), task.capacity, task.offered) == (len(steps), model.capacity, model.offered)
        for step, id in zip(steps, found["ids"].tolist(), strict=True):
            assert model.ids.setdefault(step["number"], id) == id
        if steps:
            assert set(task.sample(16)["ids"].tolist()) <= set(found["ids"].tolist())
        if task is self.reader:
            assert self.odd.read()["number"].tolist() == [n for n in found["number"].tolist() if n % 2]
            episodes = offers if model.keep.unit == "episode" else []
            assert task.episodes()["lengths"].tolist() == [len(offer.steps) for offer in episodes]


def columns(steps):
    return {name: np.array([step[name] for step in steps]) for name in FIELDS}


@pytest.mark.parametrize(
    ("examples", "least_erased_bytes", "small_heap"),
    [
        (5, 1, 2),
        pytest.param(20, 1, 2, marks=pytest.mark.slow),
        pytest.param(60, 1, 256, marks=pytest.mark.slow),
        pytest.param(60, 1 << 20, 0, marks=pytest.mark.slow),
    ],
)
def test_a_keep_behaves_like_the_model(tiny_chunks, monkeypatch, examples, least_erased_bytes, small_heap):
    monkeypatch.setattr(offering, "_LEAST_ERASED_BYTES", least_erased_bytes)
    monkeypatch.setattr(ranking, "_SMALL_HEAP", small_heap)
    run_state_machine_as_test(KeepMachine, settings=settings(max_examples=examples, stateful_step_count=25))
