"""The commands that record steps, or write them out: `record`, `export` and `report`."""

import importlib.util
from contextlib import ExitStack, closing
from typing import Any

import click
import numpy as np

import mmreplay
from mmreplay._api.selection import Selection
from mmreplay._cli.filtering import episodes_meeting, where_option
from mmreplay._cli.options import codec_option, flag_option, storage_option, task_option
from mmreplay._cli.output import progress_bar, say
from mmreplay._conditions.filters import Filter
from mmreplay._util.urls import redact_url
from mmreplay.formats import export_data, write_report
from mmreplay.formats._exporting import WRITERS
from mmreplay.formats._opening import only_task


@click.command()
@click.argument("env_id")
@click.argument("path")
@click.option("--steps", type=click.IntRange(1), required=True, help="Steps in all, over every run.")
@click.option(
    "--num-envs", type=click.IntRange(1, 65536), default=1, help="Environments to step side by side."
)
@click.option("--capacity", type=click.IntRange(1), help="Keep only this many steps.  [default: all]")
@click.option("--task", "task_name", help="The task to record into.  [default: ENV_ID]")
@click.option("--seed", type=click.IntRange(min=0), help="Seed of the environments and the actions.")
@codec_option("The codec for images.")
@flag_option("--atari-preprocessing", help="Record Atari as stacks of four 84x84 grey frames.")
def record(
    env_id: str,
    path: str,
    steps: int,
    num_envs: int,
    capacity: int | None,
    task_name: str | None,
    seed: int | None,
    codec: str | None,
    atari_preprocessing: bool,
) -> None:
    """Record a Gymnasium environment under random actions.

    The buffer at PATH is created or resumed: after a crash, the same command finishes the job.
    """
    from mmreplay.integrations.gymnasium import VectorRecord, env_fields

    with closing(_make_envs(env_id, num_envs, atari_preprocessing)) as envs:
        fields = env_fields(envs, codec=codec)
        with mmreplay.open(path) as buffer:
            name = env_id if task_name is None else task_name
            task = buffer.task(name, capacity=capacity, fields=fields, attrs={"env_id": env_id})
            if task.keep is not None:
                raise click.ClickException(
                    f"task {name!r} has keep={task.keep}, so it cannot count the steps that were recorded; "
                    "record into another task, and offer that with `mmreplay copy --append`"
                )
            start = task.stop
            # The seeds depend on `start`, so that a resumed run does not play the same episodes again.
            env_seed, action_seed = np.random.SeedSequence(seed, spawn_key=[start]).generate_state(2).tolist()
            recorder = VectorRecord(envs, task, until=steps)
            recorder.action_space.seed(action_seed)
            recorder.reset(seed=env_seed >> 1)  # The shift makes the seed fit a signed 32-bit integer.
            with progress_bar(name) as show:
                while (stop := task.stop) < steps:
                    show(stop, steps)
                    recorder.step(recorder.action_space.sample())
            summary = f"{stop - start} steps recorded, {stop} in all, {len(task)} stored"
    say(f"{name}: {summary} in {path}")


def _make_envs(env_id: str, num_envs: int, atari_preprocessing: bool) -> Any:
    """Make the vector environment. If that fails, raise an error that click prints as one line."""
    import gymnasium
    from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

    try:
        if env_id not in gymnasium.registry and importlib.util.find_spec("ale_py"):
            # Importing `ale_py` registers the Atari games. Its banner would clutter one-line errors.
            ale = importlib.import_module("ale_py")
            ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
        elif env_id.startswith("ALE/") and env_id not in gymnasium.registry:
            raise ImportError("Atari games need `pip install ale-py`")
        if not atari_preprocessing:
            return gymnasium.make_vec(env_id, num_envs, vectorization_mode="sync")
        wrappers = [lambda env: FrameStackObservation(AtariPreprocessing(env), 4)]
        return gymnasium.make_vec(env_id, num_envs, vectorization_mode="sync", wrappers=wrappers, frameskip=1)
    except (gymnasium.error.Error, ImportError, ValueError, TypeError) as error:
        raise click.ClickException(f"cannot make the environment {env_id!r}: {error}") from error


@click.command()
@click.argument("path")
@click.argument("dest")
@click.option("--format", type=click.Choice(list(WRITERS)), help="By default, DEST's suffix decides.")
@task_option
@where_option
@flag_option("--replace", help="Replace a file, or an earlier export, at DEST.")
@click.option("--fps", type=float, help="For LeRobot: the steps a second; by default the attr fps.")
@click.option("--instruction", metavar="FIELD", help="For LeRobot: the text field that holds the tasks.")
@storage_option
def export(path: str, dest: str, where: Filter | None, **options: Any) -> None:
    """Write a task, or the episodes that meet a filter, in another format."""
    with ExitStack() as stack:
        source: str | Selection = path
        if where is not None:
            buffer = stack.enter_context(mmreplay.open(path, "r"))
            source = episodes_meeting(only_task(buffer, options.pop("task")), where)
        with progress_bar("exporting", in_bytes=True) as show:
            result = export_data(source, dest, progress=show, **options)
    for note in result.notes:
        say(f"note: {note}")
    say(f"{redact_url(dest)}: {result.steps} steps in {result.episodes} episodes, as {result.format}")


@click.command()
@click.argument("path")
@click.option("-o", "--output", default="report.html", show_default=True, help="The file to write.")
@click.option("--task", "tasks", multiple=True, help="Only this task. May be repeated.")
@click.option("--newest", type=click.IntRange(1), help="Read only this many steps of each task.")
def report(path: str, output: str, tasks: tuple[str, ...], newest: int | None) -> None:
    """Write one self-contained page of charts, figures and warnings. Writers go on."""
    with progress_bar("reading steps") as show:
        warnings = write_report(path, output, tasks=tasks, newest=newest, progress=show)
    say(*warnings, f"wrote {output}")
