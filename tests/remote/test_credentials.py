"""No message, traceback, log or stored file has the password or the token of a URL."""

import base64
import logging
import shutil
import traceback
from pathlib import Path

import pytest

import mmreplay as mr
from mmreplay import errors
from mmreplay._cli import main
from mmreplay._remote import files as remote_files
from mmreplay.formats import export_data, import_data
from tests.formats.data import steps
from tests.helpers import contents
from tests.servers import PASSWORD

LOGIN = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()


@pytest.fixture(autouse=True)
def _surroundings(monkeypatch, tmp_path):
    monkeypatch.setattr(remote_files, "_RETRY_DELAYS_S", (0,))
    monkeypatch.setenv("MMREPLAY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("warnings.showwarning", None)  # The command line replaces it.
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def url(buffer, web):
    """Gives the URL of a name on a server that wants both a password and a token."""

    def guard(request):
        is_let_in = request.headers["Authorization"] == LOGIN and request.path.endswith(f"?t={PASSWORD}")
        return None if is_let_in else 401

    buffer.task("a").extend(steps())
    buffer.backup(web.folder / "run")
    export_data(buffer, web.folder / "data.npz")
    shutil.make_archive(web.folder / "all", "zip", web.folder, "data.npz")
    (web.folder / "junk.npz").write_bytes(b"PK\x03\x04 and no more")
    web.intercept = guard
    return lambda name: f"{web.url.replace('//', f'//me:{PASSWORD}@')}/{name}?t={PASSWORD}"


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("repair RUN out", 1),
        ("snapshot RUN out", 1),
        ("backup RUN out", 1),
        ("discard RUN 0", 1),
        ("restore replay.zarr RUN", 1),
        ("copy replay.zarr RUN", 1),
        ("import DATA RUN", 1),
        ("info replay.zarr RUN", 2),
        ("RUN", 2),
        ("info RUN", 0),
        ("info RUN --json", 0),
        ("verify RUN", 0),
        ("episodes RUN", 0),
        ("report RUN -o out.html", 0),
        ("restore RUN out", 0),
        ("copy RUN out", 0),
        ("export RUN out.npz", 0),
        ("import DATA out", 0),
        ("import CACHED out", 0),
    ],
)
def test_commands(url, tmp_path, capsys, caplog, line, status):
    urls = {"RUN": url("run"), "DATA": url("data.npz"), "CACHED": f"simplecache::{url('data.npz')}"}
    with caplog.at_level(logging.DEBUG), pytest.raises(SystemExit) as ended:
        main([urls.get(word, word) for word in line.split()])
    said = "".join(capsys.readouterr())
    assert ended.value.code == status, said
    assert PASSWORD not in said + caplog.text
    for name, content in contents(tmp_path).items():
        assert PASSWORD not in name and PASSWORD.encode() not in content


@pytest.mark.parametrize("status", [None, 401, 404, 503])
def test_tracebacks_and_logs(url, web, caplog, status):
    web.intercept = lambda request: status
    for call in (
        lambda: mr.open(url("absent"), "r"),
        lambda: mr.open([url("run")]),
        lambda: mr.restore(url("absent"), "out"),
        lambda: import_data(url("junk.npz"), "out"),
        lambda: import_data(f"simplecache::{url('junk.npz')}", "out"),
        lambda: import_data(f"zip://absent.npz::{url('all.zip')}", "out"),
    ):
        with caplog.at_level(logging.DEBUG), pytest.raises(mr.Error) as failure:
            call()
        assert PASSWORD not in "".join(traceback.format_exception(failure.value)) + caplog.text


def test_a_login_that_a_library_quotes_without_its_url(s3):
    with pytest.raises(mr.Error) as failure:
        mr.restore(s3.url.replace("//", f"//me:{PASSWORD}@"), "out", storage_options=s3.options)
    assert PASSWORD not in "".join(traceback.format_exception(failure.value))


def test_a_url_that_has_been_a_path_is_no_local_folder(buffer, url, tmp_path):
    for call in (mr.open, buffer.backup, buffer.snapshot):
        with pytest.raises(errors.ArgumentError, match="as a str with http://") as failure:
            call(Path(url("run")))
        assert PASSWORD not in str(failure.value)
    assert not (tmp_path / "http:").exists()
