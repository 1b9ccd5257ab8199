"""Build the source release and the wheels of every system, on one Linux machine, with Zig as the compiler.

    pip install uv auditwheel patchelf wheel
    python scripts/build_wheels.py [--python python3.11 ...] [--out dist] [PLATFORM ...]

The wheels are built from the source release, with this machine's Python headers and each target's NumPy's.
auditwheel must find that a Linux wheel needs no library, and no newer C library, than its name says.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The wheel's tag: (Zig's target, the system in the module's name, a tag that NumPy has wheels for).
PLATFORMS = {
    "manylinux_2_17_x86_64": ("x86_64-linux-gnu.2.17", "x86_64-linux-gnu", "manylinux_2_28_x86_64"),
    "manylinux_2_17_aarch64": ("aarch64-linux-gnu.2.17", "aarch64-linux-gnu", "manylinux_2_28_aarch64"),
    "musllinux_1_2_x86_64": ("x86_64-linux-musl", "x86_64-linux-musl", "musllinux_1_2_x86_64"),
    "musllinux_1_2_aarch64": ("aarch64-linux-musl", "aarch64-linux-musl", "musllinux_1_2_aarch64"),
    "macosx_11_0_arm64": ("aarch64-macos.11.0", "darwin", "macosx_14_0_arm64"),
    "macosx_11_0_x86_64": ("x86_64-macos.11.0", "darwin", "macosx_14_0_x86_64"),
}


def module(*arguments: object, **options: object) -> str:
    return subprocess.check_output([sys.executable, "-m", *map(str, arguments)], text=True, **options)


def numpy_headers(tag: str, scratch: Path) -> Path:
    module("pip", "download", "-q", "--only-binary=:all:", "--platform", tag, "-d", scratch, "numpy")
    with zipfile.ZipFile(next(scratch.glob("numpy-*.whl"))) as wheel:
        wheel.extractall(
            scratch, [name for name in wheel.namelist() if name.startswith("numpy/_core/include/")]
        )
    return scratch / "numpy/_core/include"


def build(source: Path, python: str, tag: str, scratch: Path) -> Path:
    target, system, numpy_tag = PLATFORMS[tag]
    abi = subprocess.check_output(
        [python, "-c", "import sys; print(sys.implementation.cache_tag)"], text=True
    )
    environment = os.environ | {
        "MMREPLAY_TARGET": target,
        "MMREPLAY_NUMPY_HEADERS": str(numpy_headers(numpy_tag, scratch)),
        "SETUPTOOLS_EXT_SUFFIX": f".{abi.strip()}-{system}.so",
    }
    naming = f"--config-setting=--build-option=--plat-name={tag}"
    module("uv", "build", "-q", "--wheel", "--python", python, naming, "-o", scratch, source, env=environment)
    return next(scratch.glob("mmreplay-*.whl"))


def with_musls_name(wheel: Path, tag: str, scratch: Path) -> None:
    """Zig calls the C library libc.so. musl takes either name, and auditwheel only Alpine's."""
    module("wheel", "unpack", "-d", scratch / "unpacked", wheel)
    (folder,) = (scratch / "unpacked").iterdir()
    name = f"libc.musl-{tag.split('_', 3)[3]}.so.1"
    subprocess.run(["patchelf", "--replace-needed", "libc.so", name, *folder.rglob("*.so")], check=True)
    module("wheel", "pack", "-d", wheel.parent, folder)


def audit(wheel: Path, tag: str) -> None:
    report = " ".join(module("auditwheel", "show", wheel).split())
    found = re.search(r'consistent with the following platform tag: "(\w+?)linux_(\d+)_(\d+)_(\w+)"', report)
    family, major, minor, machine = re.fullmatch(r"(\w+?)linux_(\d+)_(\d+)_(\w+)", tag).groups()
    if (
        not found
        or (found[1], found[4]) != (family, machine)
        or (int(found[2]), int(found[3])) > (int(major), int(minor))
    ):
        raise SystemExit(f"{wheel.name} is not what its name says: {report}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "platforms", nargs="*", metavar="PLATFORM", help=f"{', '.join(PLATFORMS)} (default: all)"
    )
    parser.add_argument("--python", action="append", help="an interpreter to build for (default: this one)")
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    arguments = parser.parse_args()
    if unknown := set(arguments.platforms) - set(PLATFORMS):
        parser.error(f"no such platform: {', '.join(unknown)}")
    module("uv", "build", "-q", "--sdist", "-o", arguments.out, ROOT)
    source = max(arguments.out.glob("mmreplay-*.tar.gz"), key=os.path.getmtime)
    for python in arguments.python or [sys.executable]:
        for tag in arguments.platforms or PLATFORMS:
            with tempfile.TemporaryDirectory() as scratch:
                wheel = build(source, python, tag, Path(scratch))
                if "musl" in tag:
                    with_musls_name(wheel, tag, Path(scratch))
                if "linux" in tag:
                    audit(wheel, tag)
                (arguments.out / wheel.name).write_bytes(wheel.read_bytes())
                print(wheel.name, flush=True)


if __name__ == "__main__":
    main()
