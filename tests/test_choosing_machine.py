"""After any sequence of calls, selections, labels and a consumer are what the list-based model says."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule, run_state_machine_as_test

import mmreplay as mr
from mmreplay._conditions.criteria import split_hashes
from mmreplay._engine.durability import metadata_writer
from mmreplay._util import runs
from tests import test_machine
from tests.helpers import assert_same
from tests.sampling.expected import views

VALUES = {
    "good": [True, True, False],
    "discarded": [True, True, False],
    "rating": [0, 2, 2, 0.5],
    "name": ["a", "b"],
}
MISSING = {"good": False, "discarded": False, "rating": np.nan, "name": ""}


def is_val(episode):
    return split_hashes(np.array(episode.ids[:1]), 0)[0] < 2**63


def longest_two(table):
    return np.isin(np.arange(len(table["lengths"])), np.argsort(table["lengths"], kind="stable")[-2:])


class Machine(test_machine.Machine):
    def attach(self):
        super().attach()
        reader, odd = self.reader, lambda steps: steps["actions"] % 2 == 1
        self.selections = {
            "task": reader,
            "odd": reader.select(odd),
            "good": reader.select(episodes={"good": True}),
            "filtered odd": reader.select("actions >= 9").select(odd),
            "rated": reader.select(episodes="not rating >= 2 or name = b"),
            "two": reader.select(episodes="lengths > 1").select(episodes={"rating": 2}),
            "val": reader.split(0.5)[1],
            "longest of the odd in train": reader.split(0.5)[0].select(odd).select(episodes=longest_two),
            "of high return": self.task.select(episodes=lambda table: table["returns"] > 6),
        }
        self.consumer, self.place = self.task.consumer("learner"), self.model.acknowledged

    def go_back(self, id, handle, continues):
        super().go_back(id, handle, continues)
        self.place = self.model.acknowledged

    def expected(self, name):
        """(the ids, those of them and their episodes' other steps)."""
        model, episodes = self.model, self.model.episodes_by_id()
        ids = [id for id in model.stored_ids() if not episodes[id].labels.get("discarded")]
        if "odd" in name:
            wide, ids = ids, [id for id in ids if model.steps[id]["actions"] % 2]
        if name == "filtered odd":
            return [id for id in ids if model.steps[id]["actions"] >= 9], wide
        whole = [
            episodes[first] for first, *_ in model.whole_episodes() if set(episodes[first].ids) & set(ids)
        ]
        if name == "good":
            whole = [each for each in whole if each.labels.get("good")]
        elif name == "rated":
            whole = [e for e in whole if e.labels.get("rating", 2) < 2 or e.labels.get("name") == "b"]
        elif name == "two":
            whole = [each for each in whole if len(each.ids) > 1 and each.labels.get("rating") == 2]
        elif name == "of high return":
            whole = [each for each in whole if sum(model.steps[id]["rewards"] for id in each.ids) > 6]
        elif name.startswith("longest"):
            whole = sorted((each for each in whole if not is_val(each)), key=lambda each: len(each.ids))[-2:]
        else:
            ids = [id for id in ids if name != "val" or is_val(episodes[id])]
            return ids, wide if name == "odd" else ids
        allowed = {id for each in whole for id in each.ids}
        return [id for id in ids if id in allowed], allowed

    @precondition(lambda self: self.model.stop)
    @rule(data=st.data(), name=st.sampled_from(sorted(VALUES)))
    def label(self, data, name):
        value = data.draw(st.sampled_from(VALUES[name]))
        ids = data.draw(st.lists(st.integers(max(self.model.start - 2, -1), self.model.stop - 1), max_size=3))
        episodes = [self.model.episodes_by_id()[id] for id in ids if id >= self.model.start]
        if (name, value) == ("discarded", False) and any(map(self.model.is_purged, episodes)):
            with pytest.raises(mr.errors.IdError, match="cannot come back"):
                self.buffers[1]["task"].label(ids, discarded=False)
            return
        self.buffers[1]["task"].label(ids, **{name: value})
        for episode in episodes:
            if not self.model.is_purged(episode):
                episode.labels[name] = value

    def may_discard(self, episode):
        return True

    @rule(n=st.integers(0, 5), acknowledge=st.booleans())
    def take(self, n, acknowledge):
        waiting = [id for id in self.expected("task")[0] if id >= self.place]
        assert self.consumer.pending == len(waiting)
        if n <= len(waiting):
            assert_same(self.consumer.take(n), self.rows(waiting[:n]))
            self.place = waiting[n - 1] + 1 if n else self.place
        if acknowledge:
            self.consumer.ack()
            self.model.acknowledged = self.place

    @rule(view=views, data=st.data())
    def view(self, view, data):
        source = self.selections[name := data.draw(st.sampled_from(sorted(self.selections)))]
        self.check_windows(source, view, *self.expected(name))

    @rule(data=st.data())
    def prioritize(self, data):
        self.task.prioritize(alpha=1)
        if ids := self.expected("odd")[0]:
            chosen = data.draw(st.sampled_from(ids))
            stored = np.arange(self.model.start, self.model.stop)
            self.task.update_priorities(stored, (stored == chosen) | ~np.isin(stored, ids))
            assert set(self.selections["odd"].sample(20, pick=mr.Prioritized())["ids"]) == {chosen}

    @precondition(lambda self: self.expected("task")[0])
    @rule()
    def split_a_copy(self):
        copy = self.buffers[0].task("copy")
        copy.extend_from(self.reader)
        found = copy.split(0.5)[1].read(fields="actions")["actions"].tolist()
        assert found == [self.model.steps[id]["actions"] for id in self.expected("val")[0]]
        self.buffers[0].drop("copy")

    @precondition(lambda self: self.expected("odd")[0])
    @rule()
    def join_the_odd_steps(self):
        """What is left of a whole episode becomes one episode. The runs of other episodes are copied too."""
        copy, odd = self.buffers[0].task("copy", jumps="allow"), self.expected("odd")[0]
        assert copy.extend_from(self.selections["odd"], join=True) == len(odd)
        episodes, found = self.model.episodes_by_id(), copy.episodes()
        joined = [left for ids in self.model.whole_episodes() if (left := [id for id in ids if id in odd])]
        assert found["lengths"].tolist() == list(map(len, joined))
        for first_id, ids in zip(found["first_ids"], joined, strict=True):
            steps, wanted = copy.read(first_id + np.arange(len(ids))), self.rows(ids)
            for name in ("obs", "actions", "rewards", "memory"):
                assert_same(steps[name], wanted[name])
        names = [episodes[ids[0]].labels.get("name", "") for ids in joined]
        assert (found["name"].tolist() if "name" in found else [""] * len(names)) == names
        self.buffers[0].drop("copy")

    @rule()
    def catch_up(self):
        """Not after each call, so that several changes come together."""
        for name, source in self.selections.items():
            assert (source.read(fields=())["ids"].tolist(), len(source)) == (
                ids := self.expected(name)[0],
                len(ids),
            ), name

    @invariant()
    def holds_the_models_steps(self):
        assert_same(self.task.read(), self.rows(self.expected("task")[0]))
        assert (
            self.selections["of high return"].read(fields=())["ids"].tolist()
            == self.expected("of high return")[0]
        )

    @invariant()
    def lists_the_models_episodes(self):
        found, episodes = self.reader.episodes(all=True), self.model.episodes_by_id()
        first_ids = [ids[0] for ids in self.model.whole_episodes()]
        assert found["first_ids"].tolist() == first_ids
        for name, missing in MISSING.items():
            wanted = [episodes[first].labels.get(name, missing) for first in first_ids]
            np.testing.assert_equal(
                found[name].tolist() if name in found else [missing] * len(wanted), wanted
            )


@pytest.mark.slow
def test_choosing_behaves_like_the_model(tiny_chunks, monkeypatch):
    monkeypatch.setattr(metadata_writer, "LEAST_BYTES_TO_REWRITE", 200)
    monkeypatch.setattr(runs, "SHORTEST_RUN", 1)
    # The model keeps an open episode discarded even when all its steps are evicted.
    monkeypatch.setattr(metadata_writer, "_has_old_discards", lambda log, labels: False)
    run_state_machine_as_test(Machine, settings=settings(max_examples=40, stateful_step_count=50))
