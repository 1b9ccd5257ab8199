"""Any sequence of calls leaves a task equal to the list-based model."""

from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule, run_state_machine_as_test

import mmreplay as mr
from mmreplay._util.trees import flatten, nest
from tests.machine import CREATION, ENVS, FIELDS, WritingMachine, handles
from tests.sampling.expected import assert_rows_among, check_view, every_window, keys, views


class Machine(WritingMachine):
    """It also erases and corrects steps, and checks the views."""

    @initialize(data=st.data(), is_edited=st.booleans(), **CREATION)
    def create(self, data, is_edited, **options):
        """Half the runs begin with erased and rewritten steps, so that every rule often meets such."""
        super().create(**options)
        if is_edited:
            self.extend_vector([[None] * ENVS, ["terminals", None, None], [None, "truncations", None]] * 2)
            self.discard_and_purge(data, handle=0, drops=False)
            self.rewrite(data, handle=1)

    @rule(data=st.data(), handle=handles, drops=st.booleans())
    def discard_and_purge(self, data, handle, drops):
        episodes, model = self.model.episodes_by_id(), self.model
        ids = [id for id in model.stored_ids() if self.may_discard(episodes[id])]
        ids = data.draw(st.lists(st.sampled_from(ids), min_size=1, max_size=2)) if ids else []
        self.buffers[1 - handle]["task"].discard(ids)
        for id in ids:
            episodes[id].labels["discarded"] = True

        task, erased = self.buffers[handle]["task"], model.purge()
        foreseen, report = (
            task.purge(drop_checkpoints=drops, dry_run=True),
            task.purge(drop_checkpoints=drops),
        )
        assert foreseen == report and report.steps == len(erased)
        named = report.dropped_checkpoints if drops else report.checkpoints
        discarded = {id for id, episode in episodes.items() if episode.labels.get("discarded")}
        for id in self.local:  # Of evicted steps, a task need not remember that they were discarded.
            theirs = set(self.saved[id][0].stored_ids())
            assert bool(theirs & model.erased) <= (id in named) <= bool(theirs & (discarded | model.erased))
        self.local = [id for id in self.local if id not in report.dropped_checkpoints]
        assert [each.id for each in self.buffers[2].checkpoints()] == self.local
        for id in erased[:1] + erased[-1:]:
            with pytest.raises(mr.errors.IdError, match="erased"):
                self.reader.read(id)
        files = [
            file for file in Path(self.path).rglob("*") if set(report.checkpoints).isdisjoint(file.parts)
        ]
        content = b"".join(file.read_bytes() for file in files if file.is_file())
        for memory in (np.asarray(model.steps[id]["memory"]) for id in erased):
            assert np.ptp(memory) or memory.tobytes() not in content  # Updated values are not unique.

    def may_discard(self, episode):
        """The later steps of an open episode would stay discarded, which this machine does not expect."""
        return episode.ended

    @precondition(lambda self: self.model.stop)
    @rule(data=st.data(), handle=handles)
    def rewrite(self, data, handle):
        """Corrects some of the fields. Of an id that is given twice, the last row counts."""
        model, fields = self.model, flatten(self.fields)
        ids = data.draw(st.lists(st.integers(max(model.start - 2, -1), model.stop - 1), max_size=5))
        paths = [path for path in fields if path[0] not in ("terminals", "truncations")]
        paths = [path for path in paths if not (path[-1] == "state" and model.cuts_at_jumps)]
        self.made += 1
        values = {}
        for path in data.draw(st.lists(st.sampled_from(paths), min_size=1, unique=True)):
            shape = (len(ids), *fields[path].shape)
            values[path] = (self.made + np.arange(np.prod(shape)).reshape(shape)) % 11
        count = self.buffers[handle]["task"].rewrite(ids, nest(values.items()))
        assert count == len(set(ids) & set(model.stored_ids()))
        for row, id in enumerate(ids):
            if id >= 0:
                new = {path: rows[row].tolist() for path, rows in values.items()}
                model.steps[id] = nest((flatten(model.steps[id]) | new).items())

    @rule(view=views)
    def view(self, view):
        with self.unless_most_steps_jump():
            if self.model.erased:
                self.check_windows(self.reader, view, ids := self.model.stored_ids(), ids)
            else:
                check_view(self.reader, self.model, view, self.rows)

    def check_windows(self, source, view, ids, allowed):
        """The source has the windows that begin at one of `ids`, and have only `allowed` steps."""
        everything = every_window(self.model, view, self.rows)
        windows = [(key, [id - 1 for id in key if id]) for key in keys(everything)]
        wanted = sorted(key for key, steps in windows if steps[0] in ids and set(steps) <= set(allowed))
        found = source.read(view=view)
        assert sorted(keys(found)) == wanted
        if not wanted:
            with pytest.raises(mr.errors.EmptyError):
                source.sample(3, view=view)
            return
        assert_rows_among(found, everything)
        for pick in (None, mr.Recent(self.model.stop)):
            batch = source.sample(20, view=view, pick=pick)
            assert set(keys(batch)) <= set(wanted)
            assert_rows_among(batch, everything)
        assert sorted(keys(source.sample(len(wanted), view=view, pick=mr.Shuffled()))) == wanted


class PackedMachine(Machine):
    fields: ClassVar = {
        **FIELDS,
        "obs": {
            "state": mr.Field(3, "float32", dedupe=True, stack=3),
            "image": mr.Field((2, 2), "uint8", dedupe=True, stack=2, stack_axis=1, codec="lz4"),
        },
        "actions": mr.Field((), "int64", codec="zstd"),
    }
    extra = mr.Field(2, "int32", default=7, dedupe=True, stack=2, codec="zstd")


class AgentsMachine(Machine):
    """Two agents with a flag each, of which one is often done long before the other."""

    has_agents = True
    fields: ClassVar = FIELDS | {
        name: dict.fromkeys("ab", FIELDS[name]) for name in ("terminals", "truncations")
    }

    def step(self, ending, stream):
        is_last = ending in ("terminals", "truncations")
        is_done = is_last or stream.is_one_done or self.made % 5 == 0
        stream.is_one_done = is_done and not is_last
        return super().step(ending, stream) | {
            "terminals": {"a": is_done, "b": ending == "terminals"},
            "truncations": {"a": False, "b": ending == "truncations"},
        }


# Tiny chunks come with a tiny reach, so that frames do fall out of it.
@pytest.mark.filterwarnings("ignore:.*is fully deduplicated for up to")
@pytest.mark.parametrize(
    ("machine", "examples"),
    [
        (Machine, 10),
        *(pytest.param(each, 40, marks=pytest.mark.slow) for each in (Machine, PackedMachine, AgentsMachine)),
    ],
)
def test_a_task_behaves_like_the_model(tiny_chunks, machine, examples):
    run_state_machine_as_test(machine, settings=settings(max_examples=examples, stateful_step_count=40))
