"""Tells which sources a kernel was built from. `setup.py` runs this file too, so it imports no other."""

import glob
import os
import zlib


def list_sources(folder: str) -> list[str]:
    """Return the paths of the Cython and C files in the kernel's folder and its subfolders, in order.

    Hidden files are left out, since editors keep such files beside those that they have open.
    """
    names = glob.glob("**", root_dir=folder, recursive=True)
    return sorted(os.path.join(folder, name) for name in names if name.endswith((".pyx", ".pxi", ".h")))


def checksum(folder: str) -> int | None:
    """Return a CRC of the kernel's sources, or None if the folder has none, as in an installed package."""
    if not os.path.exists(os.path.join(folder, "core.pyx")):
        return None
    total = 0
    for path in list_sources(folder):
        with open(path, "rb") as file:
            total = zlib.crc32(file.read(), total)
    return total
