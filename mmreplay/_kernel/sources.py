"""Telling which sources a kernel was built from. `setup.py` runs this file too, so it imports no other."""

import os
import zlib


def checksum(folder: str) -> int | None:
    """Of the kernel's sources in that folder. None if it has none, as in an installed package."""
    names = sorted(name for name in os.listdir(folder) if name.endswith((".pyx", ".pxi", ".h")))
    if "core.pyx" not in names:
        return None
    total = 0
    for name in names:
        if not name.startswith("."):  # Editors keep such files beside those that they have open.
            with open(os.path.join(folder, name), "rb") as file:
                total = zlib.crc32(file.read(), total)
    return total
