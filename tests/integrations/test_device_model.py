"""After any sequence of calls, the batches on a device are those of the host."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule, run_state_machine_as_test

import mmreplay as mr
from tests import machine, test_machine
from tests.integrations.devices import DEVICES, assert_draws_alike, assert_identical, tensors_of
from tests.sampling.expected import views

# isort: split
from mmreplay.integrations.torch import OnDevice, _executor, _mirror

picks = st.sampled_from([lambda: None, lambda: mr.Recent(5), mr.Shuffled, mr.Prioritized])
names = st.sampled_from([None, None, "obs", ["next_obs", "rewards"], ()])


def machine_for(base, device):
    class Machine(base):
        def attach(self):
            super().attach()
            residents = (True, True, [("obs", "state"), "terminals", "rewards"], False)
            # The first follows every call, and the others have to catch up.
            self.on_device = [OnDevice(self.reader, device, resident=each) for each in residents]

        @rule(
            which=st.integers(0, 3),
            view=st.none() | views,
            pick=picks,
            fields=names,
            n=st.sampled_from([0, 1, 9]),
        )
        def sample_on_device(self, which, view, pick, fields, n):
            def draw(source):
                return source.sample(n, view=view, pick=pick(), fields=fields)

            assert_draws_alike(self.buffers[2], draw, self.reader, self.on_device[which])

        @rule(ending=machine.endings)
        def add_tensors(self, ending):
            step = self.step(ending, self.streams[0])
            assert OnDevice(self.task, device).add(tensors_of(step, device)) == self.model.add(
                self.streams[0], step
            )

        @invariant()
        def the_mirror_holds_the_models_steps(self):
            assert_identical(self.on_device[0].read(), self.reader.read(self.model.stored_ids()))

    return Machine


@pytest.mark.filterwarnings("ignore:.*is fully deduplicated for up to")
@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("base", [test_machine.Machine, test_machine.PackedMachine])
def test_a_device_behaves_like_the_host(tiny_chunks, monkeypatch, base, device):
    monkeypatch.setattr(_mirror, "WIDE_BYTES", 4 if base is test_machine.PackedMachine else 12)
    monkeypatch.setattr(_mirror, "_LEAST_ROWS", 1)
    cover, verdicts = _mirror.Mirror.cover, []
    monkeypatch.setattr(_executor.Mirror, "cover", lambda *a: verdicts.append(cover(*a)) or verdicts[-1])
    run_state_machine_as_test(
        machine_for(base, device), settings=settings(max_examples=20, stateful_step_count=40)
    )
    assert len(verdicts) > 100 and all(verdicts)  # With no writer at work, no batch needs another way.
