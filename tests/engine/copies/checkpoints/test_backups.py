"""Checkpoints at a backup: on a new machine, in the background, and for read-only data."""

import signal
import threading

import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._engine.copies.buffers.repository import BackupRepository
from tests.engine.copies.checkpoints.state import assert_state, change_everything, state_of
from tests.helpers import assert_holds, assert_same, contents, every_kind, finish, noise, numbered, start


def test_a_new_machine_needs_the_same_line(buffer, tmp_path, place):
    where = {"backup": place.url, "storage_options": place.options or None}
    buffer.task("a").extend(numbered(0, 10))
    saved = buffer.checkpoint({"model": b"1"}, **where)
    drawn = buffer["a"].sample(5)
    with mr.open(tmp_path / "new") as new:
        new.task("first")
        task = new.task("a")  # It has another id than in the checkpoint.
        assert new.rewind(**where).files["model"].read_bytes() == b"1"
        assert_same(task.sample(5), drawn)
        assert new.tasks == ["a"] and new.checkpoints() == [saved]
        finish(start(assert_holds, task, 0, 10))
        newer = new.checkpoint(keep=1, **where)
        assert buffer.checkpoints(**where) == [saved, newer] and new.checkpoints(**where) == [newer]


def test_every_kind_and_an_older_id(buffer, tmp_path, tiny_chunks):
    every_kind(buffer)
    expected, older = state_of(buffer), buffer.checkpoint(backup=tmp_path / "backup")
    change_everything(buffer)
    buffer.checkpoint(backup=tmp_path / "backup")
    with mr.open(tmp_path / "new") as new:
        new.rewind(older.id, backup=tmp_path / "backup")
        assert_state(new, expected)
        assert new.verify() == []
    with mr.restore(tmp_path / "backup", tmp_path / "restored") as restored:
        assert_state(restored, state_of(buffer))


def test_ids_that_are_given_out_again_are_sent_again(buffer, tmp_path, tiny_chunks):
    task, backup = buffer.task("a"), tmp_path / "backup"
    task.extend(noise(20, 0))
    first = buffer.checkpoint(backup=backup)
    for seed in (1, 2):
        buffer.rewind(first)
        task.extend(noise(50, seed))
        buffer.checkpoint(backup=backup)
        with mr.open(tmp_path / f"new-{seed}") as new:
            new.rewind(backup=backup)
            assert_same(new["a"].read(), task.read())


def test_checkpoints_and_plain_backups_do_not_displace_each_other(buffer, tmp_path):
    task, backup = buffer.task("a"), tmp_path / "backup"
    task.extend(numbered(0, 10))
    saved = buffer.checkpoint(backup=backup, keep=1)
    task.clear()
    task.extend(numbered(10, 20))
    number = [buffer.backup(backup, keep=1).number for _ in range(2)][-1]
    with mr.open(tmp_path / "new") as new:
        assert new.rewind(backup=backup) == saved
        assert_holds(new["a"], 0, 10)
        new.checkpoint(backup=backup, keep=1)
    with mr.restore(backup, tmp_path / "restored", number=number) as restored:
        assert_holds(restored["a"], 10, 20)


def test_the_id_that_a_framework_keeps_coming_back_to_stays(buffer, tmp_path):
    """It is killed each time between its hook and its own file, and loses its disk too."""
    where = {"backup": tmp_path / "backup"}
    noted = buffer.checkpoint(keep=2, **where)
    for _ in range(4):
        buffer.rewind(noted.id)
        buffer.checkpoint(keep=2, **where)
    with mr.open(tmp_path / "new") as new:
        assert new.rewind(noted.id, **where) == noted
    buffer.checkpoint(keep=2, **where)
    assert noted not in buffer.checkpoints(**where)


@pytest.fixture
def gate(monkeypatch):
    """Holds up all sending until it is set. Its `failure` is raised then."""
    gate, put = threading.Event(), BackupRepository.put
    gate.failure = None

    def put_later(*arguments):
        assert gate.wait(30)
        if gate.failure:
            raise errors.StorageError(gate.failure)
        put(*arguments)

    monkeypatch.setattr(BackupRepository, "put", put_later)
    return gate


def test_sending_in_the_background_outlasts_pruning_and_a_rewind(buffer, tmp_path, gate):
    task = buffer.task("a")
    task.extend(numbered(0, 10))
    saved = buffer.checkpoint({"model": b"1"}, backup=tmp_path / "backup", wait=False)
    with pytest.raises(errors.WaitTimeoutError):
        saved.wait(0.01)
    task.clear()
    buffer.checkpoint(keep=1)
    buffer.rewind()
    gate.set()
    buffer.close()
    with mr.open(tmp_path / "new") as new:
        assert new.rewind(backup=tmp_path / "backup").files["model"].read_bytes() == b"1"
        assert_holds(new["a"], 0, 10)


def test_a_wait_that_ctrl_c_has_interrupted_does_not_count_as_the_end(buffer, tmp_path, gate):
    saved = buffer.checkpoint(backup=tmp_path / "backup", wait=False)
    ctrl_c = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ctrl_c.start()
            saved.wait()
        with pytest.raises(errors.WaitTimeoutError):
            saved.wait(0.01)
    finally:
        signal.signal(signal.SIGUSR1, previous)
        gate.set()
    saved.wait()
    assert (tmp_path / "backup/newest").exists()


@pytest.mark.parametrize("call", ["wait", "checkpoint", "close"])
def test_a_failure_in_the_background_is_raised_once(buffer, tmp_path, gate, caplog, call):
    gate.failure = "the server is down"
    saved = buffer.checkpoint(backup=tmp_path / "backup", wait=False)
    gate.set()
    saved._upload._thread.join()
    gate.failure = None
    assert buffer.checkpoints() == [saved] and f"{saved.id} was not sent" in caplog.text
    calls = {"wait": saved.wait, "checkpoint": lambda: buffer.checkpoint(backup=tmp_path / "backup")}
    with pytest.raises(errors.StorageError, match="the server is down"):
        calls.get(call, buffer.close)()
    buffer.close()
    with mr.open(tmp_path / "new") as new:
        assert len(new.checkpoints(tmp_path / "backup")) == (call == "checkpoint")


@pytest.mark.parametrize("name", ["owner", "newest"])
def test_a_file_of_the_users_is_not_overwritten(buffer, tmp_path, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text("my notes")
    with pytest.raises(errors.ArgumentError, match="would overwrite"):
        buffer.checkpoint(backup=tmp_path / "mine")
    assert contents(tmp_path / "mine") == {name: b"my notes"}


def test_a_backup_that_cannot_be_read_is_not_taken_for_empty(buffer, tmp_path):
    buffer.checkpoint(backup=tmp_path / "backup")
    buffer.checkpoint(backup=tmp_path / "backup")
    (tmp_path / "backup/manifests/000000000002.json").write_text("{")
    with mr.open(tmp_path / "new") as new, pytest.raises(errors.DamagedError):
        new.rewind(backup=tmp_path / "backup")


@pytest.mark.parametrize("is_at_url", [False, True])
def test_a_reader_resumes_its_draws(buffer, path, tmp_path, is_at_url):
    buffer.task("a").extend(numbered(0, 40))
    buffer.checkpoint()  # That belongs to another run.
    buffer.backup(tmp_path / "published")
    buffer.close()
    before, run = contents(path, runtime=True), tmp_path / "run"

    def open_data():
        if is_at_url:
            return mr.open(f"file://{tmp_path}/published", "r", cache_dir=tmp_path / "cache")
        return mr.open(path, "r")

    with open_data() as data:
        picks = {"train": mr.Shuffled()}
        assert data.rewind(backup=run, picks=picks) is None
        with pytest.raises(errors.ReadOnlyError, match="pass backup="):
            data.checkpoint()
        data["a"].sample(15, pick=picks["train"])
        for _ in range(3):
            data.checkpoint({"model": b"1"}, backup=run, picks=picks, keep=2)
        expected = [data["a"].sample(30, pick=picks["train"]), data["a"].sample(5)]
    with open_data() as data:
        picks = {"train": mr.Shuffled()}
        assert data.rewind(backup=run, picks=picks).files["model"].read_bytes() == b"1"
        assert_same(data["a"].sample(30, pick=picks["train"]), expected[0])
        assert_same(data["a"].sample(5), expected[1])
    assert contents(path, runtime=True) == before and len(list((run / "manifests").iterdir())) == 2


def test_a_reader_cannot_take_steps_back(buffer, path, tmp_path):
    buffer.task("a").extend(numbered(0, 10))
    buffer.checkpoint(backup=tmp_path / "backup")
    with mr.open(path, "r") as reader:
        for where in ({}, {"backup": tmp_path / "backup"}):
            with pytest.raises(errors.ReadOnlyError):
                reader.rewind(**where)
        reader.checkpoint(backup=tmp_path / "backup")
        buffer["a"].extend(numbered(10, 12))
        assert buffer.checkpoint() not in reader.checkpoints(tmp_path / "backup")
        with pytest.raises(errors.ArgumentError, match="from the steps 0 to 10 to the steps 0 to 12"):
            reader.rewind(backup=tmp_path / "backup")
    with mr.restore(tmp_path / "backup", tmp_path / "restored") as restored:
        assert_holds(restored["a"], 0, 10)
