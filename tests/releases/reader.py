"""A reader that follows docs/format.md, with neither mmreplay nor a Zarr library. It checks all checksums."""

import hashlib
import io
import json
import re
import struct
import zlib
from functools import cache

import numcodecs
import numpy as np
import PIL.Image

LOW = 2**30 - 1


def escaped(name):
    """Return the folder name that a task's or a field's name is stored under."""

    def quoted(match):
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))

    if name.lower() in ("zarr.json", "_index", "_runtime", "lost+found"):
        return re.sub("^.", quoted, name)
    anywhere = r'[\x00-\x1f\x7f\ud800-\udfff/\\%:*?"<>|]'
    return re.sub(rf"{anywhere}|\A[.\s]|[.\s]\Z|\A_(?=_)|\.(?=__lock\Z)", quoted, name)


def unsealed(document, *keys):
    """Return those keys of a document, after checking them against its checksum."""
    ours = {key: document[key] for key in keys}
    assert (
        zlib.crc32(json.dumps(ours, sort_keys=True, separators=(",", ":")).encode()) == document["checksum"]
    )
    return ours


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def backed_up_files(folder):
    """Return a function that reads a file of the newest backup in `folder`, by its name."""
    newest = json.loads(max((folder / "manifests").glob("*.json")).read_text())
    manifest = unsealed(newest, "format", "buffer", "taken", "files")

    def read(name):
        content = b""
        for digest, size in manifest["files"][name]["pieces"]:
            piece = (folder / "objects" / digest).read_bytes()
            assert (hashlib.sha256(piece).hexdigest(), len(piece)) == (digest, size)
            content += piece
        return content.ljust(manifest["files"][name]["size"], b"\0")

    return read


def decoded(entry, shape, field):
    """Decode a stored text, ragged value or image."""
    if field["kind"] == "text":
        return np.array(entry[8:].decode())
    if field["kind"] == "ragged":
        return np.frombuffer(entry, field["dtype"], offset=8).reshape(-1, *field["shape"][1:])
    image = np.array(PIL.Image.open(io.BytesIO(entry)), field["dtype"])
    return image if image.shape == tuple(shape) else image.transpose(2, 0, 1)


def tasks(read):
    """Return a buffer's tasks by name. `read(name)` returns the bytes of one of its files."""
    attributes = json.loads(read("zarr.json"))["attributes"]
    catalog = unsealed(attributes["mmreplay"], "format", "uid", "tasks", "next_task_id", "rng_state")
    assert catalog["format"] in (1, 2)
    return {name: Task(cache(read), escaped(name)) for name, _ in catalog["tasks"]}


class Task:
    """Reads the files of one task."""

    def __init__(self, read, folder):
        self.read = lambda name: read(f"{folder}/{name}")
        keys = ("cursor", "synced", "capacity", "attrs", "task", "priorities", "layout")
        attributes = json.loads(self.read("zarr.json"))["attributes"]
        self.record = unsealed(attributes, *keys, *{"features"} & attributes.keys())
        self.ids = range(self.record["cursor"]["start"], self.record["cursor"]["stop"])
        self.layout = self.record["layout"]

    def chunk(self, array, row, chunk_rows, shape):
        return self.read(f"{array}/c.{row // chunk_rows}{'.0' * len(shape)}")

    def plain(self, array, row, chunk_rows, shape, dtype):
        """Return one row of an uncompressed array."""
        rows = np.frombuffer(self.chunk(array, row, chunk_rows, shape), np.dtype(dtype).newbyteorder("<"))
        return rows.reshape(chunk_rows, *shape)[row % chunk_rows]

    def entry(self, array, row, chunk_rows, shape, field):
        """Return one decoded row of an array of packs, and note the bytes that the checksum covers."""
        shard = self.chunk(array, row, chunk_rows, shape)
        offset, size = struct.unpack_from("<QQ", shard, 16 * (row % chunk_rows))
        data = shard[offset : offset + size]
        if field.get("kind"):
            self.covered += data if field["kind"] == "images" else data[8:]
            return decoded(data, shape, field)
        data = numcodecs.get_codec(field["codec"]).decode(data) if field["codec"] else data
        return np.frombuffer(data, field["dtype"]).reshape(shape)

    def index(self, name, id, shape=()):
        return self.plain(f"_index/{name}", id, self.layout["index_chunk_rows"], shape, "uint32").tolist()

    def value(self, field, id):
        """Return one field's value in a step."""
        array, shape, frames = "/".join(map(escaped, field["path"])), list(field["shape"]), field["frames"]
        if field.get("kind") in ("text", "ragged"):
            return self.entry(array, id, field["chunk_rows"], (), field)
        if frames is None and field["codec"] is None:
            return self.plain(array, id, field["chunk_rows"], shape, field["dtype"])
        if frames is None:
            return self.entry(array, id, field["chunk_rows"], shape, field)
        if shape:
            shape[field["stack_axis"]] //= field["stack"]
        stack = [
            self.entry(
                f"_index/frames-{frames['number']}", row, frames["chunk_rows"] * frames["lanes"], shape, field
            )
            for row in self.plain(array, id, field["chunk_rows"], [field["stack"]], "int64")
        ]
        return np.concatenate(stack, field["stack_axis"]) if shape else stack[0]

    def step(self, id):
        """Return a step's values by their paths, after checking its checksums."""
        amends = self.layout["amends"]
        values, digest = {}, 0 if amends is None else self.index(f"amends-{amends}", id)
        for field in self.layout["fields"]:
            self.covered = b""
            values["/".join(field["path"])] = value = self.value(field, id)
            covered = self.covered if field.get("kind") else value.tobytes()
            digest += 0 if field["mutable"] else (2 * field["number"] + 1) * crc32c(covered)
        if any(copied := self.copied(id)):
            digest += crc32c(struct.pack("<2q", *copied))
        if "keep" in self.record["task"]:
            digest -= crc32c(struct.pack("<d", self.score(id)))
        checksum, *words = self.index("links", id, [4])
        previous = self.index("links", id - 1, [4])[0] if id else 0
        assert crc32c(struct.pack("<q5I", id, digest % 2**32, *words, previous)) == checksum
        if "mutable_checksums" in self.layout:
            for field in self.layout["fields"]:
                value = values["/".join(field["path"])]
                checksum += (2 * field["number"] + 1) * crc32c(value.tobytes()) if field["mutable"] else 0
            assert self.index(f"mutable-checksums-{self.layout['mutable_checksums']}", id) == checksum % 2**32
        return values

    def score(self, id):
        return float(self.plain("_index/scores", id, self.layout["index_chunk_rows"], (), "float64"))

    def held_ids(self):
        """Return the ids of the steps that are neither erased nor displaced."""
        ids, keep = list(self.ids), self.record["task"].get("keep")
        if erased := self.layout.get("erased"):
            content = self.read(f"_index/erased-{erased['number']}/c.0.0")
            assert zlib.crc32(content) == erased["crc"]
            ids = [id for id in ids if all(not a <= id < b for a, b in struct.iter_unpack("<2q", content))]
        if keep is None:
            return ids
        offers, cutoff = [], keep["cutoff"]
        for id in ids:
            goes_on = keep["unit"] == "episode" and offers and offers[-1][-1] == id - 1
            if (
                goes_on
                and self.score(id) == self.score(id - 1)
                and not self.index("links", id - 1, [4])[3] >> 31
            ):
                offers[-1].append(id)
            else:
                offers.append([id])
        if cutoff and self.ids.start < cutoff["stop"]:
            offers = [
                each for each in offers if each[0] < cutoff["stop"] or self.score(each[0]) > cutoff["score"]
            ]
        held = []
        for offer in sorted(offers, key=lambda each: -self.score(each[0])):
            if len(held) + len(offer) > keep["capacity"]:
                break
            held += offer
        return sorted(held)

    def copied(self, id):
        """Return the (identity, fingerprint) of a copied step, or zeros for any other."""
        if "identities" not in self.record.get("features", ()):
            return [0, 0]
        return self.plain("_index/identities", id, self.layout["index_chunk_rows"], [2], "int64").tolist()

    def episodes(self):
        """Return the (first id, length) of each episode that has ended and is wholly stored."""
        found = []
        for id in self.ids:
            _, _, first, place = self.index("links", id, [4])
            is_whole = id - first in self.ids and not self.index("links", id - first, [4])[3] & LOW
            if (place >> 31 or self.index("forward", id) >> 31) and is_whole:
                found.append((id - first, (place & LOW) + 1))
        return sorted(found)

    def notes(self, feature):
        """Return the entries of one kind of the task's metadata. A later entry overrides an earlier one."""
        if "note-journals" not in self.record["features"]:
            ours = json.loads(self.read(f"_index/{feature}/zarr.json"))["attributes"]["mmreplay"]
            return [unsealed(ours, "values", "journal", "offset")["values"]]
        content, entries, offset = self.read(f"_index/notes/{feature}"), [], 28
        _, _, committed, checksum = struct.unpack_from("<8sQQI", content)
        assert checksum == zlib.crc32(content[:24])
        while offset < committed:
            size, checksum = struct.unpack_from("<II", content, offset)
            entry, offset = content[offset + 8 : offset + 8 + size], offset + 8 + size
            assert checksum == zlib.crc32(entry)
            entries.append(json.loads(entry))
        return entries

    def mass(self, id):
        """Return a step's `priority ** alpha`."""
        mass = self.plain("_index/priorities", id, max(self.layout["index_chunk_rows"], 32), (), "float32")
        return self.record["priorities"]["largest"] if mass.tobytes() == bytes(4) else float(mass)
