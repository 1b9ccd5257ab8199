"""Fuzz the parsers that mmreplay has of its own, each under a cap on memory and on the time for one input.

    pip install atheris
    python scripts/fuzz.py [--seconds 600] [--out DIRECTORY] [TARGET ...]

An input must give a result or one of mmreplay's errors. One that does not is saved, and the exit status is 1.
Python code guides the search by its coverage. The kernel does not, so packs are only altered at random.
"""

import argparse
import re
import resource
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

TARGETS = ("pickles", "packs", "records", "manifests", "notes", "tfrecords", "filters")
MEMORY_BYTES, INPUT_SECONDS = 3 << 30, 10


def fuzz(name: str, seconds: int, out: Path, scratch: Path) -> None:
    import atheris

    with atheris.instrument_imports(include=["mmreplay", "pickle"], enable_loader_override=False):
        from campaigns import parsers

    warnings.simplefilter("ignore")
    seeds, parse = getattr(parsers, name)(scratch)
    (corpus := scratch / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        parse(seed)
        (corpus / str(number)).write_bytes(seed)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    options = [f"-max_total_time={seconds}", f"-timeout={INPUT_SECONDS}", f"-artifact_prefix={out}/{name}-"]
    atheris.Setup([name, str(corpus), "-max_len=8192", "-seed=1", *options], parse)
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"{', '.join(TARGETS)} (default: all)")
    parser.add_argument("--seconds", type=int, default=600, help="for each")
    parser.add_argument("--out", type=Path, default=Path(), help="where to save an input that fails")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"no such target: {', '.join(unknown)}")
    if arguments.inside:
        fuzz(arguments.targets[0], arguments.seconds, arguments.out, arguments.inside)
    status = 0
    for name in arguments.targets or TARGETS:
        with tempfile.TemporaryDirectory(prefix="mmreplay-fuzz-") as scratch:
            command = [
                sys.executable,
                __file__,
                name,
                f"--seconds={arguments.seconds}",
                f"--out={arguments.out}",
            ]
            output = subprocess.run([*command, f"--inside={scratch}"], capture_output=True, errors="replace")
        if output.returncode == 0 and (done := re.search(r"Done (\d+) runs", output.stderr)):
            print(f"{name}: {int(done[1]):,} inputs in {arguments.seconds} s; no fault", flush=True)
        else:
            print(f"{output.stdout[-4000:]}{output.stderr[-1500:]}\n{name}: A FAULT", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
