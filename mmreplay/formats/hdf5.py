"""HDF5 files."""

import os
from collections.abc import Iterable, Mapping

from mmreplay.arguments import Array
from mmreplay.extras import needing
from mmreplay.formats.files import Location, decoding, replacing

with needing("h5py", "HDF5"):
    import h5py


def load(location: Location, names: Iterable[str]) -> dict[str, Array]:
    """Those of the named arrays that the file has."""
    with decoding(location, "HDF5"), h5py.File(os.path.expanduser(location), "r") as file:
        return {name: file[name][()] for name in names if isinstance(file.get(name), h5py.Dataset)}


def save(location: Location, arrays: Mapping[str, Array], compression: str | None = None) -> None:
    with replacing(location) as staged, h5py.File(staged, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression=compression)
