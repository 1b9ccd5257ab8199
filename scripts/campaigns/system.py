"""Processes, file systems, and the preloaded shim that makes file operations go wrong."""

import ctypes
import gc
import mmap
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

COUNT, FAIL_ONCE, FAIL_FROM_THEN_ON, KILL, STOP = range(5)
PATIENCE_S = 60
_MOST_RESULT_BYTES = 1 << 20

_process = ctypes.CDLL(None)


class BrokenPromise(Exception):
    pass


def require(condition: object, promise: str) -> None:
    if not condition:
        raise BrokenPromise(promise)


def build_shim(directory: Path) -> Path:
    source, library = Path(__file__).with_name("shim.c"), directory / "shim.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


def has_shim() -> bool:
    return hasattr(_process, "shim_calls")


def switch(name: str, value: int) -> None:
    ctypes.c_int.in_dll(_process, f"shim_{name}").value = value


def without_syncs(function: Callable[..., None]) -> Callable[..., None]:
    """Return the function, changed so that the syncs within it do nothing."""

    def call(*arguments: object, **options: object) -> None:
        switch("no_sync", 1)
        try:
            function(*arguments, **options)
        finally:
            switch("no_sync", 0)

    return call


def arm(directory: Path, action: int, chosen: int = 0, errno: int = 0) -> None:
    """From now on, in this process, act at the `chosen` file operation under the directory."""
    (ctypes.c_char * 4096).in_dll(_process, "shim_directory").value = os.fsencode(directory)
    for name, value in {"calls": 0, "rename_count": 0, "chosen": chosen}.items():
        ctypes.c_long.in_dll(_process, f"shim_{name}").value = value
    for name, value in {"action": action, "errno": errno, "armed": 1}.items():
        switch(name, value)


def disarm() -> int:
    """Returns the number of operations since `arm`."""
    switch("armed", 0)
    return ctypes.c_long.in_dll(_process, "shim_calls").value


def renames() -> list[int]:
    """Return the numbers of the operations since `arm` in which the kernel has renamed a file."""
    count = ctypes.c_long.in_dll(_process, "shim_rename_count").value
    return list((ctypes.c_long * count).in_dll(_process, "shim_renames"))


class Child:
    """A forked process. It must end well, or by the SIGKILL that it was meant for."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        sys.stdout.flush()
        self.name, self.status, self.pid = function.__name__, None, os.fork()
        if self.pid == 0:
            gc.freeze()  # Or a collection would copy all of the parent's pages.
            try:
                function(*arguments)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            os._exit(1)

    def wait(self, or_stopped: bool = False) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED * or_stopped)
            if pid and os.WIFSTOPPED(status):
                return
            if pid:
                self.status = os.waitstatus_to_exitcode(status)
            elif time.monotonic() > deadline:
                self.kill()
                raise BrokenPromise(f"{self.name} hangs")
            else:
                time.sleep(0.001)
        require(self.status in (0, -signal.SIGKILL), f"{self.name} ended with status {self.status}")

    def has_ended(self) -> bool:
        return bool(os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def kill(self) -> None:
        if self.status is None:
            os.kill(self.pid, signal.SIGKILL)
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.kill()
        if kind is None:
            self.wait()


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Call the function in a process of its own, so that a signal or a hang is seen. Return its result."""

    @wraps(function)
    def call() -> None:
        result.write(pickle.dumps(function(*arguments)))

    with mmap.mmap(-1, _MOST_RESULT_BYTES) as result, Child(call) as child:
        child.wait()
        require(child.status == 0, f"{child.name} was killed")
        return pickle.load(result)


def make_image(image: Path, megabytes: int) -> Path:
    # If the last mount of this file lingers, as in another namespace, a new mount would show that one.
    image.unlink(missing_ok=True)
    with open(image, "wb") as file:
        file.truncate(megabytes << 20)
    subprocess.run(["mkfs.ext4", "-q", "-m", "0", "-b", "4096", "-N", "8192", image], check=True)
    return image


@contextmanager
def mounted(source: Path | str, place: Path, *options: str) -> Iterator[Path]:
    place.mkdir(exist_ok=True)
    subprocess.run(["mount", *options, source, place], check=True)
    try:
        yield place
    finally:
        subprocess.run(["umount", "--lazy", place], check=True)
