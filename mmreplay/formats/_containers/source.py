"""A file, folder or URL to import from: what lies there, and each file as a tree."""

import hashlib
import json
import os
import posixpath
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from errno import EACCES, EISDIR, ENOENT, ENOTDIR
from functools import partial
from typing import IO, Any

import numpy as np

from mmreplay._files.checksum import checksum
from mmreplay._remote.files import RemoteFiles
from mmreplay._util.classes import Closing
from mmreplay._util.imports import importing
from mmreplay._util.urls import redact_url, url_identity
from mmreplay.errors import FormatError, NotFoundError, StorageError
from mmreplay.formats._containers import npz, pickles, torch_files, web
from mmreplay.formats._containers.file_io import HEAD_BYTES, is_hdf5, reading_as
from mmreplay.formats._containers.scratch import ScratchFolder

_KINDS = {
    b"PK\x03\x04": "zip",
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "an Arrow stream",
    torch_files.OLD_MAGIC: "PyTorch's old format",
    pickles.NPY_MAGIC: "npy",
    **dict.fromkeys([b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", *pickles.COMPRESSED], "pickle"),
}
_SUFFIXES = (".h5", ".hdf5", ".npz", ".npy", ".parquet", ".arrow", ".pkl", ".pickle", ".pt", ".pth")
_TEXT = re.compile(r".*\.(?:(csv|txt)|(tsv|tab)|jsonl?|ndjson)(\.(gz|bz2|xz))?", re.IGNORECASE | re.DOTALL)
_TEXT_KINDS = ("CSV", "TSV", "JSON")
_ZARR_ROOTS = (".zgroup", "zarr.json")
_KNOWN = "HDF5, npz, pickle, Zarr, Parquet, Arrow, PyTorch's files, and tables named .csv, .tsv or .jsonl"
_OPEN_AT_ONCE = 3


def natural_sort_key(name: str) -> list[Any]:
    """A key by which episode_2 comes before episode_10."""
    return [
        int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,30})", name, flags=re.ASCII))
    ]


class ImportSource(Closing):
    """`files` are all that it holds. A tree stays valid until a few others have been opened."""

    def __init__(
        self, url: str, storage_options: Mapping[str, Any] | None, named: Collection[str] = ()
    ) -> None:
        """`named` are arrays that the user knows it to have."""
        self._place = place = RemoteFiles(url, storage_options)
        self.name, self.root = place.name, place.root
        self.address = place.root if place.is_local else url_identity(url)  # The same however it was typed.
        self.basename = posixpath.basename(redact_url(place.root).rstrip("/"))
        self.is_download = place.is_web
        self.notes: dict[str, None] = {}
        self.scratch = ScratchFolder()
        self._trees: dict[str, tuple[Any, ExitStack]] = {}
        self._converted: dict[str, str] = {}
        self._data_files: list[str] = []
        self._stamp = self._digest = ""
        with ExitStack() as on_failure, reading_as(self.name, "a file or folder"):
            on_failure.enter_context(self)
            served = self._download(named) if place.is_web else None
            try:
                info = self._place.info(self.root)
            except NotFoundError as error:
                raise NotFoundError(ENOENT, f"there is no file {self.name}") from error
            self.is_folder = info["type"] == "directory"
            self._infos = self._listing() if self.is_folder else {self.root: self._followed(info)}
            self.files = sorted(
                (name for name in self._infos if not self._is_hidden(name)), key=natural_sort_key
            )
            if not self.files:
                raise NotFoundError(ENOENT, f"{self.name} holds no file")
            if served is not None:
                self._stamp = _stamp({"": served}) if "ETag" in served else self.digest()
            on_failure.pop_all()

    def _download(self, named: Collection[str]) -> dict[str, Any]:
        """From then on, the source is the copy. Returns what the server says of a single file."""
        os.mkdir(folder := self.scratch.path())
        path = os.path.join(folder, self.basename.lstrip(".") or "data")
        refusal = None
        with self._place as place:
            try:
                info = place.info(place.root)
            except StorageError as error:
                if error.errno not in (ENOENT, EACCES):
                    raise
                # A server may refuse a store's folder, and yet serve the files in it.
                info, refusal = {"mimetype": "text/html"}, error if error.errno == EACCES else None
            if info.get("mimetype") != "text/html":
                place.download(place.root, path)
            elif web.download_store(place, path, named, self.note):
                info = {}
            else:
                raise refusal or NotFoundError(
                    ENOENT, f"{self.name} is neither a file of data nor a Zarr store"
                )
        self._place, self.root = RemoteFiles(path, None), os.path.realpath(path)
        return info

    def _listing(self) -> dict[str, Any]:
        if self._place.is_local:
            return dict(self._local_files(self.root, ()))
        return dict(self._place.files(self.root, self._is_hidden))

    def _local_files(self, folder: str, above: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        """Through links too, which fsspec does not enter."""
        if (real := os.path.realpath(folder)) not in above:
            for info in self._place.listing(folder):
                if self._is_hidden(name := info["name"]):
                    continue
                if os.path.isdir(name):
                    yield from self._local_files(name, (*above, real))
                else:
                    yield name, self._followed(info)

    def _followed(self, info: dict[str, Any]) -> Any:
        """A link has a time of its own, which stays when its file changes."""
        is_link = self._place.is_local and info["islink"]
        return self._place.info(os.path.realpath(info["name"])) if is_link else info

    def _is_hidden(self, name: str) -> bool:
        parts = name.removeprefix(self.root).split("/")
        return any(part.startswith((".", "__MACOSX")) and not part.startswith(".z") for part in parts)

    def note(self, text: str) -> None:
        """Something for the user to know. It is said once."""
        self.notes[text] = None

    def stamp(self) -> str:
        """Changes when the files do."""
        return self._stamp or _stamp({name.removeprefix(self.root): self._infos[name] for name in self.files})

    def digest(self) -> str:
        """Of the content, so that a copy has the same. Empty where that would take a download of its own."""
        if self._place.is_local and not self._digest:
            digest = hashlib.sha256()
            for file in self.files:
                with reading_as(self.shown(file), "a file"), open(file, "rb") as opened:
                    sums = list(map(_sums, iter(partial(opened.read, 1 << 18), b"")))
                digest.update(repr((file.removeprefix(self.root), sums)).encode())
            self._digest = digest.hexdigest()[:32]
        return self._digest

    def shown(self, file: str) -> str:
        return self.name.rstrip("/") + file.removeprefix(self.root) if self.is_folder else self.name

    # Finding files

    def folder_with(self, marker: str) -> str | None:
        """The one folder that has a file at that relative path, if any has."""
        found = [file.removesuffix(f"/{marker}") for file in self.files if file.endswith(f"/{marker}")]
        tops = [folder for folder in found if not any(folder.startswith(f"{other}/") for other in found)]
        if len(tops) > 1:
            raise FormatError(
                f"{self.name} holds {len(tops)} data sets; import one, such as {self.shown(tops[0])}"
            )
        return tops[0] if tops else None

    def under(self, folder: str) -> list[str]:
        return [file for file in self.files if file.startswith(f"{folder}/")]

    def kind(self, file: str) -> str | None:
        with reading_as(self.shown(file), "a file"), self.open(file) as opened:
            head = opened.read(HEAD_BYTES)
        kind = next((kind for magic, kind in _KINDS.items() if head.startswith(magic)), None)
        if kind is None and is_hdf5(head):
            return "HDF5"
        if head and kind in (None, "pickle") and (text := _TEXT.fullmatch(file)) and (text[3] or not kind):
            return "CSV" if text[1] else "TSV" if text[2] else "JSON"
        # The oldest pickles have no mark.
        return "pickle" if kind is None and head and file.endswith((".pkl", ".pickle")) else kind

    def data_files(self) -> list[str]:
        """The files that hold trees. A Zarr store counts as one, and so does a folder of `.npy` arrays."""
        self._data_files = self._data_files or self._find_data_files()
        return self._data_files

    def _find_data_files(self) -> list[str]:
        for marker in _ZARR_ROOTS:
            if self.is_folder and (store := self.folder_with(marker)):
                return [store]
        kinds = {file: self.kind(file) for file in self.files}
        # Beside arrays, text is a log or a description; and beside tables, a .json or .txt is.
        ranks = {
            f: (kind in _TEXT_KINDS) + f.endswith((".json", ".txt")) for f, kind in kinds.items() if kind
        }
        kinds |= {file: None for file, rank in ranks.items() if rank > min(ranks.values())}
        for file in (file for file, kind in kinds.items() if kind is None):
            if not self.is_folder or file.endswith(_SUFFIXES):
                fault = "is no data set of a known kind" if self._infos[file]["size"] else "is empty"
                raise FormatError(f"{self.shown(file)} {fault}; {_KNOWN} are read")
            self.note(
                f"passed over {posixpath.basename(file)}" if len(kinds) < 20 else "passed over other files"
            )
        found = [file for file, kind in kinds.items() if kind]
        if not found:
            raise FormatError(f"{self.name} holds no data set of a known kind")
        if self.is_folder and all(kinds[file] == "npy" for file in found) and self._is_array(found[0]):
            return list(dict.fromkeys(map(posixpath.dirname, found)))
        return found

    def _is_array(self, file: str) -> bool:
        with reading_as(self.shown(file), "npy"), self.open(file) as opened:
            return not pickles.npy_header(opened)[2].hasobject

    # Reading them

    def open(self, file: str) -> IO[bytes]:
        return open(file, "rb") if self._place.is_local else self._place.open(file)

    def size(self, file: str) -> int:
        return int(self._infos[file]["size"])

    def json_lines(self, file: str) -> list[Any]:
        with reading_as(self.shown(file), "JSON Lines"):
            return [json.loads(line) for line in self._place.read(file).splitlines() if line.strip()]

    def json(self, file: str) -> Any:
        """None if there is no such file."""
        with reading_as(self.shown(file), "JSON"):
            try:
                return json.loads(self._place.read(file))
            except StorageError as error:
                if error.errno not in (ENOENT, EISDIR, ENOTDIR):
                    raise
        return None

    def tree(self, file: str) -> Any:
        """Mostly nested mappings of columns, but a pickle may hold anything."""
        if file not in self._trees:
            if len(self._trees) == _OPEN_AT_ONCE:
                self._trees.pop(next(iter(self._trees)))[1].close()
            kind = self.kind(file) if file in self._infos else "a folder of arrays"
            with reading_as(self.shown(file), kind or "data"), ExitStack() as closing:
                self._trees[file] = (self._open_tree(file, kind, closing), closing.pop_all())
        self._trees[file] = self._trees.pop(file)
        return self._trees[file][0]

    def _open_tree(self, file: str, kind: str | None, closing: ExitStack) -> Any:
        name = self.shown(file)
        if file not in self._infos:
            inside = [each.removeprefix(f"{file}/") for each in self.under(file)]
            if any(marker in inside for marker in _ZARR_ROOTS):
                return self._zarr(self._place.read, file, inside, closing)
            return {
                each[:-4]: self._open_tree(f"{file}/{each}", "npy", closing)
                for each in inside
                if each.endswith(".npy") and "/" not in each
            }
        opened = closing.enter_context(self.open(file))
        if kind == "HDF5":
            with importing():
                from mmreplay.formats._containers import hdf5

            return hdf5.open_tree(file if self._place.is_local else opened, closing)
        if kind in _TEXT_KINDS:
            kind, opened = "Parquet", closing.enter_context(open(self._as_parquet(file, opened, kind), "rb"))  # noqa: SIM115
        if kind in ("Parquet", "Arrow", "an Arrow stream"):
            with importing():
                from mmreplay.formats._containers import arrow

            return arrow.open_tree(opened, kind, name, self.scratch)
        if kind == "npy":
            return npz.open_array(opened, self.size(file), name, self.scratch)
        if kind == _KINDS[torch_files.OLD_MAGIC]:
            return torch_files.read_old(opened, self.size(file), name)
        if kind != "zip":
            return pickles.read(opened, name)
        archive = closing.enter_context(zipfile.ZipFile(opened))
        members = archive.namelist()
        if roots := [member for member in members if posixpath.basename(member) in _ZARR_ROOTS]:
            root = posixpath.dirname(min(roots, key=len))
            inside = [
                m.removeprefix(root).lstrip("/") for m in members if m.startswith(root) and m[-1] != "/"
            ]
            return self._zarr(_member_reader(archive), root, inside, closing, zipped=name)
        if member := torch_files.pickle_in(members):
            return torch_files.read_zip(archive, member, name, self.scratch, closing)
        if not any(member.endswith(".npy") for member in members):
            raise FormatError(
                f"{name} is a zip archive with neither arrays nor a Zarr store; unpack it first"
            )
        return npz.open_tree(archive, closing, name, self.scratch)

    def _as_parquet(self, file: str, opened: IO[bytes], kind: str) -> str:
        with importing():
            from mmreplay.formats._containers import text_tables

        if file not in self._converted:
            # Under a name of our own, since DuckDB gives a meaning to suffixes, patterns and "key=value".
            if (content := pickles.decompressed(opened)) is opened and self._place.is_local:
                os.symlink(file, path := self.scratch.path())
            else:
                path = self.scratch.copy_of(content)
            text_tables.convert(path, kind, converted := self.scratch.path(), self.shown(file))
            os.remove(path)
            self._converted[file] = converted
        return self._converted[file]

    def _zarr(
        self, read: Callable[..., bytes], root: str, files: list[str], closing: ExitStack, zipped: str = ""
    ) -> Any:
        with importing():
            from zarr.storage import LocalStore

            from mmreplay.formats._containers import zarr_arrays as zarrs
            from mmreplay.formats._containers import zarr_store

        def read_key(key: str, start: int | None = None, end: int | None = None) -> bytes:
            return read(posixpath.join(root, key), start, end)

        store: Any
        if self._place.is_local and not zipped:
            store = LocalStore(root, read_only=True)
        else:
            store = zarr_store.CallbackStore(files, 1 if zipped else self._place.threads, read_key)
            closing.callback(store.close)
        return zarrs.open_tree(store, zipped or self.shown(root), files, read_key)

    def close(self) -> None:
        with self.scratch, self._place:
            while self._trees:
                self._trees.popitem()[1][1].close()


def _sums(block: bytes) -> tuple[int, int, int]:
    """A hash would take longer than the import. A CRC alone is the same for all data that ends in its own."""
    return len(block), checksum(block), int(np.frombuffer(block, "<u8", len(block) // 8).sum())


def _stamp(infos: Mapping[str, Any]) -> str:
    keys = ("size", "mtime", "ETag", "LastModified", "updated", "generation")
    facts = [[name, *(str(info.get(key)) for key in keys)] for name, info in infos.items()]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _member_reader(archive: zipfile.ZipFile) -> Callable[[str, int | None, int | None], bytes]:
    def read(name: str, start: int | None, end: int | None) -> bytes:
        start, end, _ = slice(start, end).indices(archive.getinfo(name).file_size)
        with archive.open(name) as member:
            member.seek(start)
            return member.read(max(end - start, 0))

    return read
