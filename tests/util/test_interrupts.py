"""Ctrl-C ends a call while its server stalls. The stall lasts until the call has ended."""

import signal
import socket
import threading
from contextlib import contextmanager

import pytest

import mmreplay as mr
from mmreplay.formats import export_data, import_data
from tests.formats.data import steps
from tests.helpers import PATIENCE_S, eventually
from tests.servers import relaying


@pytest.fixture(autouse=True)
def _steps(buffer, tmp_path, monkeypatch):
    monkeypatch.setenv("MMREPLAY_CACHE_DIR", str(tmp_path / "cache"))
    buffer.task("a").extend(steps())


@contextmanager
def interrupted(relay, stalls, thread=threading.current_thread):
    """Freeze the relay at the first request that `stalls`, and press Ctrl-C. The body must raise that.

    By default the signal reaches the relay's thread, which is the harder case: it breaks off no wait.
    """

    def on_request(data):
        with turn:
            if relay.is_frozen or not stalls(data):
                return None
            relay.is_frozen = True
        signal.pthread_kill(thread().ident, signal.SIGINT)
        return "freeze"

    def rescue():
        was_rescued.set()
        relay.is_frozen, relay.on_request = False, lambda _: None
        relay.cut()

    turn, was_rescued, watchdog = threading.Lock(), threading.Event(), threading.Timer(PATIENCE_S, rescue)
    relay.on_request = on_request
    watchdog.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        watchdog.cancel()
    assert not was_rescued.is_set()


def relay_to(url):
    return relaying(lambda: socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))))


def no_transfer_runs():
    return not any(t.name.startswith(("mmreplay-transfer", "mmreplay-zarr")) for t in threading.enumerate())


@pytest.mark.parametrize(
    ("call", "name", "request_text"),
    [
        (import_data, "a.npz", b"GET /a.npz"),
        (import_data, "a.zarr", b"/rewards/c"),
        (mr.restore, "run", b"/objects/"),
    ],
)
def test_a_download(buffer, web, tmp_path, call, name, request_text):
    buffer.backup(web.folder / name) if name == "run" else export_data(buffer, web.folder / name)
    with relay_to(web.url) as relay:
        with interrupted(relay, lambda data: request_text in data):
            call(f"http://127.0.0.1:{relay.port}/{name}", tmp_path / "new", storage_options={"timeout": 3600})
        eventually(lambda: not relay.clients and no_transfer_runs())
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_sampling(buffer, web, prefetch):
    buffer.backup(web.folder / "run")
    with (
        relay_to(web.url) as relay,
        mr.open(f"http://127.0.0.1:{relay.port}/run", "r", storage_options={"timeout": 3600}) as far,
    ):
        task = far["a"]
        with interrupted(relay, lambda _: True), task.batches(4, prefetch=prefetch) as batches:
            next(batches)
        eventually(no_transfer_runs)
        relay.is_frozen, relay.on_request = False, lambda _: None
        assert len(task.sample(4)["ids"]) == 4


def test_zarr_from_s3(buffer, s3, tmp_path):
    export_data(buffer, s3.url, format="zarr", storage_options=s3.options)
    with relay_to(s3.options["endpoint_url"]) as relay:
        slow = {"endpoint_url": f"http://127.0.0.1:{relay.port}", "config_kwargs": {"read_timeout": 3600}}
        # Here zarr-python does the waiting, and only a signal to the main thread ends that.
        with interrupted(relay, lambda data: b"/rewards/c" in data, threading.main_thread):
            import_data(s3.url, tmp_path / "new", storage_options=s3.options | slow)
        eventually(no_transfer_runs)


def test_a_restore_over_one_connection(buffer, server, tmp_path):
    buffer.backup(server.url, storage_options=server.options)
    begun = []
    with interrupted(server.relay, lambda _: begun):
        options = server.options | {"timeout": 3600}
        mr.restore(server.url, tmp_path / "new", storage_options=options, progress=lambda *_: begun.append(1))
    accepted = server.relay.accepted
    server.relay.cut()
    eventually(no_transfer_runs)
    assert server.relay.accepted == accepted
