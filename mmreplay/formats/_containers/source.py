"""The file, folder or URL that an import reads: listing its files, and opening them."""

import hashlib
import json
import os
import posixpath
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from errno import EISDIR, ENOENT, ENOTDIR
from functools import partial
from typing import IO, Any

import numpy as np

from mmreplay._files.checksum import checksum
from mmreplay._remote.files import RemoteFiles
from mmreplay._util.classes import Closing, lazy_property
from mmreplay._util.imports import importing
from mmreplay._util.urls import redact_url, url_identity
from mmreplay.errors import FormatError, NotFoundError, StorageError
from mmreplay.formats._containers import file_kinds, npz, pickles, values, web
from mmreplay.formats._containers.file_io import HEAD_BYTES, reading_as
from mmreplay.formats._containers.scratch import ScratchFolder

_ZARR_ROOTS = (".zgroup", "zarr.json")
_MAX_OPEN_TREES = 3


def natural_sort_key(name: str) -> list[Any]:
    """Return a key for sorting by which episode_2 comes before episode_10."""
    parts = re.split(r"(\d{1,30})", name, flags=re.ASCII)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


class ImportSource(Closing):
    """A file, folder or URL to import from. What lies on a web server is downloaded first.

    Attributes:
        name: The URL without its credentials, for messages.
        root: The path of the file or folder in its file system.
        basename: The last part of that path.
        address: What identifies the location, however the user has spelled it.
        files: The paths of all files that are not hidden, in natural order.
        is_folder, is_download: Whether it is a folder, and whether it came from a web server.
        notes: The messages for the user. They are the keys of a dict, which serves as an ordered set.
        scratch: A folder for temporary files, which lasts until the source is closed.
    """

    def __init__(
        self,
        url: str,
        storage_options: Mapping[str, Any] | None,
        array_names: Collection[str] = (),
        text_names: Collection[str] = (),
    ) -> None:
        """`array_names` help to find arrays on a web server. A table's columns in `text_names` stay text."""
        self._text_names = text_names
        self._remote = remote = RemoteFiles(url, storage_options)
        self.name, self.root = remote.name, remote.root
        self.address = remote.root if remote.is_local else url_identity(url)
        self.basename = posixpath.basename(redact_url(remote.root).rstrip("/"))
        self.is_download = remote.is_web
        self.notes: dict[str, None] = {}
        self.scratch = ScratchFolder()
        self._trees: dict[str, tuple[Any, ExitStack]] = {}  # The least recently used comes first.
        self._parquet_copies: dict[str, str | None] = {}  # Each table of text is converted only once.
        self._plain: tuple[str, Any] = ("", None)  # The file that `plain_tree` was last asked for.
        self._stamp = self._digest = ""
        with ExitStack() as on_failure, reading_as(self.name, "a file or folder"):
            on_failure.enter_context(self)
            served = self._download(array_names) if self.is_download else None
            try:
                info = self._remote.info(self.root)
            except NotFoundError as error:
                raise NotFoundError(ENOENT, f"there is no file {self.name}") from error
            self.is_folder = info["type"] == "directory"
            self._infos = dict(self._list_files(self.root, info))
            visible = (file for file in self._infos if not self._is_hidden(file))
            self.files = sorted(visible, key=natural_sort_key)
            if not self.files:
                raise NotFoundError(ENOENT, f"{self.name} holds no file")
            if served is not None:  # The copy's own times would differ at each download.
                self._stamp = _stamp_of({"": served}) if "ETag" in served else self.digest()
            on_failure.pop_all()

    def close(self) -> None:
        with self.scratch, self._remote:
            while self._trees:
                _, (_, closing) = self._trees.popitem()
                closing.close()

    def note(self, text: str) -> None:
        """Record a message for the user. A message that is repeated is shown once."""
        self.notes[text] = None

    def name_of(self, file: str) -> str:
        """Return a file's name for messages."""
        return self.name.rstrip("/") + file.removeprefix(self.root) if self.is_folder else self.name

    # Listing the files

    def _download(self, array_names: Collection[str]) -> dict[str, Any]:
        """Download the source, and read from the copy from now on. Return what `web.download` returns."""
        folder = self.scratch.path()
        os.mkdir(folder)
        path = os.path.join(folder, self.basename.lstrip(".") or "data")
        with self._remote as server:
            served = web.download(server, path, array_names, self.note)
        self._remote = RemoteFiles(path, storage_options=None)
        self.root = os.path.realpath(path)
        return served

    def _list_files(self, path: str, info: Any, ancestors: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
        """Yield the path and details of each file at or under `path`, whose own details are `info`.

        Unlike fsspec, this follows local links, except those that lead back to the folders in `ancestors`.
        """
        if not self._remote.is_local:
            yield from self._remote.files(path, self._is_hidden) if self.is_folder else [(path, info)]
        elif not os.path.isdir(path):  # A link's own time stays the same when its file changes.
            yield path, self._remote.info(os.path.realpath(path)) if info["islink"] else info
        elif os.path.realpath(path) not in ancestors:
            for entry in self._remote.listing(path):
                if not self._is_hidden(entry["name"]):
                    yield from self._list_files(entry["name"], entry, (*ancestors, os.path.realpath(path)))

    def _is_hidden(self, path: str) -> bool:
        """Return whether a path is hidden. Zarr's metadata, such as `.zarray`, is not."""
        parts = path.removeprefix(self.root).split("/")
        return any(part.startswith((".", "__MACOSX")) and not part.startswith(".z") for part in parts)

    # Recognising a source that was imported before

    def stamp(self) -> str:
        """Return a hash of the files' names, sizes and times, which changes when the files do."""
        return self._stamp or _stamp_of({f.removeprefix(self.root): self._infos[f] for f in self.files})

    def digest(self) -> str:
        """Return a hash of the content, which a copy shares. Return "" if that would take a download."""
        if self._remote.is_local and not self._digest:
            digest = hashlib.sha256()
            for file in self.files:
                with reading_as(self.name_of(file), "a file"), open(file, "rb") as opened:
                    sums = [_block_sums(block) for block in iter(partial(opened.read, 1 << 18), b"")]
                digest.update(repr((file.removeprefix(self.root), sums)).encode())
            self._digest = digest.hexdigest()[:32]
        return self._digest

    # Finding files

    def folder_with(self, marker: str) -> str | None:
        """Return the outermost folder that has a file at the relative path `marker`, or None if none has.

        Several such folders side by side are several data sets, which is an error.
        """
        found = [file.removesuffix(f"/{marker}") for file in self.files if file.endswith(f"/{marker}")]
        tops = [folder for folder in found if not any(folder.startswith(f"{other}/") for other in found)]
        if len(tops) > 1:
            raise FormatError(
                f"{self.name} holds {len(tops)} data sets; import one, such as {self.name_of(tops[0])}"
            )
        return tops[0] if tops else None

    def files_under(self, folder: str) -> list[str]:
        """Return the files under a folder, at any depth."""
        return [file for file in self.files if file.startswith(f"{folder}/")]

    def kind_of(self, file: str) -> str | None:
        """Return a file's kind, such as "HDF5" or "CSV", or None if it is empty or of no known kind."""
        with reading_as(self.name_of(file), "a file"), self.open(file) as opened:
            return file_kinds.kind_of(file, opened.read(HEAD_BYTES))

    @lazy_property
    def data_files(self) -> list[str]:
        """The paths to give to `open_tree`. A whole Zarr store or folder of `.npy` files counts as one.

        Reading this property raises `FormatError` if the source has no data of a known kind.
        """
        for marker in _ZARR_ROOTS if self.is_folder else ():
            if store := self.folder_with(marker):
                return [store]
        kinds = {file: self.kind_of(file) for file in self.files}
        # Binary files have rank 0, text tables 1, and .json or .txt files 2. Only the files of the lowest
        # rank that is present are data. The others are taken for logs or descriptions.
        ranks = {
            file: int(kind in file_kinds.TEXT_KINDS) + int(file.endswith((".json", ".txt")))
            for file, kind in kinds.items()
            if kind
        }
        lowest = min(ranks.values(), default=0)
        found = []
        for file in self.files:
            if ranks.get(file) == lowest:
                found.append(file)
            elif not self.is_folder or file.endswith(file_kinds.DATA_SUFFIXES):
                fault = "is no data set of a known kind" if self._infos[file]["size"] else "is empty"
                raise FormatError(f"{self.name_of(file)} {fault}; {file_kinds.KNOWN} are read")
            else:
                self.note(f"passed over {posixpath.basename(file) if len(kinds) < 20 else 'other files'}")
        if not found:
            raise FormatError(f"{self.name} holds no data set of a known kind")
        if self.is_folder and all(kinds[file] == "npy" for file in found):
            with reading_as(self.name_of(found[0]), "npy"), self.open(found[0]) as opened:
                _, _, dtype = pickles.npy_header(opened)
            if not dtype.hasobject:  # Otherwise each file holds a pickled data set of its own.
                return list(dict.fromkeys(map(posixpath.dirname, found)))
        return found

    # Reading files

    def open(self, file: str) -> IO[bytes]:
        return open(file, "rb") if self._remote.is_local else self._remote.open(file)

    def size(self, file: str) -> int:
        return int(self._infos[file]["size"])

    def read_json_lines(self, file: str) -> list[Any]:
        """Return the value on each line of a file of JSON Lines."""
        with reading_as(self.name_of(file), "JSON Lines"):
            return [json.loads(line) for line in self._remote.read(file).splitlines() if line.strip()]

    def read_json(self, file: str) -> Any:
        """Return the value in a JSON file, or None if there is no such file."""
        with reading_as(self.name_of(file), "JSON"):
            try:
                return json.loads(self._remote.read(file))
            except StorageError as error:
                if error.errno not in (ENOENT, EISDIR, ENOTDIR):
                    raise
        return None

    def open_tree(self, file: str) -> Any:
        """Open a file as nested mappings of columns. A pickle gives whatever it holds.

        Only the few trees that were asked for last are kept open. An older one can no longer be read.
        """
        if file not in self._trees:
            if len(self._trees) == _MAX_OPEN_TREES:
                _, oldest = self._trees.pop(next(iter(self._trees)))
                oldest.close()
            with ExitStack() as closing:
                self._trees[file] = (self.open_own_tree(file, closing), closing.pop_all())
        self._trees[file] = self._trees.pop(file)  # This moves it to the end.
        return self._trees[file][0]

    def plain_tree(self, file: str) -> Any:
        """Do as `open_tree` does, and replace each pickled object by what it holds."""
        if self._plain[0] != file or file not in self._trees:
            self._plain = (file, values.as_plain(self.open_tree(file), self.name_of(file)))
        return self._plain[1]

    def open_own_tree(self, file: str, closing: ExitStack) -> Any:
        """Do as `open_tree` does, but keep the tree open until `closing` is closed."""
        is_file = file in self._infos
        kind = self.kind_of(file) if is_file else "a folder of arrays"
        with reading_as(self.name_of(file), kind or "data"):
            return self._open_file(file, kind, closing) if is_file else self._open_folder(file, closing)

    def _open_folder(self, folder: str, closing: ExitStack) -> Any:
        """Open a Zarr store, or a folder of `.npy` arrays."""
        names = [file.removeprefix(f"{folder}/") for file in self.files_under(folder)]
        if any(marker in names for marker in _ZARR_ROOTS):
            return self._open_zarr(self._remote.read, folder, names, closing)
        return {
            name.removesuffix(".npy"): self._open_file(f"{folder}/{name}", "npy", closing)
            for name in names
            if name.endswith(".npy") and "/" not in name
        }

    def _open_file(self, file: str, kind: str | None, closing: ExitStack) -> Any:
        where = self.name_of(file)
        opened = closing.enter_context(self.open(file))
        if kind == "HDF5":
            with importing():
                from mmreplay.formats._containers import hdf5

            return hdf5.open_tree(file if self._remote.is_local else opened, closing)
        if kind in file_kinds.TEXT_KINDS:
            converted = self._parquet_copy(file, opened, kind)
            if converted is None:
                opened.seek(0)
                return values.read_json(pickles.decompressed(opened), where)
            opened = closing.enter_context(open(converted, "rb"))  # noqa: SIM115
            kind = "Parquet"
        if kind in ("Parquet", "Arrow", "an Arrow stream"):
            with importing():
                from mmreplay.formats._containers import arrow

            return arrow.open_tree(opened, kind, where, self.scratch)
        if kind == "npy":
            return npz.open_array(opened, self.size(file), where, self.scratch)
        if kind == file_kinds.OLD_TORCH:
            return pickles.read_old_torch(opened, self.size(file), where)
        if kind == "zip":
            return self._open_zip(closing.enter_context(zipfile.ZipFile(opened)), where, closing)
        return pickles.read(opened, where)

    def _open_zip(self, archive: zipfile.ZipFile, where: str, closing: ExitStack) -> Any:
        """Open a zip archive, which may be a Zarr store, a file of PyTorch or an npz."""
        members = archive.namelist()
        if min((info.header_offset for info in archive.infolist()), default=0):  # Only the last is listed.
            raise pickles.several_saves_error(where)
        if roots := [member for member in members if posixpath.basename(member) in _ZARR_ROOTS]:
            root = posixpath.dirname(min(roots, key=len))
            files = [member for member in members if member.startswith(root) and not member.endswith("/")]
            keys = [file.removeprefix(root).lstrip("/") for file in files]
            return self._open_zarr(partial(_read_member, archive), root, keys, closing, zip_name=where)
        if pickled := [member for member in members if re.fullmatch("[^/]*/data[.]pkl", member)]:
            return pickles.read_torch_zip(archive, pickled[0], where, self.scratch, closing)
        if not any(member.endswith(".npy") for member in members):
            raise FormatError(
                f"{where} is a zip archive with neither arrays nor a Zarr store; unpack it first"
            )
        return npz.open_tree(archive, closing, where, self.scratch)

    def _parquet_copy(self, file: str, opened: IO[bytes], kind: str) -> str | None:
        """Convert a table of text to Parquet, and return its path. Return None for JSON that is no table."""
        with importing():
            from mmreplay.formats._containers import text_tables

        if file not in self._parquet_copies:
            # DuckDB gives a meaning to suffixes, patterns and "key=value" in a path, so it gets one of ours.
            content = pickles.decompressed(opened)
            if content is opened and self._remote.is_local:
                text = self.scratch.path()
                os.symlink(file, text)
            else:
                text = self.scratch.copy_of(content)
            converted = self.scratch.path()
            is_table = text_tables.convert_to_parquet(
                text, kind, converted, self.name_of(file), self._text_names
            )
            os.remove(text)
            self._parquet_copies[file] = converted if is_table else None
        return self._parquet_copies[file]

    def _open_zarr(
        self, read: Callable[..., bytes], root: str, keys: list[str], closing: ExitStack, zip_name: str = ""
    ) -> Any:
        """Open the Zarr store at `root`. `read` takes a path and the bounds of a slice.

        `zip_name` is the archive's name for messages, if the store lies in an archive.
        """
        with importing():
            from mmreplay.formats._containers import zarr_store

        def read_key(key: str, start: int | None = None, end: int | None = None) -> bytes:
            return read(posixpath.join(root, key), start, end)

        store: Any = root  # zarr-python reads a local folder by itself.
        if zip_name or not self._remote.is_local:
            store = zarr_store.CallbackStore(keys, 1 if zip_name else self._remote.threads, read_key)
            closing.callback(store.close)
        return zarr_store.open_tree(store, zip_name or self.name_of(root), keys, read_key)


def _block_sums(block: bytes) -> tuple[int, int, int]:
    """Return a block's length, its CRC, and the sum of its 64-bit words.

    A cryptographic hash would take longer than the import. A CRC alone would not do, since it is the same for
    all data that ends in its own CRC.
    """
    return len(block), checksum(block), int(np.frombuffer(block, "<u8", len(block) // 8).sum())


def _stamp_of(infos: Mapping[str, Any]) -> str:
    """Return a hash of the files' names, and of those of their details that change with the content."""
    keys = ("size", "mtime", "ETag", "LastModified", "updated", "generation")
    facts = [[name, *(str(info.get(key)) for key in keys)] for name, info in infos.items()]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _read_member(archive: zipfile.ZipFile, name: str, start: int | None, end: int | None) -> bytes:
    """Return the slice `[start:end]` of a member's content."""
    start, end, _ = slice(start, end).indices(archive.getinfo(name).file_size)
    with archive.open(name) as member:
        member.seek(start)
        return member.read(max(end - start, 0))
