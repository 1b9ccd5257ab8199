"""A sharded buffer on a real Ray cluster of three nodes and a head: faults, frequencies and speed.

    pip install ".[ray]"
    python scripts/ray_campaign.py [--short] [--dir DIRECTORY] [PART ...]

It runs itself in a network namespace that has only loopback, for which it needs `unshare`. The exit
status is 1 on a fault. The last line has the figures, as JSON.
"""

import argparse
import contextlib
import io
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from campaigns import ray_cluster

PARTS = ("frequencies", "speed", "kills", "rewinds")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--short", action="store_true", help="fewer rounds, and no speed")
    parser.add_argument("--dir", help="where to put the shards (default: the temporary directory)")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    parts = arguments.parts or [part for part in PARTS if part != "speed" or not arguments.short]
    ray_cluster.isolate()
    # Ray's workers import the campaign too.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).resolve().parent), os.getenv("PYTHONPATH")])
    )

    began, figures = time.monotonic(), {}
    with (
        tempfile.TemporaryDirectory(prefix="mmreplay-ray-", dir=arguments.dir) as name,
        ray_cluster.running(3) as nodes,
    ):
        from campaigns import ray_faults, ray_speed

        directory = Path(name).resolve()
        if "frequencies" in parts:
            figures |= ray_faults.frequencies(directory, nodes, 2000 if arguments.short else 50_000)
        if "speed" in parts:
            figures |= ray_speed.run(directory, nodes, 10, 5)
        if "kills" in parts:
            # Ray prints the logs of all that is killed.
            with contextlib.redirect_stdout(io.StringIO()):
                figures |= ray_faults.kills(directory, nodes, 1 if arguments.short else 8, random.Random(0))
        if "rewinds" in parts:
            with contextlib.redirect_stdout(io.StringIO()):
                figures |= ray_faults.rewinds(
                    directory, nodes, 1 if arguments.short else 12, random.Random(0)
                )
    print(json.dumps({**figures, "faults": 0, "seconds": round(time.monotonic() - began)}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
