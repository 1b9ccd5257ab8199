# Each function that is made in a loop is called there.
# ruff: noqa: B023

import io
import itertools
import pickle
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._sampling.reading import read
from mmreplay._sampling.request import SampleRequest
from mmreplay._util.trees import MAX_DEPTH, nest
from tests.api import conformance
from tests.helpers import (
    FORK,
    assert_numbered,
    die,
    eventually,
    finish,
    import_torchrl,
    numbered,
    numbered_fields,
    start,
)
from tests.integrations.devices import (
    DEVICES,
    Bus,
    assert_draws_alike,
    assert_identical,
    needs_cuda,
    tensors_of,
    torch,
)
from tests.sampling.expected import shares_priorities
from tests.timelines import ABANDONED, assert_not_abandoned, rewind_elsewhere, with_a_future

# isort: split
from mmreplay.integrations.torch import OnDevice, ReplayDataset, _mirror, to_tensors
from mmreplay.integrations.torch._transfer import TORCH_DTYPES, map_values

VIEWS = [
    *conformance.VIEWS,
    mr.Sequence(3, pad=(1, 2)),
    mr.Sequence(4, cross_episodes=True),
    mr.Future(0.8),
    mr.Offsets({"obs": [-1, 0], "rewards": range(3)}),
]
FRAME = (40, 40)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def bus():
    with Bus() as opened:
        yield opened


def arrays_of(batch):
    return map_values(batch, lambda tensor: tensor.cpu().numpy())


def pixels(buffer, name="pixels", count=60, capacity=None, length=10, **options):
    """Stacks of four frames, a wide field, and narrow ones."""
    rng = np.random.default_rng(len(buffer.tasks))
    axis = options.get("stack_axis", 0)
    frames = rng.integers(1, 256, (count + 5 * (count // length + 1), *FRAME), np.uint8)
    firsts = np.arange(count) + 5 * (np.arange(count) // length)
    obs, next_obs = (np.moveaxis(frames[firsts[:, None] + np.arange(4) + i], 1, axis % 3 + 1) for i in (0, 1))
    steps = {
        "obs": obs,
        "next_obs": next_obs,
        "wide": rng.random((count, 301), np.float32),
        "rewards": rng.random(count, np.float32),
        "terminals": np.arange(count) % length == length - 1,
    }
    fields = {key: mr.Field(array.shape[1:], array.dtype) for key, array in steps.items()}
    fields["obs"] = mr.Field(obs.shape[1:], "uint8", **{"dedupe": True, "stack": 4} | options)
    (task := buffer.task(name, capacity=capacity, fields=fields)).extend(steps)
    task.prioritize()
    return task, steps


# The contracts


class AsArrays(OnDevice):
    """For the suites, which compute with NumPy."""

    def _finish_batch(self, batch):
        return arrays_of(batch)


class TestSource(conformance.Sources):
    @pytest.fixture(params=itertools.product(["task", "buffer"], [False, True]), ids=str)
    def source(self, request, buffer):
        for name, (first, last) in (
            {"a": (0, 42)}.items() if request.param[0] == "task" else {"a": (0, 14), "b": (14, 42)}.items()
        ):
            buffer.task(name).extend(conformance.steps(first, last))
            buffer[name].prioritize(1)
        return AsArrays(
            buffer["a"] if request.param[0] == "task" else buffer, "cpu", resident=request.param[1]
        )

    def test_out_is_filled_again(self, source):
        with pytest.raises(errors.ArgumentError, match="OnDevice makes new tensors"):
            source.sample(5, out=source.sample(5))


class TestSink(conformance.Sinks):
    @pytest.fixture
    def sink(self, buffer):
        sink = AsArrays(task := buffer.task("a"), "cpu", resident=True)
        sink.episodes, sink.wait, sink.clear = (
            task.episodes,
            task.wait,
            task.clear,
        )  # The suite checks by these.
        return sink

    def test_torchrl_takes_it(self, sink):
        super().test_torchrl_takes_it(OnDevice(sink.source, "cpu", resident=True))


# The same batches


@pytest.mark.parametrize("options", [{}, {"stack_axis": -1, "codec": "zstd"}], ids=str)
@pytest.mark.parametrize("resident", [False, True, ["next_obs", "rewards"]], ids=str)
def test_every_view_and_pick_of_tasks_and_buffers(buffer, device, resident, options):
    task, _ = pixels(buffer, capacity=45, **options)
    pixels(buffer, "other", **options)
    one, both = OnDevice(task, device, resident=resident), OnDevice(buffer, device, resident=resident)
    for view, pick in itertools.product(
        VIEWS, [lambda: None, lambda: mr.Recent(30), mr.Shuffled, mr.Prioritized]
    ):
        if pick is mr.Prioritized and shares_priorities(view):
            continue
        for source, on_device, draw in [
            (task, one, lambda each, **o: each.sample(7, **o)),
            (buffer, both, lambda each, **o: each.sample(7, **o)),
            (buffer, both, lambda each, **o: each.sample(7, mix={"other": 1, "pixels": 2}, **o)),
            (buffer, both, lambda each, **o: each.sample_tasks(3, 2, **o)),
        ]:
            found = assert_draws_alike(
                buffer, lambda each: draw(each, view=view, pick=pick()), source, on_device
            )
            assert isinstance(found, dict)
    assert_identical(
        one.read([[20, 21], [40, 40]], view=mr.History(2)),
        task.read([[20, 21], [40, 40]], view=mr.History(2)),
    )


@pytest.mark.parametrize("resident", [False, True])
def test_tasks_that_keep_a_field_in_different_ways(buffer, device, resident):
    pixels(buffer), pixels(buffer, "plain", dedupe=False, stack=1)
    for number in range(20):
        pixels(buffer, f"small-{number}", 10)
    on_device = OnDevice(buffer, device, resident=resident)
    for mix in ({"pixels": 1, "plain": 1}, dict.fromkeys(buffer.tasks[2:], 1), None):
        assert isinstance(
            assert_draws_alike(buffer, lambda each: each.sample(40, mix=mix), buffer, on_device), dict
        )


@pytest.mark.parametrize("resident", [False, True])
def test_selections_mixes_and_shapes(buffer, tmp_path, device, resident):
    task, steps = pixels(buffer)
    task.discard(25)
    with mr.open(tmp_path / "other") as other:
        (wider := other.task("a")).extend(steps | {"wide": steps["wide"].astype(float)})
        wider.prioritize()
        train, val = task.split(2)
        for source in (task, val, mr.Mix({train: 1, val: 2}), mr.Mix({val: 1, wider: 1})):
            on_device = OnDevice(source, device, resident=resident)
            for n, view, pick in itertools.product(
                [7, (3, 5), ()], [None, mr.NStep(2, 0.5), mr.Sequence(3)], [None, mr.Prioritized()]
            ):
                found = assert_draws_alike(
                    buffer, lambda each: each.sample(n, view=view, pick=pick), source, on_device
                )
                on_device.update_priorities(found, torch.rand(n, device=device) + 0.5)
    assert_identical(OnDevice(val, device, resident=resident).read(), val.read())


@pytest.mark.parametrize("resident", [False, True])
def test_hindsight(buffer, device, resident):
    goals = {"achieved_goal": np.arange(20.0), "desired_goal": np.zeros(20), "x": np.arange(20)}
    (task := buffer.task("a", jumps="allow")).extend(
        obs=goals, next_obs=goals, rewards=np.zeros(20), terminals=np.arange(20) % 5 == 4
    )
    on_device, view = OnDevice(task, device, resident=resident), mr.Hindsight(np.equal)
    assert assert_draws_alike(buffer, lambda each: each.sample(50, view=view), task, on_device)[
        "rewards"
    ].any()


@pytest.mark.parametrize("resident", [False, True])
def test_every_dtype_keeps_every_bit(buffer, device, resident):
    rng, steps = np.random.default_rng(0), {}
    for dtype, shape in itertools.product(TORCH_DTYPES, [(), (3, 1), (1031,)]):
        noise = rng.integers(
            0, 2 if dtype.kind == "b" else 256, 9 * np.prod(shape, dtype=int) * dtype.itemsize, np.uint8
        )
        steps[f"{dtype}{len(shape)}"] = noise.view(dtype).reshape(9, *shape)
    task = buffer.task("a", capacity=9, fields={k: mr.Field(a.shape[1:], a.dtype) for k, a in steps.items()})
    (on_device := OnDevice(task, device, resident=resident)).extend(tensors_of(steps, device))
    assert_identical(on_device.read(), steps | {"ids": np.arange(9)})


def test_the_frames_of_short_episodes_get_more_room(buffer, device):
    task, steps = pixels(buffer, capacity=50, length=30)
    on_device = OnDevice(task, device, resident=True)
    for length in (30, 5, 1, 1, 30):
        assert_identical(on_device.read(), task.read())
        rows = np.random.default_rng(length).permutation(60)[:40, None] // length * length
        task.extend(
            {
                name: array[(rows[: 40 // length + 1] + np.arange(length)).ravel()]
                for name, array in steps.items()
            }
        )
    assert_identical(on_device.read(), task.read())


# What crosses the bus


def test_a_streamed_batch_is_one_copy_in_which_each_frame_travels_once(buffer, bus):
    task, _ = pixels(buffer)
    view, frame_bytes = mr.Sequence(10), np.prod(FRAME)
    batch, sent, fetched = bus.count(
        lambda: OnDevice(task, "meta").read([0, 0, 10], view=view, fields=["obs", "next_obs"])
    )
    assert (len(sent), fetched) == (1, []) and 28 * frame_bytes < sent[0] < 30 * frame_bytes
    assert_identical(batch, task.read([0, 0, 10], view=view, fields=["obs", "next_obs"]), "meta")


@pytest.mark.parametrize("across", [False, True])
def test_a_mirror_is_sent_only_new_steps_and_the_plan(buffer, bus, across):
    task, steps = pixels(buffer, count=600, capacity=600, length=600)
    if across:
        pixels(buffer, "other")
    source = buffer if across else task
    on_device, step_bytes = OnDevice(source, "meta", resident=True), np.prod(FRAME) + 301 * 4 + 16
    assert 600 * step_bytes < sum(bus.count(lambda: on_device.sample(200))[1]) < 720 * step_bytes
    for view in (None, mr.NStep(3, 0.9)):
        _, sent, fetched = bus.count(lambda: on_device.sample(100, view=view))
        assert (len(sent), fetched) == (1, []) and sent[0] < 100 * 160
    task.extend({name: array[:10] for name, array in steps.items()})
    _, sent, _ = bus.count(lambda: on_device.sample(10, pick=mr.Recent(5)))
    assert len(sent) == 2 and 10 * step_bytes < sent[0] < 13 * step_bytes
    assert_draws_alike(buffer, lambda each: each.sample(300, view=mr.History(2)), source, on_device)


def test_the_bridges_send_one_block(buffer, bus, tmp_path):
    import_torchrl()
    from gymnasium.spaces import Box

    from mmreplay.integrations.sb3 import DiskReplayBuffer
    from mmreplay.integrations.torchrl import replay_buffer

    task, _ = pixels(buffer)
    sb3 = DiskReplayBuffer(9, Box(0, 1, (2,)), Box(0, 1, (1,)), "meta", path=tmp_path / "sb3", n_steps=2)
    sb3.add(np.ones((1, 2)), np.ones((1, 2)), np.ones((1, 1)), [1], [False], [{}])
    host = task.sample(5, view=mr.History(2))
    for call in (
        lambda: to_tensors(host, "meta")["history"]["obs"],
        lambda: next(iter(ReplayDataset(task, 5, device="meta")))["obs"],
        lambda: sb3.sample(5).discounts,
        lambda: replay_buffer(task, 5, view=mr.History(2), pick=mr.Prioritized(), device="meta").sample()[
            "index"
        ],
    ):
        tensor, sent, fetched = bus.count(call)
        assert (tensor.device.type, len(sent), fetched) == ("meta", 1, [])
    assert_identical(to_tensors(host, "meta"), host, "meta")
    sb3.close()


def test_each_write_fetches_its_tensors_in_one_copy(buffer, bus):
    fields = numbered_fields() | {"group": {"value": mr.Field(2, "float32", mutable=True, default=0)}}
    task, far = buffer.task("a", fields=fields), lambda value: tensors_of({"": value}, "meta")[""]
    task.prioritize(1)
    steps, writer = tensors_of(numbered(0, 9), "meta"), task.writer(2)
    where, ids, values, priorities = map(
        far, ([True, False], [1, 2], [[1.0, 2], [3, 4]], [0.0] * 7 + [1.0] * 2)
    )
    everything, task_ids = far(np.arange(9)), far([0] * 9)
    for call in (
        lambda: task.add({name: tensor[0] for name, tensor in steps.items()}),
        lambda: task.extend({name: list(tensor[1:4]) for name, tensor in steps.items()}),
        lambda: writer.add({name: tensor[4:6] for name, tensor in steps.items()}, where=where),
        lambda: writer.extend({name: tensor[5:].unflatten(0, (2, 2)) for name, tensor in steps.items()}),
        lambda: task.update(ids, group={"value": values}),
        lambda: task.update_priorities({"ids": everything}, priorities + 1),
        lambda: buffer.update_priorities({"ids": everything, "task_ids": task_ids}, priorities),
    ):
        _, sent, fetched = bus.count(call)
        assert (sent, len(fetched)) == ([], 1)
    assert_numbered(batch := task.read())
    assert len(task) == 9 and batch["group"]["value"][:4].tolist() == [[0, 0], [1, 2], [3, 4], [0, 0]]
    assert set(task.sample(100, pick=mr.Prioritized())["ids"]) == {7, 8}


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_tensors_of_any_form_are_stored(buffer, device):
    with Bus() if device == "meta" else nullcontext():
        grid = torch.arange(12.0).reshape(3, 4).to(device)
        learned = grid[1].clone().requires_grad_()
        step = {
            "turned": grid.T,
            "single": grid[1:2, 2],
            "same": grid[0, 1].expand(2),
            "half": grid[2].bfloat16(),
        }
        (task := buffer.task("a")).add(
            step, flag=grid[0, 1] > 0, learned=learned, mixed=[1.5, grid[0, 2]], host=torch.ones(())
        )
    assert {name: array[0].tolist() for name, array in task.read().items()} == {
        "turned": np.arange(12).reshape(3, 4).T.tolist(),
        "single": [6],
        "same": [1, 1],
        "half": [8, 9, 10, 11],
        "flag": True,
        "learned": [4, 5, 6, 7],
        "mixed": [1.5, 2],
        "host": 1,
        "ids": 0,
    }


def test_tensors_without_values_are_refused(buffer):
    task = buffer.task("a")
    with pytest.raises(errors.ArgumentError, match="the tensors on meta cannot be read"):
        task.add(x=torch.ones(2, device="meta"), y=torch.ones(2, device="meta"))
    with pytest.raises(errors.ArgumentError, match="x cannot be read as an array"):
        task.add(x=torch.eye(2).to_sparse())
    assert task.fields == {}


# A batch is the caller's


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("prefetch", [None, 0])
def test_a_batch_that_is_held_never_changes(buffer, device, resident, prefetch):
    (task := buffer.task("a", capacity=3000)).extend(numbered(0, 3000, 50))
    held = []
    with OnDevice(task, device, resident=resident).batches(2000, prefetch=prefetch) as batches:
        for batch in itertools.islice(batches, 40):
            task.extend(numbered(task.stop, task.stop + 700, 50))
            held.append(batch)
            next(batches)["obs"].fill_(-1)
    assert len({batch["ids"].sum().item() for batch in held}) == 40
    for batch in held:
        assert_numbered(arrays_of(batch))


@pytest.mark.parametrize("resident", [False, True])
def test_a_batch_works_like_any_tensors(buffer, device, resident):
    (task := buffer.task("a")).extend(numbered(0, 50))
    with torch.inference_mode():
        (on_device := OnDevice(task, device, resident=resident)).sample(5)
    task.extend(numbered(50, 500))
    batch, weight = on_device.sample(50), torch.ones(3, device=device, requires_grad=True)
    torch.save(batch, file := io.BytesIO())
    assert_numbered(arrays_of(torch.load(io.BytesIO(file.getvalue()), weights_only=True)))
    loss = (batch["obs"] * weight).sum()
    batch["rewards"].mul_(0)
    loss.backward()
    assert weight.grad.tolist() == [batch["ids"].sum().item()] * 3


@needs_cuda
@pytest.mark.parametrize("resident", [False, True])
def test_busy_streams_get_whole_batches(buffer, resident):
    (task := buffer.task("a", capacity=5000)).extend(numbered(0, 5000, 500))
    on_device, work = OnDevice(task, "cuda", resident=resident), torch.ones(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    wrong = []
    with on_device.batches(4000) as batches:
        for stream in itertools.islice(itertools.cycle([torch.cuda.Stream() for _ in range(3)]), 60):
            with torch.cuda.stream(stream):
                for draw in (batches.__next__, lambda: on_device.sample(4000)):
                    work @ work  # The host runs ahead of the device.
                    batch = draw()
                    work @ work
                    wrong.append((batch["obs"] != batch["ids"][:, None]).any())
            task.extend(numbered(task.stop, task.stop + 2000, 500))
    torch.cuda.synchronize()
    assert not torch.stack(wrong).any()


# Others at work


def keep_writing(path, stop):
    task = mr.open(path)["a"]
    while not stop.is_set():
        task.extend(numbered(task.stop, task.stop + 37, 300))
    die()


@pytest.mark.parametrize("options", [{}, {"dedupe": True}], ids=str)
def test_threads_draw_while_another_process_turns_the_task_over(path, buffer, device, options):
    (task := buffer.task("a", capacity=400, fields=numbered_fields(300, **options))).extend(
        numbered(0, 400, 300)
    )
    writer, on_device = start(keep_writing, path, stop := FORK.Event()), OnDevice(task, device, resident=True)

    def draw(view):
        while (batch := arrays_of(on_device.sample(64, view=view)))["ids"].max() < 30_000:
            assert_numbered(batch)

    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(draw, [None, mr.Sequence(3)]))
    finally:
        stop.set()
        finish(writer, -signal.SIGKILL)
    with mr.open(path, "r") as reopened:
        for each in (on_device, OnDevice(reopened["a"], device, resident=True)):
            assert_identical(each.read(), task.read())


@pytest.mark.parametrize("interruption", ["Ctrl-C", "a handler that draws"])
def test_a_load_that_is_interrupted(buffer, monkeypatch, interruption):
    task, steps = pixels(buffer, capacity=60)
    (on_device := OnDevice(task, "cpu", resident=True)).read()
    task.extend({name: array[::-1][:25] for name, array in steps.items()})
    load = _mirror.FrameRing.load

    def interrupted(*arguments):
        arrival = load(*arguments)
        monkeypatch.undo()
        if interruption == "Ctrl-C":
            raise KeyboardInterrupt
        assert_identical(on_device.read(), task.read())
        return arrival

    monkeypatch.setattr(_mirror.FrameRing, "load", interrupted)
    if interruption == "Ctrl-C":
        with pytest.raises(KeyboardInterrupt):
            on_device.read()
    assert_identical(on_device.read(), task.read())
    assert _mirror.FrameRing.load is load


def test_it_forks_and_pickles(buffer):
    (task := buffer.task("a")).extend(numbered(0, 50))
    (on_device := OnDevice(task, "cpu", resident="obs")).sample(5)

    def child():
        on_device.extend(numbered(50, 60))
        assert_numbered(arrays_of(on_device.read()))

    finish(start(child))
    copy = pickle.loads(data := pickle.dumps(on_device))
    assert b"torch._on" not in data and repr(copy) == repr(on_device) and len(copy) == 60
    assert_identical(copy.read(), task.read())


@pytest.mark.parametrize("resident", [False, True])
def test_a_pass_goes_on_from_the_first_batch_not_delivered(buffer, resident):
    (task := buffer.task("a")).extend(numbered(0, 50))
    with OnDevice(task, "cpu", resident=resident).batches(5, pick=(pick := mr.Shuffled())) as batches:
        ids = [id for _ in range(4) for id in next(batches)["ids"].tolist()]
        eventually(lambda: batches._producer.ready.qsize() == 2)
    assert sorted([*ids, *task.sample(30, pick=pick)["ids"]]) == list(range(50))


def test_a_copy_makes_its_mirror_at_its_first_batch(buffer):
    (task := buffer.task("a", capacity=1000)).extend(numbered(0, 50))
    copy = pickle.loads(pickle.dumps(OnDevice(task, "cpu", resident=True)))
    copy.extend(numbered(50, 60))
    assert not copy._executor._mirrors
    assert_identical(copy.read(), task.read())
    assert copy._executor._mirrors


def test_other_devices_than_the_cpu_and_cuda_are_used_from_the_callers_thread(buffer):
    (task := buffer.task("a")).extend(numbered(0, 50))
    before = set(threading.enumerate())
    with OnDevice(task, "meta").batches(4) as batches:
        assert next(batches)["obs"].device.type == "meta"
        assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("device", DEVICES)
def test_the_deepest_fields_under_a_view(buffer, device):
    deepest = nest([(("a",) * MAX_DEPTH, np.arange(9))])
    (task := buffer.task("a")).extend(deepest)
    view, on_device = mr.History(2), OnDevice(task, device)
    assert_draws_alike(buffer, lambda source: next(source.batches(4, view=view)), task, on_device)


def test_a_mirror_is_let_go_with_its_fields_and_with_its_owner(buffer):
    (task := buffer.task("a")).extend(numbered(0, 50))
    on_device = OnDevice(task, "cpu", resident=True)

    def tables():
        return [weakref.ref(table) for table in on_device._executor._own_mirrors()._tensors()]

    (old,), held = tables(), task._handle.last_log
    task.add_field("more", mr.Field((), "int8", default=1))
    assert on_device.sample(2)["more"].tolist() == [1, 1] and old() is None and held.is_retired
    (new,), on_device = tables(), None
    assert new() is None


def test_a_dropped_tasks_mirror_is_let_go_and_a_retry_makes_none(buffer):
    tasks = [buffer.task(name) for name in "ab"]
    for task in tasks:
        task.extend(numbered(0, 50))
    (on_device := OnDevice(buffer, "cpu", resident=True)).sample(50)
    mirrors = on_device._executor._own_mirrors()
    request = on_device._prepare_request(SampleRequest(buffer._random, None))
    batch = (
        tasks[1]._handle.log().with_frozen_bounds(lambda log: (read(log, request, None), mirrors._tensors()))
    )
    assert_identical(batch[0], tasks[1].read())
    assert len(batch[1]) == 2
    buffer.drop("a")
    for _ in range(20):
        on_device.sample(5)
    assert len(mirrors._tensors()) == 1


# Refusals


def test_what_does_not_fit_is_refused_with_its_size(buffer, device):
    task = buffer.task("a", capacity=10**11, fields=numbered_fields(255))
    with pytest.raises(errors.ArgumentError, match=r"needs 104,000,000,001,040 bytes.*fewer fields.*resize"):
        OnDevice(task, device, resident=True)
    task.extend(numbered(0, 5, 255))
    task.resize(10)
    on_device = OnDevice(task, device, resident=True)
    task.resize(2**62 - 2)
    with pytest.raises(errors.ArgumentError, match="no such room"):
        on_device.sample(1)
    task.resize(3)
    assert_identical(on_device.read(), task.read())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda buffer: OnDevice([], "cpu"), "source must be a task or a buffer"),
        (lambda buffer: OnDevice(buffer, "gpu"), "cannot use the device 'gpu'"),
        (lambda buffer: OnDevice(buffer, "cuda:99"), "cannot use the device 'cuda:99'"),
        (lambda buffer: OnDevice(buffer, None), "cannot use the device None"),
        (lambda buffer: OnDevice(buffer, "cpu", resident=1), "a field is named by text"),
        (lambda buffer: OnDevice(buffer["a"], "cpu", resident=["image"]), "has no field image"),
        (lambda buffer: OnDevice(buffer, "cpu").add(x=1), "add is for one task"),
        (lambda buffer: OnDevice(buffer["a"], "cpu").sample(1, mix={"a": 1}), "pass the buffer"),
        (lambda buffer: OnDevice(buffer["a"], "cpu").sample_tasks(1, 1), "pass the buffer"),
    ],
)
def test_refusals(buffer, call, message):
    buffer.task("a").extend(numbered(0, 5))
    with pytest.raises(errors.ArgumentError, match=message):
        call(buffer)


@pytest.mark.parametrize("across_tasks", [False, True])
def test_a_mirror_and_its_iterator_follow_a_rewind(buffer, path, device, across_tasks):
    task = with_a_future(buffer)
    replay = OnDevice(buffer if across_tasks else task, device, resident=True)
    with replay.batches(64) as batches:
        assert next(batches)["obs"].max() >= ABANDONED
        eventually(lambda: batches._producer.ready.qsize() == 2)
        rewind_elsewhere(path)
        for batch in (next(batches), next(batches), replay.sample(64)):
            assert assert_not_abandoned(arrays_of(batch)).max() >= 100


def test_an_iterator_on_a_device_shows_the_writes_of_a_seeded_run(buffer, device):
    task = buffer.task("a", capacity=10)
    task.extend(numbered(0, 10))
    replay = OnDevice(task, device, resident=True)
    with replay.batches(8) as batches:
        eventually(lambda: batches._producer.ready.qsize() == 2)
        replay.extend(numbered(10, 20))
        assert_numbered(batch := arrays_of(next(batches)))
        assert batch["ids"].min() >= 10
