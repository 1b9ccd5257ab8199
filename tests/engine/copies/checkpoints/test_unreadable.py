"""A checkpoint that the system fails to read is not taken for a damaged one."""

import errno

import pytest

import mmreplay as mr
from mmreplay._engine.copies.checkpoints import integrity


def test_a_failed_read_is_told_as_it_is(buffer, monkeypatch):
    def fail(path):
        raise OSError(errno.EMFILE, "Too many open files", path)

    buffer.task("a").extend(x=[1, 2])
    saved = buffer.checkpoint({"model": b"weights"})
    with monkeypatch.context() as patch:
        patch.setattr(integrity, "size_and_crc", fail)
        with pytest.raises(mr.errors.StorageError, match="may be intact") as raised:
            buffer.rewind()
        assert raised.value.errno == errno.EMFILE and not isinstance(raised.value, mr.errors.DamagedError)
        assert [damage.problem for damage in buffer.verify()] == ["unreadable (Too many open files)"]
    assert buffer.rewind() == saved
