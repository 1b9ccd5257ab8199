"""JPEG and PNG fields."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import mmreplay as mr
from mmreplay import errors
from mmreplay._codecs import Jpeg
from tests.helpers import ROOT, assert_same, extra


@pytest.fixture(autouse=True)
def library(request):
    extra("simplejpeg")
    if "png" in request.node.name:
        extra("imagecodecs")


def picture(seed, channels=3, height=40, width=56):
    rows, columns, colours = np.ogrid[:height, :width, :channels]
    return (128 + 90 * np.sin(rows / 9 + columns / 13 + colours + seed)).astype(np.uint8)


def file_of(image, format="JPEG", **options):
    Image.fromarray(image.squeeze()).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def stored_files(task, name="x"):
    return task._handle.log().values.read_as_stored((name,), task.start, task.stop).ravel().tolist()


LAYOUTS = {
    "last": (lambda n: picture(n), {}),
    "first": (lambda n: picture(n).transpose(2, 0, 1), {}),
    "grey": (lambda n: picture(n, 1)[..., 0], {}),
    "grey first": (lambda n: picture(n, 1).transpose(2, 0, 1), {}),
    "stacked": (lambda n: np.stack([picture(n), picture(n + 1)]), {"dedupe": True, "stack": 2}),
    "stacked first": (
        lambda n: np.stack([picture(n), picture(n + 1)]).transpose(0, 3, 1, 2),
        {"dedupe": True, "stack": 2},
    ),
    "woven": (
        lambda n: np.dstack([picture(n), picture(n + 1)]),
        {"dedupe": True, "stack": 2, "stack_axis": -1},
    ),
}


@pytest.mark.parametrize("codec", ["jpeg", "png"])
@pytest.mark.parametrize(("make", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(buffer, path, make, options, codec):
    values = np.stack([make(number) for number in range(5)])
    task = buffer.task("a", fields={"x": mr.Field(values.shape[1:], "uint8", codec=codec, **options)})
    task.extend(x=values[:3]), task.add(x=values[3]), task.add(x=values[4])
    found = task.read()["x"]
    assert np.abs(found.astype(int) - values).mean() <= (2 if codec == "jpeg" else 0)
    assert Image.open(io.BytesIO(stored_files(task)[0])).size == (56, 40)
    assert_same(task.read([4, 0, 4])["x"], found[[4, 0, 4]])

    buffer.flush()
    zarr = stock_zarr()
    group = zarr.open_group(path, mode="r", use_consolidated=False)["a"]
    if options:
        frames = [group["_index/frames-0"].oindex[column] for column in group["x"][:5].T]
        assert_same(np.concatenate(frames, axis=1 + group["x"].attrs["stack_axis"]), found)
    else:
        assert_same(group["x"][:5], found)


def stock_zarr():
    """With the codecs registered as the manual says."""
    extra("imagecodecs")
    blocks = (ROOT / "docs/format.md").read_text().split("```python\n")
    exec(next(block for block in blocks if "ArrayBytesCodec" in block).partition("```")[0], {})
    return extra("zarr")


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_png_keeps_16_bits(buffer, channels):
    values = np.random.default_rng(0).integers(0, 1 << 16, (3, 9, 7, channels), np.uint16)
    (task := buffer.task("a", fields={"x": mr.Field(values.shape[1:], "uint16", codec="png")})).extend(
        x=values
    )
    assert_same(task.read()["x"], values)


def test_the_quality(buffer, path):
    sizes = []
    for codec in ("jpeg:30", "JPG", "jpeg:100"):
        (task := buffer.task(codec, fields={"x": mr.Field((40, 56, 3), "uint8", codec=codec)})).add(
            x=picture(0)
        )
        sizes.append(len(stored_files(task)[0]))
    assert sizes == sorted(set(sizes)) and mr.Field((9, 9), "uint8", codec="jpeg:90").codec == "jpeg"
    assert json.loads((path / "JPG/zarr.json").read_text())["attributes"]["features"] == ["images"]


@pytest.mark.parametrize(
    ("shape", "dtype", "codec"),
    [
        ((9, 9), "uint16", "jpeg"),
        ((9,), "uint8", "png"),
        ((4, 9, 9), "uint8", "jpeg"),
        ((9, 9), "f", "png"),
        ((70_000, 9), "uint8", "jpeg"),
        ((9, 9), "uint8", "jpeg:0"),
        ((9, 9), "uint8", "jpeg:x"),
    ],
)
def test_what_a_codec_cannot_hold_is_refused(shape, dtype, codec):
    with pytest.raises(errors.ArgumentError, match=r"(?i)jpeg|png"):
        mr.Field(shape, dtype, codec=codec)


@pytest.mark.parametrize("dedupe", [False, True])
@pytest.mark.parametrize("codec", ["jpeg", "png"])
def test_files_are_stored_as_they_are_through_every_copy(buffer, path, tmp_path, codec, dedupe):
    files = [file_of(picture(number), codec, progressive=number == 1) for number in range(5)]
    task = buffer.task("a", fields={"x": mr.Field((3, 40, 56), "uint8", codec=codec, dedupe=dedupe)})
    task.add(x=files[0]), task.extend(x=[bytearray(files[1]), memoryview(files[2])])
    task.writer(2).add(x=files[3:])
    assert (task[1]["x"].transpose(1, 2, 0) == np.asarray(Image.open(io.BytesIO(files[1])))).all()
    buffer.task("copy").extend_from(task)
    buffer.flush()
    assert mr.repair(path, tmp_path / "repaired") == []
    with mr.open(tmp_path / "repaired") as repaired:
        assert stored_files(task) == stored_files(repaired["a"]) == stored_files(repaired["copy"]) == files
    (plain := buffer.task("plain", fields={"x": mr.Field((3, 40, 56), "uint8")})).extend_from(task)
    assert_same(plain.read(), task.read())


@pytest.mark.parametrize("codec", ["jpeg", "png"])
def test_a_wrong_file_is_refused(buffer, codec):
    task = buffer.task("a", fields={"x": mr.Field((40, 56, 3), "uint8", codec=codec)})
    good, other = file_of(picture(0), codec), "png" if codec == "jpeg" else "jpeg"
    wrong = [b"", b"hello", file_of(picture(0), other), good + bytes(2 << 20)]
    wrong += [file_of(image, codec) for image in (picture(0, 1), picture(0, 3, 56, 40), picture(0, 3, 41))]
    wrong += [good[:size] for size in (*range(1, len(good), 37), -1)]
    for file in wrong:
        with pytest.raises(errors.ArgumentError, match="x is no whole"):
            task.extend(x=[good, file])
    with pytest.raises(errors.ArgumentError, match="mixes"):
        task.extend(x=[good, picture(0)])
    assert task.stop == 0


def test_a_header_decides_no_allocation(path):
    file = bytearray(file_of(picture(0), progressive=True))
    with mr.open(path) as buffer:
        buffer.task("a", fields={"x": mr.Field((40, 56, 3), "uint8", codec="jpeg")}).extend(x=[file, file])
    pack, size = path / "a/x/c.0.0.0.0", bytes([0, 40, 0, 56])
    pack.write_bytes(pack.read_bytes().replace(b"\x08" + size, b"\x08\xff\0\xff\0", 1))
    with mr.open(path) as buffer:
        with pytest.raises(errors.DamagedError, match=r"step 0 .* are \(65280, 65280, 3\)"):
            buffer["a"].read()
        assert [damage.steps for damage in buffer.verify()] == [range(1)]


def test_next_obs_is_neither_encoded_nor_stored(buffer, monkeypatch, tiny_chunks):
    calls, encode = [], Jpeg.encode
    monkeypatch.setattr(Jpeg, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    field = mr.Field((40, 56, 3), "uint8", codec="jpeg", dedupe=True)
    task = buffer.task("a", capacity=400, fields={"obs": field, "next_obs": field})
    with task.writer(2) as writer:
        for number in range(50):
            writer.add(
                obs=[picture(number), picture(-number - 1)],
                next_obs=[picture(number + 1), picture(-number - 2)],
            )
    batch = task.read()
    assert len(calls) == 102 and (batch["obs"][2:] == batch["next_obs"][:-2]).all()
    frames = [task._handle.log().frames((name,)).references(batch["ids"]) for name in ("obs", "next_obs")]
    assert len(np.unique(frames)) == 102
    for _ in range(900):  # A picture that stays is stored again whenever it is out of reach.
        task.add(obs=picture(0), next_obs=picture(0))
    buffer.flush()
    assert len(calls) < 300 and buffer.verify() == [] and (task.read()["obs"] == batch["obs"][0]).all()


def test_without_the_library_only_pixels_are_refused(path):
    with mr.open(path) as buffer:
        buffer.task(
            "a", fields={"x": mr.Field((40, 56, 3), "uint8", codec="jpeg"), "y": mr.Field((), int)}
        ).add(x=picture(0), y=5)
    program = f"""
import sys; sys.modules["simplejpeg"] = None
import mmreplay as mr
buffer = mr.open({str(path)!r})
print(buffer.verify(), buffer["a"].read(fields="y")["y"])
buffer["a"].read()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "[] [5]\n" and "MissingExtraError: JPEG (the extra images)" in result.stderr
