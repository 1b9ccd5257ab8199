"""Run a library's own tests with mmreplay's buffer in the place of its own, and count those that pass.

    pip install ".[sb3,torchrl]" pytest pytest-timeout pandas tensorboard tqdm
    python scripts/swap_tests.py sb3
    python scripts/swap_tests.py torchrl [--source FOLDER]
    python scripts/swap_tests.py torchrl --trainer    # needs hydra-core

The tests come from the source of the installed release, into a scratch folder. Only those count that use a
replay buffer, and do not fail with the library's own buffer too. "Refused" is a test that met one of
mmreplay's errors, which name what to use instead.
"""

import argparse
import collections
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from importlib import metadata
from pathlib import Path

from swaps.trainer import kill_and_resume

TESTS = {"sb3": "tests", "torchrl": "test/rb"}
USES_A_BUFFER = {"sb3": r"\b(SAC|TD3|DDPG|DQN)\b|ReplayBuffer", "torchrl": r"TensorDict\w*ReplayBuffer"}
OFF_THE_NETWORK = "not ray_ and not _ray and not TestRay and not distributed and not remote"


def download(library: str, folder: Path) -> Path:
    if library == "sb3":
        wanted = f"stable-baselines3=={metadata.version('stable-baselines3')}"
        command = [
            "pip",
            "download",
            "-q",
            "--no-deps",
            "--no-binary",
            "stable-baselines3",
            "-d",
            folder,
            wanted,
        ]
        subprocess.run([sys.executable, "-m", *command], check=True)
        content = next(folder.glob("*.tar.gz")).read_bytes()
    else:  # TorchRL publishes only wheels, which lack the tests.
        url = f"https://github.com/pytorch/rl/archive/refs/tags/v{metadata.version('torchrl')}.tar.gz"
        with urllib.request.urlopen(url, timeout=60) as response:
            content = response.read()
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(folder / "source", filter="data")
    return next((folder / "source").iterdir())


def run(library: str, source: Path, scratch: Path, arguments: list[str], is_swapped: bool) -> dict[str, list]:
    """Run pytest with those arguments, and return [outcome, reason] for each test."""
    results = scratch / "results.jsonl"
    results.write_text("")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        ),
        "PYTHONSAFEPATH": "1",  # The installed library is tested, not the one beside the tests.
        "SWAP_LIBRARY": library if is_swapped else "",
        "SWAP_SCRATCH": str(scratch),
        "OMP_NUM_THREADS": "1",
        "SB3_LOGDIR": str(scratch / "logs"),
    }
    options = [
        "-q",
        "--tb=no",
        "-rN",
        "--timeout=300",
        "-m",
        "not expensive",
        f"--basetemp={scratch / 'tmp'}",
    ]
    options += ["--continue-on-collection-errors", "-p", "no:cacheprovider", "-p", "swaps.plugin"]
    subprocess.run([sys.executable, "-m", "pytest", *options, *arguments], cwd=source, env=environment)
    return {test: rest for test, *rest in map(json.loads, results.read_text().splitlines())}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", choices=TESTS)
    parser.add_argument("--source", type=Path, help="the library's source, if you have it already")
    parser.add_argument("-k", default="test", help="only the tests that match, as in pytest")
    parser.add_argument(
        "--trainer", action="store_true", help="kill and resume TorchRL's DQN example instead"
    )
    arguments = parser.parse_args()
    library = arguments.library
    with tempfile.TemporaryDirectory(prefix="mmreplay-swap-") as name:
        source = arguments.source or download(library, Path(name))
        if arguments.trainer:
            print(kill_and_resume(source, Path(name)))
            return
        files = [
            str(file.relative_to(source))
            for file in sorted((source / TESTS[library]).glob("test_*.py"))
            if re.search(USES_A_BUFFER[library], file.read_text())
        ]
        ours = run(
            library,
            source,
            Path(name),
            [*files, "-k", f"{OFF_THE_NETWORK} and ({arguments.k})"],
            is_swapped=True,
        )
        doubtful = [test for test, (outcome, _) in ours.items() if outcome != "passed"]
        listed = Path(name) / "doubtful.json"
        listed.write_text(json.dumps(doubtful))
        theirs = {}
        if doubtful:
            theirs = run(library, source, Path(name), [*files, f"--only={listed}"], is_swapped=False)
    counted = {test: found for test, found in ours.items() if theirs.get(test, ["passed"])[0] == "passed"}
    faults = collections.Counter(
        (outcome, test.partition("[")[0], reason) for test, (outcome, reason) in counted.items()
    )
    for (outcome, test, reason), count in sorted(faults.items()):
        if outcome != "passed":
            print(f"{outcome} {count:3} {test}: {reason}")
    totals = collections.Counter(outcome for outcome, _ in counted.values())
    print(
        f"\n{totals['passed']} of {len(counted)} pass ({totals['passed'] / max(len(counted), 1):.1%}), "
        f"{totals['refused']} are refused, and {totals['failed']} fail. "
        f"{len(ours) - len(counted)} more fail with the library's own buffer too."
    )


if __name__ == "__main__":
    main()
