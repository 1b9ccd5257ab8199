"""A Ray cluster of several nodes on this machine, which can reach nothing but itself."""

import fcntl
import os
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It makes Ray use 127.0.0.1 as each node's address.
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
}


def is_isolated() -> bool:
    """No setting stops Ray from asking the cloud providers' metadata addresses. Only the namespace does."""
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolating_command() -> list[str]:
    """A network namespace has only loopback, and no process outlives a namespace of process ids."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return [
        "unshare",
        *as_root,
        "--net",
        "--pid",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        '"$@"; exit $?',
        "sh",
    ]


def isolate() -> None:
    """Run this program anew in such namespaces, unless it is in them."""
    if not os.environ.get("MMREPLAY_ISOLATED"):
        command = [*isolating_command(), sys.executable, *sys.argv]
        os.execvpe(command[0], command, {**os.environ, "MMREPLAY_ISOLATED": "1"})


class Nodes:
    """A head without a shard, and some that have one. Each of those has the resource "node-<n>"."""

    def __init__(self, cluster: Any, count: int) -> None:
        self._cluster = cluster
        self._nodes: dict[int, Any] = {}
        for number in range(count):
            self.start(number)

    @property
    def ids(self) -> list[str]:
        return [self._nodes[number].node_id for number in sorted(self._nodes)]

    def start(self, number: int) -> None:
        self._nodes[number] = self._cluster.add_node(
            num_cpus=2,
            resources={f"node-{number}": 8},
            object_store_memory=400 << 20,
            include_dashboard=False,
        )

    def kill(self, number: int) -> None:
        self._cluster.remove_node(self._nodes.pop(number), allow_graceful=False)


@contextmanager
def running(count: int) -> Iterator[Nodes]:
    if not is_isolated():
        raise SystemExit("Ray is only started in a network namespace that has nothing but loopback")
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.environ.update(_SETTINGS)
    import ray
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as directory:
        os.environ["RAY_TMPDIR"] = directory
        os.mkdir(f"{directory}/ray")
        head = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 600 << 20}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            ray.init(address=cluster.address, logging_level="ERROR", log_to_driver=False)
            yield Nodes(cluster, count)
        finally:
            ray.shutdown()
            cluster.shutdown()


def shard_pids(path: object) -> dict[int, int]:
    """By number, the processes that have a shard under `path` open."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            for target in (os.readlink(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")):
                if target.startswith(f"{path}/shard-") and target.endswith("/lock"):
                    found[int(target.removeprefix(f"{path}/shard-").partition("-")[0])] = int(pid)
        except OSError:
            continue
    return found
