import http.client
import http.server
import json
import os
import subprocess
import sys
import threading
import zlib
from contextlib import closing

import pytest

import mmreplay as mr
from mmreplay import errors
from tests.helpers import (
    assert_holds,
    assert_same,
    finish,
    flip,
    noise,
    numbered,
    read_all,
    start,
)
from tests.servers import Place


@pytest.mark.parametrize("capacity", [None, 30_000])
@pytest.mark.parametrize("options", [{}, {"codec": "zstd"}, {"dedupe": True}])
@pytest.mark.slow
def test_one_percent_more_steps_sends_little(buffer, tmp_path, capacity, options):
    task = buffer.task("a", capacity=capacity, fields={"obs": mr.Field(20, "float32", **options)})
    task.extend(noise(30_000, 0))
    first = buffer.backup(url := tmp_path / "backup")
    for round in range(1, 6):
        before = Place(str(url)).sizes()
        task.extend(noise(300, round))
        done = buffer.backup(url)
        sent = sum(size for name, size in Place(str(url)).sizes().items() if name not in before)
        assert done.sent_bytes == sent < 0.1 * first.sent_bytes
    with mr.restore(url, tmp_path / "restored") as restored:
        assert_same(read_all(restored), read_all(buffer))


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


@pytest.mark.slow
def test_passing_failures_are_tried_again(buffer, s3, tmp_path):
    url, options = s3.url, s3.options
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
        buffer.backup("s3://no-such-bucket/run", storage_options=s3.options)


@pytest.mark.slow
def test_the_commands(buffer, path, tmp_path, s3):
    from tests.cli.test_commands import run

    url, options = s3.url, s3.options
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
        ("filecache::memory://runs/a", "goes through a cache"),
        ("simplecache::/runs/a", "chained"),
    ],
)
def test_urls_that_fsspec_would_misread_are_refused(buffer, url, message):
    with pytest.raises(ValueError, match=message):
        buffer.backup(url)


def test_a_file_url_may_name_localhost(buffer, tmp_path):
    buffer.backup(f"file://localhost{tmp_path}/saved")
    assert (tmp_path / "saved/owner").exists()
