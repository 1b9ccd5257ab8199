"""Web servers that fail, refuse, trickle or stall."""

import io
import itertools
import shutil
import time
from errno import EACCES, EIO

import numpy as np
import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._remote import files as remote_files
from mmreplay.formats import export_data, import_data
from tests.formats.data import steps
from tests.helpers import extra


@pytest.fixture(autouse=True)
def _served(buffer, web, tmp_path, monkeypatch):
    """The server has a file, an archive, a Zarr store and two backups, of 9 and 18 steps."""
    monkeypatch.setattr(remote_files, "_RETRY_DELAYS_S", (0, 0, 0))
    monkeypatch.setenv("MMREPLAY_CACHE_DIR", str(tmp_path / "cache"))
    buffer.task("a").extend(steps())
    export_data(buffer, web.folder / "a.npz")
    export_data(buffer, web.folder / "a.zarr")
    shutil.make_archive(web.folder / "a", "zip", web.folder, "a.npz")
    buffer.backup(web.folder / "run")
    buffer["a"].extend(steps())
    buffer.backup(web.folder / "run")


@pytest.mark.parametrize("url", ["{}/a.npz", "{}/a.zarr", "zip://a.npz::simplecache::{}/a.zip"])
def test_a_busy_server_is_asked_again(web, tmp_path, url):
    requests = itertools.count()
    web.intercept = lambda _: 503 if next(requests) < 3 else None
    assert import_data(url.format(web.url), tmp_path / "new").steps == 9


@pytest.mark.parametrize(("status", "errno"), [(503, EIO), (429, EIO), (403, EACCES), (401, EACCES)])
@pytest.mark.parametrize("url", ["{}/a.npz", "zip://a.npz::{}/a.zip", "simplecache::{}/a.npz"])
def test_a_failure_is_not_taken_for_absence(web, tmp_path, url, status, errno):
    web.intercept = lambda request: None if "/a.npz/" in request.path else status
    with pytest.raises(errors.StorageError, match=f"Error: {status}") as failure:
        import_data(url.format(web.url), tmp_path / "new")
    assert (failure.type, failure.value.errno) == (errors.StorageError, errno)


@pytest.mark.parametrize("status", [400, 403, 405])
def test_a_store_is_found_though_its_folder_is_refused(web, tmp_path, status):
    web.intercept = lambda request: status if request.path.endswith("/a.zarr") else None
    assert import_data(f"{web.url}/a.zarr", tmp_path / "new").steps == 9


@pytest.mark.parametrize("named", ["1", "2"])
def test_a_failure_hides_no_backup(web, named):
    """A job that finds no backup starts afresh, and one that finds an older one goes back to it."""
    (web.folder / "run/newest").write_text(named)
    web.intercept = lambda request: 503 if request.path.endswith("2.json") else None
    with pytest.raises(errors.StorageError, match="Error: 503") as failure:
        mr.open(f"{web.url}/run", "r")
    assert failure.type is errors.StorageError


def test_a_server_may_forbid_what_it_lacks(web):
    """A public bucket does, unless it may be listed."""
    web.intercept = lambda request: None if (web.folder / request.path[1:]).is_file() else 403
    with mr.open(f"{web.url}/run", "r") as far:
        assert len(far["a"]) == 18


def test_a_download_may_take_longer_than_any_limit(web, tmp_path, monkeypatch):
    def trickle(request):
        if request.command == "HEAD":
            return None
        request.send_response(200)
        request.send_header("Content-Length", str(len(content)))
        request.end_headers()
        for part in (content[:100], content[100:]):
            time.sleep(0.1)
            request.wfile.write(part)
        return True

    aiohttp, content = extra("aiohttp"), (web.folder / "a.npz").read_bytes()
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.05))
    extra("fsspec.implementations.http").HTTPFileSystem.clear_instance_cache()
    web.intercept = trickle
    assert import_data(f"{web.url}/a.npz", tmp_path / "new").steps == 9


def test_a_silent_server_is_an_error(web, tmp_path):
    web.intercept = lambda request: request.connection.recv(1) == b""
    with pytest.raises(errors.StorageError, match="Timeout") as failure:
        import_data(f"{web.url}/a.npz", tmp_path / "new", storage_options={"timeout": 0.05})
    assert failure.type is errors.StorageError


@pytest.mark.parametrize("headers", [{}, {"ETag": '"1"'}])
def test_a_query_may_choose_the_file(web, tmp_path, headers):
    def answer(request):
        number = int(request.path.partition("id=")[2][0]) + len(changes)
        np.savez(file := io.BytesIO(), **steps() | {"rewards": np.full(9, number)})
        request.send_response(200)
        for name, value in (headers | {"Content-Length": str(file.tell())}).items():
            request.send_header(name, value)
        request.end_headers()
        request.wfile.write(file.getvalue() if request.command == "GET" else b"")
        return True

    def take(query, append=True):
        return import_data(f"{web.url}/get?{query}", tmp_path / "new", append=append)

    web.intercept, changes = answer, []
    take("id=1&X-Amz-Signature=a")
    assert not take("id=1", append=False).is_new
    with pytest.raises(errors.ExistsError, match="--append"):
        take("id=2", append=False)
    take("id=2")
    take("id=2&token=b")
    changes += ["one", "another"]
    with pytest.raises(errors.ExistsError, match="has changed"):
        take("sig=c&id=1")
    with mr.open(tmp_path / "new", "r") as imported:
        assert imported["get"].read()["rewards"].tolist() == [1] * 9 + [2] * 9
