"""Steps that say who wrote them and when, a ledger of what was acknowledged, and the checks on both."""

import mmap
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import mmreplay as mr
from campaigns.system import require
from mmreplay._engine.durability import metadata_writer
from mmreplay._format import chunking
from mmreplay._util.trees import flatten, nest
from mmreplay.types import Consumer

KINDS = {
    "plain": {},
    "compressed": {"codec": "zstd"},
    "deduplicated": {"dedupe": True, "stack": 2},
    "prioritized": {},
}
if find_spec("simplejpeg") and find_spec("imagecodecs"):
    KINDS["robot"] = {"dedupe": True, "stack": 2, "codec": "png"}
_ROBOT = {
    "camera": mr.Field((8, 8, 3), "uint8", codec="jpeg"),
    "instruction": mr.Field((), str),
    "tokens": mr.Field((None,), "int64"),
}
TASK = "steps"
CAPACITY = 400
EPISODE_STEPS = 13
FRAME_BYTES = 128


def use_small_chunks() -> None:
    """So that every round creates and evicts some."""
    chunking._SMALLEST_CHUNK_BYTES = 1024
    chunking._LEAST_REACH_ENVS = 4
    metadata_writer.LEAST_BYTES_TO_REWRITE = 1000


IMPORTED, IMPORTED_FIELDS, SOURCE_STEPS = "imported", ("obs", "next_obs", "writer", "count", "is_over"), 90
FIELD_ROLES = {"terminals": "is_over"}


def create(buffer: mr.Buffer, kind: str, capacity: int = CAPACITY, name: str = TASK) -> mr.Task:
    obs, number = mr.Field((2, FRAME_BYTES), "uint8", **KINDS[kind]), mr.Field((), "int64")
    fields = {
        "obs": obs,
        "next_obs": obs,
        "writer": number,
        "count": number,
        "is_over": mr.Field((), "bool"),
        "truncations": dict.fromkeys("ab", mr.Field((), "bool")),
    }
    fields |= _ROBOT if kind == "robot" else {}
    if name not in buffer:
        buffer.task(name, capacity=capacity, fields=fields, roles=FIELD_ROLES)
    task = buffer[name]
    if kind in ("compressed", "robot"):
        buffer.task(name, ends="all")
    if kind == "prioritized":
        task.prioritize(1)
    return task


def steps(writers: np.ndarray, counts: np.ndarray, is_robot: bool = False) -> dict:
    """No value is zero throughout, so a lost page shows."""
    episodes = counts // EPISODE_STEPS
    seeds = (writers[:, None] * 7919 + (counts + episodes // 3)[:, None] + np.arange(3))[..., None]
    frames = ((seeds * (np.arange(FRAME_BYTES) // 4 + 1) + seeds // 251) % 251 + 1).astype(np.uint8)
    # Episodes end in turn by a plain flag, when their second agent is done, and by a jump alone.
    ends, by_flag, by_agents = (
        counts % EPISODE_STEPS == EPISODE_STEPS - 1,
        episodes % 3 == 0,
        episodes % 3 == 1,
    )
    return {
        "obs": frames[:, :2],
        "next_obs": frames[:, 1:],
        "writer": writers,
        "count": counts,
        "is_over": ends & by_flag,
        "truncations": {"a": by_agents & (counts % EPISODE_STEPS > 5), "b": by_agents & ends},
    } | (_robot_steps(writers, counts) if is_robot else {})


def _robot_steps(writers: np.ndarray, counts: np.ndarray) -> dict:
    """JPEG keeps a flat grey exactly."""
    lengths, places = counts % 9, np.arange(8)
    texts = [
        f"{writer} tâche {count // EPISODE_STEPS}" for writer, count in zip(writers, counts, strict=True)
    ]
    return {
        "camera": np.ones((8, 8, 3), np.uint8) * (counts % 250 + 1).astype(np.uint8)[:, None, None, None],
        "instruction": np.array(texts, object),
        "tokens": {"values": (counts[:, None] + places) * (places < lengths[:, None]), "lengths": lengths},
    }


class Ledger:
    """In memory that forked processes share, and that outlasts them."""

    def __init__(self) -> None:
        self._memory = np.frombuffer(mmap.mmap(-1, 8 * (2 + 2 * 65536)), np.int64)
        # What the last round of notes left: (its serial, the step that it labelled, the consumer's place).
        self.noted, self.noted_and_committed = np.frombuffer(mmap.mmap(-1, 48), np.int64).reshape(2, 3)
        self._steps = self._memory[2:].reshape(
            -1, 2
        )  # By id, in a ring: the id plus 1, and who wrote it when.

    @property
    def committed(self) -> int:
        return int(self._memory[0])

    def flush(self, buffer: mr.Buffer) -> None:
        stop, noted = buffer[TASK].stop, self.noted.copy()
        buffer.flush()
        self.noted_and_committed[:] = noted
        self._memory[0] = max(self.committed, stop)

    def acknowledge(self, ids: np.ndarray, writer: int, counts: np.ndarray) -> None:
        rows = self._steps[places := ids % len(self._steps)]
        require((rows[:, 0] != ids + 1).all(), "no id is given out twice")
        self._steps[places, 1] = writer << 32 | counts
        self._steps[places, 0] = ids + 1

    @property
    def acknowledged(self) -> int:
        return int(self._steps[:, 0].max())

    def compare(self, batch: dict[str, np.ndarray]) -> None:
        rows = self._steps[batch["ids"] % len(self._steps)]
        known = rows[:, 0] == batch["ids"] + 1
        require((rows[:, 1] == batch["writer"] << 32 | batch["count"])[known].all(), "an id keeps its step")


class Stream:
    """One writer. Each needs a number of its own. It has no ledger where ids may be given out again."""

    def __init__(
        self, task: mr.Task, ledger: Ledger | None, number: int, has_own_writer: bool = False
    ) -> None:
        self.task, self.ledger, self.number, self.count = task, ledger, number, 1
        self._writer = task.writer() if has_own_writer else task

    def write(self, count: int) -> None:
        counts = np.arange(self.count, self.count + count)
        rows = steps(np.full(count, self.number), counts, "camera" in self.task.fields)
        if count == 1:
            ids = np.array(
                [self._writer.add(nest((path, array[0]) for path, array in flatten(rows).items()))]
            )
        else:
            ids = self._writer.extend(rows)
        self.count, self.last_id = self.count + count, int(ids[-1])
        if self.ledger:
            self.ledger.acknowledge(ids, self.number, counts)


def take_notes(task: mr.Task, stream: Stream, consumer: Consumer) -> None:
    """One round: a new episode is labelled and maybe discarded, and the attrs and the consumer move on."""
    stream.write(EPISODE_STEPS)
    serial, id = int(stream.ledger.noted[0]) + 1, stream.last_id
    task.label(id, writer=stream.number, text=f"by {stream.number}", serial=serial, discarded=serial % 3 == 0)
    task.update_attrs(serial=serial)
    with suppress(mr.errors.WaitTimeoutError):
        check_batch(consumer.take(min(consumer.pending, 20), timeout=0))
    place = consumer.position
    consumer.ack()
    stream.ledger.noted[1:] = id, place
    stream.ledger.noted[0] = serial


def check_notes(task: mr.Task) -> None:
    episodes, log = task.episodes(all=True), task._handle.log()
    require(
        all(place.next_id <= task.stop for place in log.consumers.now().values()), "no place is past the end"
    )
    if "writer" in episodes:
        is_set, writers = episodes["writer"] > 0, task.read(episodes["first_ids"])["writer"]
        require((episodes["writer"] == writers)[is_set].all(), "a label stays with its episode")
        require(
            (episodes["text"][is_set] == [f"by {each}" for each in writers[is_set]]).all(),
            "a call's labels come together",
        )
        discarded = episodes["first_ids"][episodes["discarded"]]
        require(not np.isin(discarded, task.read(fields=())["ids"]).any(), "what is discarded is left out")


def check_promised_notes(path: Path, noted: np.ndarray) -> None:
    """Those of that round are there, or later ones."""
    serial, id, place = noted.tolist()
    for mode in ("r", "r+") if serial else ():
        with mr.open(path, mode) as buffer:
            log = (task := buffer[TASK])._handle.log()
            require(task.attrs["serial"] >= serial, "the attrs are there")
            require(log.consumers.now()["learner"].next_id >= place, "a place that was acknowledged is there")
            if id >= task.start and (first := log.links.first_ids(np.array([id])))[0] >= task.start:
                require(log.labels.now()["serial"].of(first)[0] >= serial, "a label is there")


def check_batch(batch: dict[str, np.ndarray]) -> None:
    writers, counts = batch["writer"].ravel(), batch["count"].ravel()
    require((writers > 0).all() and (counts > 0).all(), "no unwritten row is returned")
    found = flatten(batch)
    for path, wanted in flatten(steps(writers, counts, "camera" in batch)).items():
        wanted = wanted[:, : (counts % 9).max(initial=0)] if path[-1] == "values" else wanted
        require(
            (found[path].reshape(wanted.shape) == wanted).all(), f"a step's {path[0]} is as it was written"
        )
    if batch["ids"].ndim == 2:
        require((np.diff(batch["writer"]) == 0).all(), "a window stays in its stream")
        require((np.diff(batch["count"]) == 1).all(), "a window skips no step")
        require((np.diff(batch["count"] // EPISODE_STEPS) == 0).all(), "a window stays in its episode")


def sample(task: mr.Task) -> dict[str, np.ndarray] | None:
    try:
        check_batch(batch := task.sample(32, pick=None if task.alpha is None else mr.Prioritized()))
        check_batch(task.sample(8, view=mr.Sequence(3)))
    except mr.errors.EmptyError:
        return None
    return batch


def check_buffer(buffer: mr.Buffer, ledger: Ledger, least_stop: int, least_steps: int = CAPACITY) -> int:
    """Of a buffer that nobody is writing to. Returns `stop`."""
    require(not (damage := buffer.verify()), f"verify finds nothing, not {list(map(str, damage[:3]))}")
    if IMPORTED in buffer:
        listed, stored = buffer[IMPORTED].attrs.get("imported_sources", ()), buffer[IMPORTED].read()
        require(
            buffer[IMPORTED].stop == len(listed) * SOURCE_STEPS, "a source is whole and listed, or absent"
        )
        require(
            (stored["obs"] == steps(stored["writer"], stored["count"])["obs"]).all(), "its steps are its own"
        )
    if TASK not in buffer:
        require(not least_stop, "a task with acknowledged steps exists")
        return 0
    task = buffer[TASK]
    require(task.stop >= least_stop, f"the steps below {least_stop} are there, not only {task.stop}")
    require(task.stop - task.start >= min(task.stop, least_steps), "no step is evicted early")
    check_notes(task)
    if len(task):
        check_batch(batch := task.read(np.arange(task.start, task.stop)))
        ledger.compare(batch)
        for writer in np.unique(batch["writer"]):
            require(
                (np.diff(batch["count"][batch["writer"] == writer]) == 1).all(), "no step is lost or repeated"
            )
        if "extra" in batch:
            require((batch["extra"] == 7).all(), "a field is added wholly or not at all")
        check_batch(task.sample(8))
        sample(task)
    return task.stop


def check_path(path: Path, ledger: Ledger, least_stop: int, least_steps: int = CAPACITY) -> int:
    """It opens in either mode, with the same steps."""
    stops = set()
    for mode in ("r", "r+"):
        try:
            with mr.open(path, mode) as buffer:
                stops.add(check_buffer(buffer, ledger, least_stop, least_steps))
        except mr.errors.NotFoundError:
            require(not least_stop, "a buffer with acknowledged steps exists")
            return 0
    require(len(stops) == 1, "a reader and a writer find the same steps")
    return stops.pop()


def check_writable(path: Path, kind: str, least_steps: int = CAPACITY) -> None:
    with mr.open(path) as buffer:
        stop, held = (task := create(buffer, kind)).stop, task.stop - task.start
        Stream(task, ledger := Ledger(), 1 << 20).write(40)
        check_buffer(buffer, ledger, stop + 40, min(least_steps, held + 40))
