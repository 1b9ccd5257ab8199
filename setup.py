"""Builds the kernel. Everything else is declared in pyproject.toml.

Without a C compiler, it asks for Zig's from PyPI. These variables are for testing and releasing:

    MMREPLAY_PORTABLE=1          Build the fallbacks: the system calls of macOS, as far as Linux has them, and
                                 the loops for processors that lack CRC or AVX2 instructions.
    MMREPLAY_TARGET=...          Build with Zig for that target, such as aarch64-linux-musl.
    MMREPLAY_NUMPY_HEADERS=...   Use the headers in that folder, which are those of the target's NumPy.
    MMREPLAY_CFLAGS=...          Use these compiler flags in the place of -O3 -g0.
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
SOURCES = runpy.run_path(str(KERNEL / "sources.py"))
HEADERS = sysconfig.get_path("include")


def has_compiler() -> bool:
    """Try the compiler: macOS has a `cc` before it has one, and Linux may have one without a C library."""
    command = [*shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc"), "-E", "-xc", "-"]
    try:
        return not subprocess.run(command, input=b"#include <stdio.h>", capture_output=True).returncode
    except OSError:
        return False


def own_target() -> str:
    """Return Zig's name for this machine."""
    machine = platform.machine().replace("arm64", "aarch64")
    if sys.platform == "darwin":
        return f"{machine}-macos.11.0"
    libc = "gnu.2.17" if platform.libc_ver()[0] == "glibc" else "musl"
    return f"{machine}-linux-{libc}"


TARGET = os.environ.get("MMREPLAY_TARGET") or None  # Without a target, the system's compiler is used.
if TARGET is None and not has_compiler():
    TARGET = own_target()


class Build(build_ext):
    """Builds with the system's compiler, or with Zig if there is a `TARGET`."""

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
        if "macos" in TARGET:
            command += ["-undefined", "dynamic_lookup"]
        subprocess.run([*command, *kernel.sources, "-o", output], check=True)


macros = [
    ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
    ("MM_SOURCES", f"{SOURCES['checksum'](str(KERNEL))}U"),
]
if os.environ.get("MMREPLAY_PORTABLE"):
    macros.append(("MM_PORTABLE", "1"))

kernel = Extension(
    "mmreplay._kernel.core",
    [str(KERNEL / "core.pyx")],
    depends=SOURCES["list_sources"](str(KERNEL)),
    include_dirs=[str(KERNEL), os.environ.get("MMREPLAY_NUMPY_HEADERS") or numpy.get_include()],
    define_macros=macros,
    # No -march: the CRC instructions are chosen at run time, so one build runs on every CPU of its kind.
    # No fused multiply-add: a sum must not depend on which of two loops has made it.
    extra_compile_args=["-ffp-contract=off", *os.environ.get("MMREPLAY_CFLAGS", "-O3 -g0").split()],
)

setup(
    ext_modules=cythonize([kernel], build_dir="build/cython"),
    cmdclass={"build_ext": Build},
    setup_requires=[] if TARGET is None else ["ziglang>=0.14,<0.18"],
)
