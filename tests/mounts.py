"""Small file systems of the tests' own. Mounting needs root."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest


def _run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        _unavailable(f"{command[0]} failed: {result.stderr.strip()}")


def _unavailable(reason):
    # The project's own CI must not pass by skipping.
    (pytest.fail if os.environ.get("MMREPLAY_TEST_MOUNTS") else pytest.skip)(reason)


def require_mounts(kind):
    if os.geteuid() != 0:
        _unavailable("mounting a file system needs root")
    if not shutil.which(f"mkfs.{kind}"):
        _unavailable(f"mkfs.{kind} is not installed")


def make_image(image, kind, megabytes):
    require_mounts(kind)
    with open(image, "wb") as file:
        file.truncate(megabytes << 20)
    _run(f"mkfs.{kind}", "-q", *(["-m", "0", "-b", "4096"] if kind == "ext4" else []), image)
    return image


@contextmanager
def mounted(source, place, *options):
    if os.geteuid() != 0:
        _unavailable("mounting a file system needs root")
    place.mkdir(exist_ok=True)
    _run("mount", *options, source, place)
    try:
        yield place
    finally:
        subprocess.run(["umount", "--lazy", place], check=True)


@contextmanager
def overlay(lower, directory):
    """The folder `lower` as a container sees its image."""
    with small_file_system(directory, "tmpfs") as layers:
        for name in ("upper", "work"):
            (layers / name).mkdir()
        options = f"lowerdir={lower},upperdir={layers}/upper,workdir={layers}/work,redirect_dir=off"
        with mounted("overlay", directory / "merged", "-t", "overlay", "-o", options) as place:
            yield place


@contextmanager
def small_file_system(directory, kind):
    if kind == "tmpfs":
        source, options = "tmpfs", ("-t", "tmpfs", "-o", "size=48m")
    else:
        source, options = make_image(directory / "image", kind, 300 if kind == "xfs" else 64), ("-o", "loop")
    with mounted(source, directory / "mount", *options) as place:
        yield place
