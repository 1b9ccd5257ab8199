"""Builds the kernel. Everything else is declared in pyproject.toml.

Without a C compiler, it asks for Zig's from PyPI. These variables are for testing and releasing:

    MMREPLAY_PORTABLE=1   use the ways of macOS on Linux too, as far as Linux has them
    MMREPLAY_TARGET=...   build with Zig for that target, such as aarch64-linux-musl
    MMREPLAY_NUMPY_HEADERS=...   those of the target's NumPy
    MMREPLAY_CFLAGS=...   in the place of -O3 -g0
"""

import os
import platform
import runpy
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

if sys.byteorder != "little" or sys.maxsize < 2**32 or sys.implementation.name != "cpython":
    sys.exit("mmreplay needs CPython on a 64-bit little-endian machine.")
if sys.platform in ("win32", "cygwin"):
    sys.exit("mmreplay does not run on Windows. Use WSL 2, with the buffer on its Linux file system.")
if sys.platform not in ("linux", "darwin"):
    sys.exit(f"mmreplay runs on Linux and macOS. It needs locks that {sys.platform} does not have.")

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNEL = Path("mmreplay/_kernel")
SOURCES = runpy.run_path(str(KERNEL / "sources.py"))["checksum"](str(KERNEL))
HEADERS = sysconfig.get_path("include")


def has_compiler() -> bool:
    """By trying it: macOS has a `cc` before it has a compiler, and Linux may have one without a C library."""
    command = [*shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc"), "-E", "-xc", "-"]
    try:
        return not subprocess.run(command, input=b"#include <stdio.h>", capture_output=True).returncode
    except OSError:
        return False


def own_target() -> str:
    machine = platform.machine().replace("arm64", "aarch64")
    if sys.platform == "darwin":
        return f"{machine}-macos.11.0"
    return f"{machine}-linux-{'gnu.2.17' if platform.libc_ver()[0] == 'glibc' else 'musl'}"


TARGET = os.environ.get("MMREPLAY_TARGET") or (None if has_compiler() else own_target())


class Build(build_ext):
    def build_extension(self, kernel: Extension) -> None:
        if not Path(HEADERS, "Python.h").exists():
            sys.exit(f"mmreplay is built with Python's headers, which {HEADERS} lacks. Install python3-dev.")
        if TARGET is None:
            super().build_extension(kernel)
            return
        output = Path(self.get_ext_fullpath(kernel.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "ziglang", "cc", "-target", TARGET, "-shared", "-fPIC", "-s", "-w"]
        command += ["-DNDEBUG", "-fwrapv", "-fvisibility=hidden", *kernel.extra_compile_args]
        command += [f"-D{name}={value}" for name, value in kernel.define_macros]
        command += [f"-I{folder}" for folder in (*kernel.include_dirs, HEADERS)]
        command += ["-undefined", "dynamic_lookup"] * ("macos" in TARGET)
        subprocess.run([*command, *kernel.sources, "-o", output], check=True)


kernel = Extension(
    "mmreplay._kernel.core",
    [str(KERNEL / "core.pyx")],
    depends=sorted(str(path) for pattern in ("*.h", "*.pxi") for path in KERNEL.glob(pattern)),
    include_dirs=[str(KERNEL), os.environ.get("MMREPLAY_NUMPY_HEADERS") or numpy.get_include()],
    define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"), ("MM_SOURCES", f"{SOURCES}U")]
    + [("MM_PORTABLE", "1")] * bool(os.environ.get("MMREPLAY_PORTABLE")),
    # No -march: the CRC instructions are chosen at run time, so one build runs on every CPU of its kind.
    # No fused multiply-add: a sum must not depend on which of two loops has made it.
    extra_compile_args=["-ffp-contract=off", *os.environ.get("MMREPLAY_CFLAGS", "-O3 -g0").split()],
)

setup(
    ext_modules=cythonize([kernel], build_dir="build/cython"),
    cmdclass={"build_ext": Build},
    setup_requires=["ziglang>=0.14,<0.18"] * (TARGET is not None),
)
