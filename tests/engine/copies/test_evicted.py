"""A snapshot or backup has no byte of the steps that were evicted or cleared."""

import numpy as np
import pytest

import mmreplay as mr
from tests.helpers import assert_same, contents, extra, read_all

SIDE = 8
PLAIN = {"shape": SIDE**2, "dtype": "uint8"}
KINDS = {
    "plain": mr.Field(**PLAIN),
    "mutable": mr.Field(**PLAIN, mutable=True),
    "compressed": mr.Field(**PLAIN, codec="zstd"),
    "deduplicated": mr.Field(**PLAIN, dedupe=True),
    "stacked": mr.Field((3, SIDE**2), "uint8", dedupe=True, stack=3, codec="zstd"),
    "text": mr.Field((), str),
    "ragged": mr.Field((None,), "uint8"),
    "png": mr.Field((SIDE, SIDE), "uint8", codec="png"),
}


def secret(number):
    """Random bytes, which no codec changes."""
    return np.random.default_rng(number).integers(0, 256, SIDE**2, np.uint8)


def value(kind, step):
    if kind == "stacked":
        return np.stack([secret(step + offset) for offset in range(3)])
    if kind == "text":
        return secret(step // 2).tobytes().hex()  # Two rows share an entry.
    return secret(step).reshape(SIDE, SIDE) if kind == "png" else secret(step)


def trace(kind, step):
    """Some bytes that lie on the disk for the sake of this step, and of no later one but a text's twin."""
    if kind == "text":
        return value(kind, step).encode()
    return secret(step).tobytes()


def write(task, kind, start, stop):
    task.extend(x=[value(kind, step) for step in range(start, stop)])


def stored_traces(kind, path, steps):
    """The steps whose bytes are in a buffer's files."""
    files = contents(path, runtime=True).values()
    if kind != "png":
        return [step for step in steps if any(trace(kind, step) in content for content in files)]
    decode = extra("imagecodecs").png_decode
    images = [b"\x89PNG" + part for content in files for part in content.split(b"\x89PNG")[1:]]
    found = {decode(image).tobytes() for image in images}
    return [step for step in steps if secret(step).tobytes() in found]


@pytest.mark.parametrize(
    ("kind", "how"),
    [(kind, "evict") for kind in KINDS] + [(kind, "clear") for kind in ("plain", "stacked", "text")],
)
@pytest.mark.slow
def test_a_copy_has_only_the_stored_steps(buffer, path, tmp_path, kind, how):
    if kind == "png":
        extra("imagecodecs")
    task = buffer.task("a", capacity=21, fields={"x": KINDS[kind]})
    write(task, kind, 0, 100)
    if how == "clear":
        task.clear()
    expected = list(range(task.start, 100))
    if kind == "text" and expected:
        expected.insert(0, task.start - 1)
    buffer.flush()
    assert len(stored_traces(kind, path, range(100))) > len(expected)

    buffer.snapshot(tmp_path / "snapshot")
    with mr.open(path, "r") as reader:
        reader.backup(tmp_path / "backup")
    mr.restore(tmp_path / "backup", tmp_path / "restored").close()
    for copy in ("snapshot", "backup", "restored"):
        assert stored_traces(kind, tmp_path / copy, range(100)) == expected
    before = read_all(buffer)
    write(task, kind, 100, 110)
    for copy in ("snapshot", "restored"):
        with mr.open(tmp_path / copy) as opened:
            assert_same(read_all(opened), before)
            write(opened["a"], kind, 100, 110)
            assert_same(read_all(opened), read_all(buffer))
            assert opened.verify() == []


def test_the_index_and_the_priorities_of_evicted_steps_are_left_out(buffer, tmp_path):
    task = buffer.task("a", capacity=10)
    task.prioritize(1.0)
    task.extend(x=np.arange(10))
    task.update_priorities(np.arange(10), np.arange(10) + 1.0)
    task.extend(x=np.arange(6))
    buffer.snapshot(tmp_path / "snapshot")
    for name, row_bytes, rows in (("links/c.0.0", 16, 5), ("forward/c.0", 4, 6), ("priorities/c.0", 4, 6)):
        assert not any((tmp_path / "snapshot/a/_index" / name).read_bytes()[: rows * row_bytes])
    with mr.restore(tmp_path / "snapshot", tmp_path / "restored") as restored:
        assert_same(*(own["a"].sample(50, pick=mr.Prioritized()) for own in (restored, buffer)))


@pytest.mark.parametrize("how", ["evict", "clear"])
def test_the_labels_of_evicted_episodes_are_left_out(buffer, tmp_path, how):
    task = buffer.task("a", capacity=20)
    for episode in range(10):
        task.extend(x=np.arange(2), terminals=[False, True])
        task.label([2 * episode], patient=f"name-{episode}.")
    task.discard([2])
    task.extend(x=np.arange(3), terminals=[False] * 3)
    if how == "clear":
        task.clear()
    buffer.backup(tmp_path / "backup")
    sent = b"".join(contents(tmp_path / "backup").values())
    found = [episode for episode in range(10) if f"name-{episode}.".encode() in sent]
    assert found == ([] if how == "clear" else list(range(2, 10)))
    with mr.restore(tmp_path / "backup", tmp_path / "restored") as restored:
        assert_same(read_all(restored), read_all(buffer))  # What is left of the discarded one stays out.
