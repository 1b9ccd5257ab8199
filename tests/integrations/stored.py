"""The checkpoints that the bridges of release 2 stored. `tests/releases/make_bridges.py` describes them."""

import tarfile

from tests.helpers import ROOT


def unpack_release_2(tmp_path, name="bridges"):
    with tarfile.open(ROOT / f"tests/releases/{name}-2.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has none.
        archive.extractall(tmp_path / "stored")
    return tmp_path / "stored"
