"""An SFTP server is trusted only if the user's known hosts have its key."""

from errno import EACCES

import pytest

from mmreplay import errors
from mmreplay.formats import import_data
from tests.helpers import extra, numbered


@pytest.fixture
def back_up(buffer, sftp, tmp_path):
    """Backs up with that text as the user's known hosts. The server has two keys, `first` and `second`."""
    paramiko, file = extra("paramiko"), tmp_path / "home/.ssh/known_hosts"
    first, second = (line.split(" ", 1)[1] for line in file.read_text().splitlines())
    other, name = paramiko.ECDSAKey.generate(), f"[127.0.0.1]:{sftp.relay.port}"
    words = {"first": first, "second": second, "other": f"{other.get_name()} {other.get_base64()}"}
    buffer.task("a").extend(numbered(0, 10))

    def call(text, **options):
        file.write_text(text.format(name=name, hashed=paramiko.HostKeys.hash_host(name), **words))
        return buffer.backup(sftp.url, storage_options=sftp.options | options)

    return call


@pytest.mark.parametrize(
    "text",
    [
        "{name} {second}",
        "{hashed} {first} a comment",
        "elsewhere,[127.0.0.?]:* {first}",
        "127.0.0.1 {first}",
        "junk\n|1|junk a b\n@cert-authority * {other}\n\n{name} {other}\n{name}\t{first}",
    ],
)
def test_a_known_server_is_used(back_up, text):
    assert back_up(text).number == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a known host"),
        ("#,{name} {first}\n[127.0.0.1]:1 {first}", "not a known host"),
        ("*,!*127.0.0.1* {first}", "not a known host"),
        ("{name} {other}\n127.0.0.1 {first}", "may be another server"),
        ("{name} {first}\n@revoked * {first}", "revoked"),
    ],
)
def test_any_other_is_refused_before_logging_in(back_up, sftp, monkeypatch, text, message):
    logins = []
    monkeypatch.setattr(extra("paramiko").Transport, "auth_publickey", lambda *given: logins.append(given))
    with pytest.raises(errors.StorageError, match=message) as failure:
        back_up(text)
    assert (failure.value.errno, sftp.relay.accepted, logins) == (EACCES, 1, [])


def test_another_file_takes_the_place_of_the_usual_ones(back_up, tmp_path):
    (own := tmp_path / "own").write_text((tmp_path / "home/.ssh/known_hosts").read_text())
    assert back_up("", known_hosts=own).number == 1
    with pytest.raises(errors.StorageError, match="not a known host"):
        back_up("{name} {first}", known_hosts=tmp_path / "absent")


def test_a_chained_url_is_checked_too(sftp, tmp_path):
    (tmp_path / "home/.ssh/known_hosts").unlink()
    with pytest.raises(errors.StorageError, match="not a known host"):
        import_data(
            f"zip://a.npz::{sftp.url}/a.zip", tmp_path / "new", storage_options={"sftp": sftp.options}
        )
