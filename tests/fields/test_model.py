"""After any sequence of calls, a task with images, text and ragged values holds what a list does."""

import tempfile

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import mmreplay as mr
from tests.fields import robot
from tests.helpers import run_and_die

# Few, so that values repeat within streams and between them.
numbers = st.lists(st.sampled_from([0, 1, 2, 6, 7, 8, 14]), min_size=1, max_size=40)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.path, self.capacity, self.model = f"{self.directory.name}/0", 100, []
        self.attach()

    def attach(self):
        self.buffer = mr.open(self.path, sync_every=None)
        self.task = self.buffer.task("a", capacity=self.capacity, fields=robot.fields())
        self.writer = self.task.writer(3)

    def teardown(self):
        self.buffer.close()
        self.directory.cleanup()

    def added(self, numbers):
        self.model = [*self.model, *numbers][-self.capacity :]

    @rule(numbers=numbers, one_by_one=st.booleans())
    def write(self, numbers, one_by_one):
        steps = list(map(robot.step, numbers))
        list(map(self.task.add, steps)) if one_by_one else self.task.extend(robot.stacked(steps))
        self.added(numbers)

    @rule(numbers=numbers, where=st.lists(st.booleans(), min_size=3, max_size=3))
    def write_some_environments(self, numbers, where):
        three = (numbers * 3)[:3]
        self.writer.add(robot.stacked(list(map(robot.step, three))), where=where)
        self.added(np.array(three)[where].tolist())

    @rule(numbers=numbers)
    def kill_a_writer(self, numbers):
        self.buffer.close()
        run_and_die(
            self.path, lambda buffer: buffer["a"].extend(robot.stacked(list(map(robot.step, numbers))))
        )
        self.added(numbers)
        self.attach()

    @rule(capacity=st.integers(1, 150))
    def resize(self, capacity):
        self.task.resize(capacity)
        self.capacity = capacity
        self.added([])

    @rule()
    def clear(self):
        self.task.clear()
        self.model = []

    @rule(name=st.sampled_from(["instruction", "tokens", "depth"]))
    def add_a_field_again(self, name):
        values = self.task.read()[name]
        self.task.drop_field(name)
        self.task.add_field(name, robot.fields()[name], values)

    @rule(by_repair=st.booleans())
    def move(self, by_repair):
        assert self.buffer.verify() == []
        self.buffer.flush()
        mr.repair(self.path, f"{self.path}0") if by_repair else self.buffer.snapshot(f"{self.path}0")
        self.buffer.close()
        self.path += "0"
        self.attach()

    @invariant()
    def holds_the_list(self):
        assert self.task.read(fields="x")["x"].tolist() == self.model
        robot.assert_right(self.task[-12:])
        robot.assert_right(self.task[:3])


@pytest.mark.filterwarnings("ignore:.*fully deduplicated")
def test_it_behaves_like_a_list(tiny_chunks):
    robot.fields()
    run_state_machine_as_test(Machine, settings=settings(max_examples=15, stateful_step_count=25))
