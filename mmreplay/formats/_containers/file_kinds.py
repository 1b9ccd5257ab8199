"""Telling a file's kind, which is a phrase that messages show, such as "HDF5" or "an Arrow stream"."""

import re

from mmreplay.formats._containers import pickles
from mmreplay.formats._containers.file_io import is_hdf5

OLD_TORCH = "PyTorch's old format"
TEXT_KINDS = ("CSV", "TSV", "JSON")
KNOWN = "HDF5, npz, pickle, Zarr, Parquet, Arrow, PyTorch's files, and tables named .csv, .tsv or .jsonl"
# In a folder, a file of no known kind is an error if it has one of these suffixes, and is skipped otherwise.
DATA_SUFFIXES = (".h5", ".hdf5", ".npz", ".npy", ".parquet", ".arrow", ".pkl", ".pickle", ".pt", ".pth")

_KINDS_BY_MAGIC = {
    b"PK\x03\x04": "zip",
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "an Arrow stream",
    pickles.OLD_TORCH_MAGIC: OLD_TORCH,
    pickles.NPY_MAGIC: "npy",
    **dict.fromkeys([b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", *pickles.COMPRESSED], "pickle"),
}
_TEXT_NAME = re.compile(
    r".*\.(?:(?P<CSV>csv|txt)|(?P<TSV>tsv|tab)|(?P<JSON>jsonl?|ndjson))(?P<compressed>\.(gz|bz2|xz))?",
    re.IGNORECASE | re.DOTALL,
)


def kind_of(name: str, head: bytes) -> str | None:
    """Return the kind that a file's first bytes show, or for text its name. An empty file has none."""
    if not head:
        return None
    kind = next((kind for magic, kind in _KINDS_BY_MAGIC.items() if head.startswith(magic)), None)
    if kind is None and is_hdf5(head):
        return "HDF5"
    # Anything that is compressed has the kind "pickle" so far, but its name may say that it is text.
    text = _TEXT_NAME.fullmatch(name)
    if text and (kind is None or (kind == "pickle" and text["compressed"])):
        return next(text_kind for text_kind in TEXT_KINDS if text[text_kind])
    if kind is None and name.endswith((".pkl", ".pickle", ".p")):  # The oldest pickles have no signature.
        return "pickle"
    return kind
