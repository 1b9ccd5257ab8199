"""SFTP and FTP servers that break, stall or refuse."""

import itertools
import os
import shutil
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from errno import EACCES, ENOSPC

import fsspec
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._remote import files as remote_files
from mmreplay.formats import export_data, import_data
from tests.formats.data import steps
from tests.helpers import assert_holds, assert_same, contents, eventually, extra, finish, numbered, start
from tests.servers import PASSWORD


@pytest.fixture(autouse=True)
def no_naps(monkeypatch):
    monkeypatch.setattr(remote_files, "_RETRY_DELAYS_S", (0, 0))


@pytest.fixture
def task(buffer):
    buffer.task("a").extend(numbered(0, 10))
    return buffer["a"]


def assert_restores(server, path, stop=10):
    with mr.restore(server.url, path, replace=True, storage_options=server.options) as restored:
        assert_holds(restored["a"], 0, stop)


def every_call(buffer, url, options):
    new = os.path.join(os.path.dirname(buffer.path), "new")
    return [
        lambda: buffer.backup(url, storage_options=options),
        lambda: mr.restore(url, f"{new}-restored", storage_options=options).close(),
        lambda: export_data(buffer.path, f"{url}.zarr", storage_options=options),
        lambda: import_data(f"{url}.zarr", new, storage_options=options),
    ]


def test_each_call_has_one_connection_and_closes_it(buffer, server):
    buffer.task("a").extend(steps())
    calls = every_call(buffer, server.url, server.options)
    for count, call in enumerate(calls, 1):
        call()
        assert server.relay.accepted == count
        eventually(lambda: not server.relay.clients)
    failures = []  # Their tracebacks keep everything alive.
    for call in (calls[2], *every_call(buffer, f"{server.url}-not", server.options)[1::2]):
        with pytest.raises(errors.StorageError) as failure:
            call()
        failures.append(failure)
        eventually(lambda: not server.relay.clients)


def test_the_programs_own_connection_is_left_alone(buffer, task, sftp, tmp_path):
    own, root = fsspec.url_to_fs(sftp.url, **sftp.options)
    try:
        buffer.backup(sftp.url, storage_options=sftp.options)
        assert own.info(root)["type"] == "directory"
        sftp.relay.cut()  # fsspec's cache now holds a dead one.
        assert_restores(sftp, tmp_path / "restored")
    finally:
        own.client.close()
        own.clear_instance_cache()


def test_threads_and_a_forked_child_at_once(buffer, task, server, tmp_path):
    """Like the shards of a buffer, they all make the same folder."""

    def round_trip(name):
        with mr.open(buffer.path, "r") as own:
            own.backup(f"{server.url}/{name}", storage_options=server.options)
        with mr.restore(f"{server.url}/{name}", tmp_path / name, storage_options=server.options) as restored:
            assert_holds(restored["a"], 0, 10)

    round_trip("first")
    shutil.rmtree(server.folder)
    child = start(round_trip, "child")
    with ThreadPoolExecutor() as pool:
        list(pool.map(round_trip, "ab"))
    finish(child)


@pytest.mark.parametrize("fault", ["cut", "lose reply"])
def test_a_broken_connection_is_made_anew(buffer, server, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(remote_files, "_RETRY_DELAYS_S", (0,) * 5)
    buffer.task("a").extend(steps())
    requests = itertools.count(1)
    server.relay.on_request = lambda data: None if next(requests) % 47 else fault
    for call in every_call(buffer, server.url, {**server.options, "timeout": 5}):
        call()
    assert server.relay.accepted > 8
    for copy, name in (("new-restored", "a"), ("new", "run")):
        with mr.open(tmp_path / copy) as opened:
            assert_same(opened[name].read()["obs"], steps()["obs"])


@pytest.mark.parametrize("requests", [1, 8, 30])
def test_a_server_that_stops_answering_is_an_error(buffer, task, server, monkeypatch, requests):
    monkeypatch.setattr(remote_files, "_RETRY_PERIOD_S", 0.01)
    seen = itertools.count(1)
    server.relay.on_request = lambda data: "freeze" if next(seen) >= requests else None
    with pytest.raises(errors.StorageError) as failure:
        export_data(buffer.path, f"{server.url}.zarr", storage_options={**server.options, "timeout": 0.3})
    assert failure.type is errors.StorageError and failure.value.errno != EACCES
    assert server.relay.accepted <= 2  # Neither the waiting writes nor the tidying up try again.
    eventually(lambda: not server.relay.clients)


def test_a_wrong_password_fails_at_once_and_is_not_shown(buffer, task, server):
    url = server.url.replace(f":{PASSWORD}", "").replace("@", ":wrong@hunter3@")
    options = {name: value for name, value in server.options.items() if name != "key_filename"}
    for count, call in enumerate(every_call(buffer, url, options), 1):
        with pytest.raises(errors.StorageError, match="check the user") as failure:
            call()
        assert (failure.value.errno, server.relay.accepted) == (EACCES, count)
        assert "hunter3" not in "".join(traceback.format_exception(failure.value))
        eventually(lambda: not server.relay.clients)


@pytest.mark.parametrize("password", ["hunter3/hunter3", "hunter3?hunter3", "hunter3#hunter3"])
def test_a_password_that_splits_the_url_is_not_shown(buffer, task, ftp, password):
    for call in every_call(buffer, ftp.url.replace(PASSWORD, password), {}):
        with pytest.raises(ValueError, match="storage option `password`") as failure:
            call()
        assert "hunter3" not in "".join(traceback.format_exception(failure.value))


def test_a_missing_key_is_not_a_missing_backup(sftp, path, tmp_path):
    with pytest.raises(errors.StorageError, match="no key file") as failure:
        mr.restore(sftp.url, path, storage_options={**sftp.options, "key_filename": str(tmp_path / "key")})
    assert failure.type is errors.StorageError


@pytest.mark.parametrize("reply", ["550 Not for you.", "451 Local error."])
@pytest.mark.parametrize("commands", [("MLSD", "LIST"), ("RETR",)])
def test_a_refusal_is_not_taken_for_absence(buffer, ftp, tmp_path, commands, reply):
    buffer.task("a").extend(steps())
    calls = every_call(buffer, ftp.url, {})
    calls[0](), calls[2]()
    before = contents(ftp.folder.parent)
    ftp.refuse = lambda command, path: (
        command in commands and ("/manifests" in path or "/rewards/c" in path) and reply
    )
    for call in (calls[0], calls[1], calls[3]):
        with pytest.raises(errors.StorageError, match=reply) as failure:
            call()
        assert failure.type is errors.StorageError
    assert contents(ftp.folder.parent) == before and not list(tmp_path.glob("new*"))


def test_a_full_server_is_told_as_such(buffer, task, ftp):
    ftp.refuse = lambda command, _: command == "STOR" and "552 Over quota."
    with pytest.raises(errors.StorageError) as failure:
        buffer.backup(ftp.url)
    assert (failure.value.errno, ftp.relay.accepted) == (ENOSPC, 1)


def test_a_plainer_server_will_do(buffer, task, server, tmp_path):
    """It has no extensions, and renames onto no file, as is needed to mend an object that is cut short."""

    def refuse(command, path):
        if command == "RNTO" and (tmp_path / f"served{path}").exists():
            return "553 It exists."
        return command in ("MLSD", "REST") and "500 Unknown command."

    server.refuse, server.sftp_flags = refuse, "-P posix-rename"
    buffer.backup(server.url, storage_options=server.options)
    for file in (server.folder / "objects").iterdir():
        os.truncate(file, 1)
    buffer.backup(server.url, storage_options=server.options)
    assert_restores(server, tmp_path / "restored")


def test_an_overtaken_backup_that_dies_harms_no_object(buffer, task, ftp, tmp_path):
    def overtake(done, total):
        if not ftp.refuse:  # It has seen that the objects are missing, and now another sends them.
            buffer.backup(ftp.url)
            ftp.refuse = empty_and_fail

    def empty_and_fail(command, path):
        if command == "STOR":
            (tmp_path / f"served{path}").write_bytes(b"")
            return "552 Over quota."
        return None

    with pytest.raises(errors.StorageError, match="quota"):
        buffer.backup(ftp.url, progress=overtake)
    assert_restores(ftp, tmp_path / "restored")


def test_links_are_followed_to_read_and_not_to_delete(buffer, path, server, tmp_path):
    buffer.task("a").extend(steps())
    export_data(path, server.url, format="zarr", storage_options=server.options)
    (server.folder / "rewards").rename(elsewhere := server.folder.parent / "elsewhere")
    (server.folder / "rewards").symlink_to(elsewhere)
    before = contents(elsewhere)
    import_data(server.url, path, task="b", storage_options=server.options)
    assert_same(buffer["b"].read()["rewards"], steps()["rewards"])
    export_data(path, server.url, format="zarr", task="a", replace=True, storage_options=server.options)
    assert contents(elsewhere) == before


def test_import_through_a_chain(buffer, path, server, tmp_path):
    buffer.task("a").extend(steps())
    export_data(path, tmp_path / "out.zarr")
    shutil.make_archive(server.folder / "out", "zip", tmp_path, "out.zarr")
    url, options = f"zip://out.zarr::{server.url}/out.zip", {server.url.partition(":")[0]: server.options}
    import_data(url, path, task="b", storage_options=options)
    assert_same(buffer["b"].read()["obs"], steps()["obs"])


def test_an_unknown_file_system_is_called_by_one_thread_at_a_time(buffer):
    class Unknown(fsspec.get_filesystem_class("memory")):
        protocol = "unknown"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("unknown://"))

        def cat_file(self, *arguments, **options):
            return alone(super().cat_file, *arguments, **options)

        def pipe_file(self, *arguments, **options):
            return alone(super().pipe_file, *arguments, **options)

    def alone(call, *arguments, **options):
        inside.append(call)
        threading.Event().wait(0.002)
        crowds.append(len(inside))
        inside.pop()
        return call(*arguments, **options)

    inside, crowds = [], []
    fsspec.register_implementation("unknown", Unknown, clobber=True)
    buffer.task("a").extend(steps())
    for call in every_call(buffer, f"unknown://{buffer.path}", {}):
        call()
    assert set(crowds) == {1}


def test_checkpoints_start_afresh_only_if_there_are_none(buffer, task, ftp, tmp_path):
    sac = extra("stable_baselines3").SAC
    checkpoints = extra("mmreplay.integrations.sb3").Checkpoints(ftp.url, every=1)
    assert checkpoints.restore(sac, None, tmp_path / "new") is None
    buffer.backup(ftp.url)
    ftp.refuse = lambda command, path: command in ("MLSD", "LIST") and "/manifests" in path and "451 Later."
    with pytest.raises(errors.StorageError, match="Later") as failure:
        checkpoints.restore(sac, None, tmp_path / "new")
    eventually(lambda: failure and not ftp.relay.clients)
