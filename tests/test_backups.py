import http.client
import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import uuid
import zlib
from contextlib import closing

import fsspec
import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import (
    assert_holds,
    assert_same,
    eventually,
    extra,
    finish,
    flip,
    numbered,
    read_all,
    start,
)


@pytest.fixture(scope="module")
def s3_server():
    """Moto's, in a process of its own on loopback."""
    extra("s3fs")
    extra("moto.server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:

        def listens():
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(listens, 60)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """(a new bucket's URL, storage options)."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": s3_server}
    fsspec.filesystem("s3", **options).mkdir(bucket := f"bucket-{uuid.uuid4().hex}")
    return f"s3://{bucket}/run", options


@pytest.fixture(params=["local", "memory", "s3"])
def place(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3")
    return (str(tmp_path / "backup") if request.param == "local" else f"memory://{uuid.uuid4().hex}"), {}


def sizes(url, options):
    fs, root = fsspec.url_to_fs(url, **options)
    fs.invalidate_cache()
    return {name.removeprefix(root)[1:]: entry["size"] for name, entry in fs.find(root, detail=True).items()}


def noise(count, seed, width=20):
    return {"obs": np.random.default_rng(seed).standard_normal((count, width), np.float32)}


@pytest.mark.parametrize("capacity", [None, 30_000])
@pytest.mark.parametrize("options", [{}, {"codec": "zstd"}, {"dedupe": True}])
def test_one_percent_more_steps_sends_little(buffer, tmp_path, capacity, options):
    task = buffer.task("a", capacity=capacity, fields={"obs": mr.Field(20, "float32", **options)})
    task.extend(noise(30_000, 0))
    first = buffer.backup(url := tmp_path / "backup")
    for round in range(1, 6):
        before = sizes(str(url), {})
        task.extend(noise(300, round))
        done = buffer.backup(url)
        sent = sum(size for name, size in sizes(str(url), {}).items() if name not in before)
        assert done.sent_bytes == sent < 0.1 * first.sent_bytes
    with mr.restore(url, tmp_path / "restored") as restored:
        assert_same(read_all(restored), read_all(buffer))


def test_after_a_rollback_the_new_history_is_restored(path, place, tiny_chunks):
    url, options = place
    with mr.open(path) as buffer:
        buffer.task("a").extend(noise(20, 0))
        first = buffer.backup(url, storage_options=options)
        buffer["a"].extend(noise(20, 1))
        buffer.backup(url, storage_options=options)
    with mr.restore(url, path, replace=True, number=first.number, storage_options=options) as buffer:
        assert buffer["a"].stop == 20
        buffer["a"].extend(noise(20, 2))
        buffer.backup(url, storage_options=options)
        expected = read_all(buffer)
    with mr.restore(url, path, replace=True, storage_options=options) as buffer:
        assert_same(read_all(buffer), expected)
    with pytest.raises(FileNotFoundError, match=r"no backup 1; it keeps \[2, 3\]"):
        mr.restore(url, path, replace=True, number=1, storage_options=options)


def test_only_what_a_kept_manifest_needs_stays(buffer, place, tiny_chunks):
    url, options = place
    fs, root = fsspec.url_to_fs(url, **options)
    task = buffer.task("a", capacity=20)
    for round in range(3):
        task.extend(noise(20, round))
        buffer.backup(url, keep=1, storage_options=options)
        fs.pipe_file(f"{root}/objects/notes.txt", b"not ours")
    manifest = json.loads(fs.cat_file(f"{root}/manifests/000000000003.json"))
    needed = {f"objects/{digest}" for file in manifest["files"].values() for digest, _ in file["pieces"]}
    assert set(sizes(url, options)) == needed | {"manifests/000000000003.json", "objects/notes.txt", "owner"}


def test_another_buffer_cannot_displace_the_backups(buffer, tmp_path):
    buffer.task("a").extend(numbered(0, 5))
    buffer.backup(tmp_path / "backup")
    manifest = tmp_path / "backup/manifests/000000000001.json"
    with mr.open(tmp_path / "fresh") as fresh:
        for change in (lambda: None, lambda: flip(manifest, 60)):
            change()
            with pytest.raises(ValueError, match="another buffer"):
                fresh.backup(tmp_path / "backup")
        manifest.unlink()  # As if the first had never ended.
        assert fresh.backup(tmp_path / "backup").number == 1


def test_an_interrupted_backup_leaves_the_earlier_one(buffer, tmp_path, place, tiny_chunks):
    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    url, options = place
    buffer.task("a").extend(numbered(0, 10))
    buffer.backup(url, keep=1, storage_options=options)
    buffer["a"].extend(numbered(10, 100))
    with pytest.raises(KeyboardInterrupt):
        buffer.backup(url, keep=1, storage_options=options, progress=interrupt)
    with mr.restore(url, tmp_path / "restored", storage_options=options) as restored:
        assert_holds(restored["a"], 0, 10)


def test_a_signal_handler_may_back_up_in_the_middle_of_a_backup(buffer, tmp_path, tiny_chunks):
    def handler(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        task.extend(numbered(50, 200))
        buffer.backup(tmp_path / "backup", keep=1)

    (task := buffer.task("a", capacity=50)).extend(numbered(0, 50))
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        buffer.backup(
            tmp_path / "backup",
            progress=lambda done, total: done == total and signal.raise_signal(signal.SIGUSR1),
        )
    finally:
        signal.signal(signal.SIGUSR1, before)
    # The one that was overtaken must not pass for the newest.
    with mr.restore(tmp_path / "backup", tmp_path / "restored") as restored:
        assert_holds(restored["a"], 150, 200)


def test_backing_up_at_exit(path, tmp_path):
    code = f"""import atexit, mmreplay
(buffer := mmreplay.open({str(path)!r})).task("a").add(x=1)
atexit.register(buffer.backup, {(tmp_path / "my backup").as_uri()!r})"""
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr
    with mr.restore(tmp_path / "my backup", tmp_path / "restored") as restored:
        assert len(restored["a"]) == 1


def test_backups_from_several_handles_at_once(buffer, path, tmp_path, tiny_chunks):
    def back_up(mode):
        with mr.open(path, mode) as own:
            for _ in range(5):
                if mode != "r":
                    own["a"].extend(noise(9, own["a"].stop))
                own.backup(tmp_path / "backup", keep=1)

    buffer.task("a").extend(noise(9, 0))
    buffer.backup(tmp_path / "backup")
    for process in [start(back_up, mode) for mode in ("r", "r+", "r")]:
        finish(process)
    with mr.restore(tmp_path / "backup", tmp_path / "restored") as restored:
        assert restored.verify() == [] and len(restored["a"]) > 9


def test_damage_is_found_and_replaces_nothing(buffer, path, tmp_path):
    buffer.task("a").extend(numbered(0, 100))
    buffer.backup(url := tmp_path / "backup")
    buffer.close()
    largest = max((url / "objects").iterdir(), key=lambda file: file.stat().st_size)
    manifest = url / "manifests/000000000001.json"

    def escape():
        document = json.loads(manifest.read_bytes())
        del document["checksum"]
        document["files"]["../../escaped"] = {"size": 1, "pieces": []}
        checksum = zlib.crc32(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())
        manifest.write_text(json.dumps({**document, "checksum": checksum}))

    for damage, message in [
        (lambda: flip(largest, 9), "does not match its digest"),
        (largest.unlink, "is missing"),
        (escape, "no file of a buffer"),
        (lambda: flip(manifest, 60), "is damaged"),
    ]:
        damage()
        with pytest.raises(errors.DamagedError, match=message):
            mr.restore(url, path, replace=True)
    assert sorted(os.listdir(tmp_path)) == ["backup", "replay.zarr"]
    with mr.open(path) as buffer:
        buffer.backup(url)
    with mr.restore(url, path, replace=True) as buffer:
        assert_holds(buffer["a"], 0, 100)


def test_passing_failures_are_tried_again(buffer, s3, tmp_path):
    url, options = s3
    seen, refused = set(), []

    class Flaky(http.server.BaseHTTPRequestHandler):
        """Refuses each request once, in a way that the S3 client does not retry, and then passes it on."""

        protocol_version = "HTTP/1.1"  # Uploads wait for "100 Continue".

        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {}
            if (self.command, self.path) not in seen and ".partial" not in self.path:
                seen.add((self.command, self.path))
                refused.append(self.command)
                status, content = 409, b"<Error><Code>OperationAborted</Code><Message>later</Message></Error>"
            else:
                with closing(
                    http.client.HTTPConnection(options["endpoint_url"].partition("//")[2])
                ) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    response = server.getresponse()
                    status, content, headers = response.status, response.read(), dict(response.headers)
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_PUT = do_HEAD = do_DELETE = do_POST = handle_any

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        flaky = {**options, "endpoint_url": f"http://127.0.0.1:{proxy.server_port}"}
        try:
            buffer.task("a").extend(numbered(0, 100))
            buffer.backup(url, storage_options=flaky)
            with mr.restore(url, tmp_path / "restored", storage_options=flaky) as restored:
                assert_holds(restored["a"], 0, 100)
        finally:
            proxy.shutdown()
    assert refused.count("PUT") > 5 and refused.count("GET") > 5


def test_a_missing_bucket_is_an_error(buffer, s3):
    with pytest.raises(errors.NotFoundError, match="s3://no-such-bucket"):
        buffer.backup("s3://no-such-bucket/run", storage_options=s3[1])


def test_the_commands(buffer, path, tmp_path, s3):
    from tests.cli.test_commands import run

    url, options = s3
    flags = [f"--storage-option={key}={value}" for key, value in options.items()]
    buffer.task("a").extend(numbered(0, 100))
    assert "backup 1 holds" in run("backup", path, url, *flags).stdout
    assert "is open" in run("restore", url, path, "--replace", *flags, status=1).stderr
    assert "100 steps in 1 task" in run("restore", url, tmp_path / "restored", *flags).stdout


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("memory://runs/a*", "pattern"),
        ("memory://runs/a[1]", "pattern"),
        ("filecache::memory://runs/a", "cache"),
        ("simplecache::/runs/a", "chained"),
    ],
)
def test_urls_that_fsspec_would_misread_are_refused(buffer, url, message):
    with pytest.raises(ValueError, match=message):
        buffer.backup(url)


def test_a_file_url_may_name_localhost(buffer, tmp_path):
    buffer.backup(f"file://localhost{tmp_path}/saved")
    assert (tmp_path / "saved/owner").exists()
