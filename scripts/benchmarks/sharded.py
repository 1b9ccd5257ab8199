"""The speed part of the Ray campaign, which runs in a network namespace of its own.

An estimate for 100 nodes, not a measurement. A draw calls every shard. Take 3 ms a call (a third of `len`),
and 1.5 µs for a row of states. With the default `prefetch`, a round of 4,096 rows would take 300 + 6 ms:
13,000 rows a second for each learner. With `prefetch=256`, 65,536 rows would take 300 + 98 ms: 165,000. In
the benchmark the shards' work counts against the client, which overstates the cost, and there is no network,
which understates it. Writes stay on their node, so they do not slow as nodes are added.

The client reads each batch. `batches` calls three shards, and copies their rows together.
"""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.report import Report, duration, number

ROWS = {
    "batches": "`batches`, with `prefetch` of 256 and 16",
    "sample": "`sample`",
    "actor": "NumPy in the RAM of one actor: one call at a time",
    "actor_ahead": "the same, with four calls under way",
    "actor_batching": "the same, with as many batches in each call as `batches`",
}
KINDS = ("states", "pixels")


def run(directory: Path, report: Report) -> None:
    command = [sys.executable, Path(__file__).parent.parent / "ray_campaign.py", "speed", "--dir", directory]
    output = subprocess.check_output(command)
    figures = json.loads(output.splitlines()[-1])
    rates = {(kind, key): figures[f"{kind}_{key}_rows_per_s"] for kind in KINDS for key in ROWS}
    rows = [[name, *(number(rates[kind, key]) for kind in KINDS)] for key, name in ROWS.items()]
    for key, name in (("actor_ahead", "with four calls under way"), ("actor_batching", "that batches")):
        ratios = (report.at_least(rates[kind, "batches"] / rates[kind, key], 1) for kind in KINDS)
        rows.append([f"`batches` against the actor {name}", *ratios])
    report.table(["rows a second", "states, batches of 256", "Atari-sized stacks, batches of 32"], rows)
    report.table(
        ["`len`, which asks three shards", "`extend` of one step", "`add`, with its share of the sending"],
        [[duration(figures[f"{call}_us"] / 1e6) for call in ("len", "extend", "add")]],
    )
