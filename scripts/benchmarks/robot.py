"""Cameras at 480×640, text and tokens. The comparison with LeRobot needs what `lerobot_peer.py` says.

3,000 steps have three cameras, two vectors and an instruction, and are added without a pause. LeRobot records
the same frames with its default encoder, and gives them as `uint8` from a process for each of mmreplay's
threads. It takes part if it has an environment. The tokens are 50,000 values of `int32`.
"""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import simplejpeg

import mmreplay as mr
from benchmarks.harness import disk_bytes, in_memory, race, require_free, require_memory
from benchmarks.report import Report, duration, number
from mmreplay._util.system import thread_limit

SHAPE = (480, 640, 3)
CAMERAS = ("top", "left", "right")
FRAMES, EPISODE_STEPS, ADDS, BATCH = 600, 300, 3000, 32
PERIOD_S = 1 / 30
PEER = Path(__file__).resolve().parents[1] / "lerobot_peer.py"


def frames(count: int) -> Iterator[np.ndarray]:
    """A slow pan over shaded boxes, with a sensor's noise: more where it is bright, and new each frame."""
    rng = np.random.default_rng(0)
    rows, columns = np.ogrid[: SHAPE[0], : SHAPE[1] + count]
    scene = (110 + 50 * np.sin(rows / 90 + columns / 140))[..., None] + np.array([15.0, 0, -15])
    for _ in range(150):
        top, left, height, width = rng.integers((0, 0, 10, 10), (*scene.shape[:2], 120, 120))
        scene[top : top + height, left : left + width] += rng.normal(0, 22, 3)
    scene = scene.clip(5, 250).astype(np.float32)
    for shift in range(count):
        seen = scene[:, shift : shift + SHAPE[1]]
        yield (
            (seen + rng.standard_normal(SHAPE, np.float32) * np.sqrt(1 + seen / 16))
            .clip(0, 255)
            .astype(np.uint8)
        )


def run(directory: Path, report: Report) -> None:
    require_free(directory, 4)
    require_memory(4)
    pixels = np.stack(list(frames(FRAMES)))
    files = [simplejpeg.encode_jpeg(frame, 90, colorsubsampling="420", fastdct=False) for frame in pixels]
    recording(directory, report, {"pixels": pixels, "JPEG bytes": files}, files)
    decoding(directory, report, pixels, files)
    tokens(directory, report)


def recording(directory: Path, report: Report, inputs: dict, files: list[bytes]) -> None:
    fields = {
        "obs": dict.fromkeys(CAMERAS, mr.Field(SHAPE, "uint8", codec="jpeg")) | {"state": mr.Field(14, "f")},
        "actions": mr.Field(14, "f"),
        "instruction": mr.Field((), str),
        "terminals": mr.Field((), bool),
    }
    rows, state = [], np.zeros(14, "f")
    shown = (np.arange(ADDS)[:, None] + np.array([0, 200, 400])) % FRAMES
    for name, values in inputs.items():
        times = []
        with mr.open(directory / name) as buffer:
            task = buffer.task("robot", fields=fields)
            for step, numbers in enumerate(shown):
                obs = {camera: values[n] for camera, n in zip(CAMERAS, numbers, strict=True)} | {
                    "state": state
                }
                text, is_last = (
                    f"put block {step // EPISODE_STEPS} in the bin",
                    (step + 1) % EPISODE_STEPS == 0,
                )
                began = time.perf_counter()
                task.add(obs=obs, actions=state, instruction=text, terminals=is_last)
                times.append(time.perf_counter() - began)
        median, tail = np.quantile(times, (0.5, 0.999))
        share = disk_bytes(directory / name) / sum(len(files[n]) for n in shown.flat)
        judged = (
            report.at_most(median / PERIOD_S, 0.5 if name == "pixels" else 0.1, ""),
            report.at_most(tail / PERIOD_S, 1, ""),
        )
        rows.append(
            [name, duration(median), judged[0], duration(tail), judged[1], report.at_most(share, 1.1)]
        )
    heads = ["median", "of a 30 Hz period", "99.9% within", "of a period", "disk, against the JPEG bytes"]
    report.table(["`add` of three cameras as", *heads], rows)


def decoding(directory: Path, report: Report, pixels: np.ndarray, files: list[bytes]) -> None:
    rng, threads = np.random.default_rng(0), thread_limit()

    def decode(numbers: np.ndarray, out: np.ndarray) -> None:
        for each, frame in zip(numbers, out, strict=True):
            simplejpeg.decode_jpeg(files[each], buffer=frame)

    def bare() -> None:
        numbers, out = rng.choice(FRAMES, BATCH, replace=False), np.empty((BATCH, *SHAPE), np.uint8)
        list(pool.map(decode, np.array_split(numbers, threads), np.array_split(out, threads)))

    with mr.open(directory / "one") as buffer, ThreadPoolExecutor(threads) as pool, ExitStack() as closing:
        task = buffer.task("robot", fields={"top": mr.Field(SHAPE, "uint8", codec="jpeg")})
        task.extend(top=files)
        buffer.flush()
        closing.enter_context(in_memory(directory / "one"))
        # Without replacement, since a frame that a batch has twice is decoded once.
        calls = {"ours": partial(task.sample, BATCH, pick=mr.Shuffled()), "bare": bare}
        calls |= lerobot(directory, pixels, threads, closing)
        ours, library, *theirs = (times := race(calls, 9)).values()
    size = f"{number(disk_bytes(directory / 'one') / FRAMES / 1e3)} kB"
    rows = [
        ["mmreplay", number(BATCH / ours), "", size],
        ["simplejpeg alone", number(BATCH / library), report.at_least(library / ours, 0.9), ""],
    ]
    for name, seconds in zip(list(times)[2:], theirs, strict=True):
        size = f"{number(disk_bytes(directory / 'lerobot/videos') / FRAMES / 1e3)} kB"
        rows.append([name, number(BATCH / seconds), report.at_least(seconds / ours, 3), size])
    report.table(
        [f"random batches of {BATCH}", "frames a second", "mmreplay's speed against it", "disk a frame"], rows
    )


def lerobot(
    directory: Path, pixels: np.ndarray, workers: int, closing: ExitStack
) -> dict[str, Callable[[], object]]:
    """With each of its decoders, and a process for each of our threads."""
    if not (python := os.environ.get("MMREPLAY_LEROBOT_PYTHON")):
        print("MMREPLAY_LEROBOT_PYTHON is not set, so LeRobot is left out")
        return {}
    np.savez(directory / "frames.npz", frames=pixels, episode_steps=EPISODE_STEPS)
    subprocess.run(
        [python, PEER, "record", directory / "lerobot", directory / "frames.npz"],
        check=True,
        capture_output=True,
    )

    def fetch(peers: list[subprocess.Popen]) -> None:
        for peer in peers:
            print(BATCH // workers, file=peer.stdin, flush=True)
        for peer in peers:
            int(peer.stdout.readline())

    calls = {}
    for backend in ("torchcodec", "pyav"):
        command = [python, PEER, "serve", directory / "lerobot", backend]
        peers = [
            closing.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, text=True))
            for _ in range(workers)
        ]
        (version,) = {peer.stdout.readline().strip() for peer in peers}
        calls[f"LeRobot {version} from AV1, by {backend}"] = partial(fetch, peers)
    return calls


def tokens(directory: Path, report: Report) -> None:
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 150_000, length, np.int32) for length in rng.integers(10, 4001, 50_000)]

    def pad() -> object:
        chosen = [arrays[each] for each in rng.integers(len(arrays), size=64).tolist()]
        values = np.zeros((64, max(lengths := list(map(len, chosen)))), np.int32)
        for row, array, length in zip(values, chosen, lengths, strict=True):
            row[:length] = array
        return values, np.array(lengths)

    with mr.open(directory / "tokens") as buffer:
        task = buffer.task("tokens", fields={"tokens": mr.Field((None,), "int32")})
        for first in range(0, len(arrays), 1000):
            task.extend(tokens=arrays[first : first + 1000])
        buffer.flush()
        with in_memory(directory / "tokens"):
            ours, listed = race({"ours": partial(task.sample, 64), "list": pad}).values()
    share = disk_bytes(directory / "tokens") / sum(array.nbytes for array in arrays)
    report.table(
        [
            "`sample(64)` of 10 to 4,000 tokens",
            "padding from a list",
            "speed against that",
            "disk, against the tokens",
        ],
        [[duration(ours), duration(listed), report.at_least(listed / ours, 1), report.at_most(share, 1.1)]],
    )
