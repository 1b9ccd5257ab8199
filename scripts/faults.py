"""Try to break mmreplay's promises: by kills, power cuts, failing calls, full disks, damage, and time.

    python scripts/faults.py [--short] [--seed N] [--dir DIR] [--only GROUP] [--without PART] [CAMPAIGN ...]

Most campaigns have three groups of rounds. In "checkpoints" the fault meets a checkpoint or a rewind. In
"editing" it meets a purge, a rewrite or offers to a task with a `keep`, and in "steps" any other call.

It needs Linux and a C compiler; "power" and "full" need root and mkfs.ext4. The exit status is 1 if a promise
is broken. The seed fixes the work and the faults, though not how processes interleave.
"""

import argparse
import importlib
import itertools
import logging
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from campaigns import system, updates, workload
from campaigns.checkpoints import cases, history
from campaigns.editing import cases as editing_cases
from campaigns.editing import sabotage

from mmreplay._engine.copies.checkpoints import rewinding as checkpoint_rewinding
from mmreplay._engine.durability import recovery, rewinding, store
from mmreplay._fields.mutable import MutableValues
from mmreplay._files import staging
from mmreplay.errors import StorageWarning

# The rounds of each group of a campaign, as (short, long). None is every case.
ROUNDS = {
    "kills": {"steps": (60, 10_000), "checkpoints": (12, 5000), "editing": (12, 5000)},
    "power": {"steps": (12, 1000), "checkpoints": (6, 1000), "editing": (6, 1000)},
    "failures": {"steps": (20, None), "checkpoints": (8, 5000), "editing": (12, 5000)},
    "outages": {"steps": (20, 2000), "checkpoints": (8, 2000), "editing": (12, 2000)},
    "full": {"steps": (8, 50), "checkpoints": (6, 500), "editing": (6, 500)},
    "damage": {"steps": (48, 5000), "checkpoints": (15, 5000), "editing": (18, 5000)},
    "company": {"checkpoints": (8, 2000)},
    "soak": {"steps": (20, 3600)},
}
PACKAGES = {"steps": "campaigns", "checkpoints": "campaigns.checkpoints", "editing": "campaigns.editing"}
PARTS = (
    *("sync", "lock", "tail-check", "update-journal", "update-checksums"),
    *("checkpoint-sync", "rewind-sync", "rewind-commit", "rewind-recovery", "rewind-notice"),
    *sabotage.PARTS,
)
NEED_ROOT = ("power", "full")
# These are imported on first use, which would be anew in each of the many forked processes.
IMPORTED_AHEAD = ("numpy.ma", "numpy.random", "fsspec", "zstandard", "imagecodecs", "simplejpeg")


def take_out(part: str | None) -> None:
    if part == "tail-check":
        recovery._intact_stop = lambda root, log, start, trusted, limit: limit
    elif part == "update-journal":
        updates.forgets_journals = True
    elif part == "update-checksums":
        MutableValues.are_intact = lambda self, differences: np.ones(len(differences), bool)
    elif part == "checkpoint-sync":
        staging.sync_tree = lambda *arguments, **options: None
    elif part == "rewind-sync":
        checkpoint_rewinding.finish_buffer = system.without_syncs(checkpoint_rewinding.finish_buffer)
    elif part == "rewind-commit":
        rewinding.commit = lambda root, logs: None
    elif part == "rewind-recovery":
        store.rewinding = SimpleNamespace(finish=lambda root: None, remove_staged=lambda root: None)
    elif part == "rewind-notice":
        # The rewind does not find the old cursors, so it neither holds them nor abandons them.
        rewinding.core = SimpleNamespace(CURSOR_BYTES=1)
    elif part in sabotage.PARTS:
        sabotage.PARTS[part]()
    elif part:
        system.switch(f"no_{part}", 1)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "campaigns", nargs="*", metavar="CAMPAIGN", help=f"{', '.join(ROUNDS)} (default: all)"
    )
    parser.add_argument("--short", action="store_true", help="a few minutes' worth")
    parser.add_argument("--rounds", type=int, help="of each group of a campaign")
    parser.add_argument("--only", choices=PACKAGES, help="one group of each campaign")
    parser.add_argument(
        "--every-operation-of",
        choices=history.CALLS,
        help="in place of random rounds with checkpoints, in kills, power, failures and outages",
    )
    parser.add_argument("--call", choices=editing_cases.CALLS, help="the only one in the rounds of editing")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", type=Path, help="where to work (default: /dev/shm, where syncs are fast)")
    parser.add_argument("--without", choices=PARTS, help="to see the campaign fail")
    arguments = parser.parse_args()
    names = arguments.campaigns or list(ROUNDS)
    if unknown := set(names) - set(ROUNDS):
        parser.error(f"no such campaign: {', '.join(unknown)}")
    if os.geteuid() != 0 and (rooted := set(names) & set(NEED_ROOT)):
        parser.error(f"{' and '.join(rooted)} must be run as root; name the other campaigns")
    if not system.has_shim():
        with tempfile.TemporaryDirectory() as directory:
            preload = f"{os.environ.get('LD_PRELOAD', '')} {system.build_shim(Path(directory))}".strip()
            return subprocess.call([sys.executable, *sys.argv], env={**os.environ, "LD_PRELOAD": preload})

    places = [arguments.dir] if arguments.dir else [Path("/dev/shm"), Path(tempfile.gettempdir())]
    place = next((place for place in places if place.is_dir() and shutil.disk_usage(place).free > 3e8), None)
    if place is None:
        parser.error("it needs 300 MB of free disk; see --dir")
    for module in filter(find_spec, IMPORTED_AHEAD):
        importlib.import_module(module)
    logging.disable()
    warnings.simplefilter("error", StorageWarning)
    workload.use_small_chunks()
    take_out(arguments.without)
    cases.every_operation_of = arguments.every_operation_of
    editing_cases.only_call = arguments.call
    for name, group in itertools.product(names, PACKAGES):
        if group not in ROUNDS[name] or arguments.only not in (None, group):
            continue
        rounds, began = arguments.rounds or ROUNDS[name][group][not arguments.short], time.monotonic()
        with tempfile.TemporaryDirectory(prefix="mmreplay-faults-", dir=place) as directory:
            try:
                campaign = importlib.import_module(f"{PACKAGES[group]}.{name}")
                tally = campaign.run(
                    Path(directory).resolve(), rounds, random.Random(f"{name} {arguments.seed}")
                )
            except system.BrokenPromise:
                traceback.print_exc()
                print(f"{name}, {group}: A PROMISE IS BROKEN (seed {arguments.seed})")
                return 1
        more = "".join(f", {count} {what}" for what, count in tally.items() if what != "rounds")
        seconds = time.monotonic() - began
        print(
            f"{name}, {group}: {tally['rounds']} rounds{more}; no promise broken; {seconds:.0f} s", flush=True
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
