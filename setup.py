"""Builds the kernel. Everything else is declared in pyproject.toml."""

import os
import runpy
import sys
from pathlib import Path

if sys.byteorder != "little" or sys.maxsize < 2**32 or sys.implementation.name != "cpython":
    sys.exit("mmreplay needs CPython on a 64-bit little-endian machine.")
if sys.platform in ("win32", "cygwin"):
    sys.exit("mmreplay does not run on Windows. Use WSL 2, with the buffer on its Linux file system.")
if sys.platform != "linux" and not os.environ.get("MMREPLAY_UNTESTED_PLATFORM"):
    sys.exit(
        f"mmreplay supports Linux, and none of its guarantees has been tested on {sys.platform}. "
        "To try building it anyway, set MMREPLAY_UNTESTED_PLATFORM=1."
    )

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

KERNEL = Path("mmreplay/_kernel")
SOURCES = runpy.run_path(str(KERNEL / "sources.py"))["checksum"](str(KERNEL))

kernel = Extension(
    "mmreplay._kernel.core",
    [str(KERNEL / "core.pyx")],
    depends=sorted(str(path) for pattern in ("*.h", "*.pxi") for path in KERNEL.glob(pattern)),
    include_dirs=[str(KERNEL), numpy.get_include()],
    define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"), ("MM_SOURCES", f"{SOURCES}U")],
    # No -march: the CRC instructions are chosen at run time, so one build runs on every CPU of its kind.
    # No fused multiply-add: a sum must not depend on which of two loops has made it.
    extra_compile_args=["-ffp-contract=off", *os.environ.get("MMREPLAY_CFLAGS", "-O3 -g0").split()],
)

setup(ext_modules=cythonize([kernel], build_dir="build/cython"))
