"""What a release promises to keep."""

import importlib
import inspect
import pickle
import pickletools
import pkgutil
import shutil
import subprocess
import sys
import typing

import click
import numcodecs
import pytest

import mmreplay as mr
from mmreplay import formats
from mmreplay._cli import command
from mmreplay.types import Consumer, Damage, Selection, Writer
from tests.helpers import ROOT, extra, import_torchrl

PACKAGES = {"errors", "formats", "integrations", "presets", "types"}


def test_there_are_few_public_names():
    modules = {module.name for module in pkgutil.iter_modules(mr.__path__)}
    public = {name for name in {*dir(mr), *modules} if not name.startswith("_")}
    assert public == {*mr.__all__, *PACKAGES}
    assert len(public) <= 24


def test_importing_it_loads_no_other_library_than_numpy():
    program = (
        "import sys, numpy; before = set(sys.modules); import mmreplay\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {name for name in loaded if "cython" not in name} <= {"mmreplay", "numpy"}


@pytest.mark.parametrize(
    "value",
    [
        mr.Field((2, 8), "uint8", default=3, dedupe=True, stack=2, codec=numcodecs.GZip(4)),
        mr.NStep(3, 0.5),
        mr.Sequence(4, pad=(1, 2)),
        mr.Hindsight(max, ratio=0.5),
        mr.Recent(5),
        mr.Prioritized(0.5),
        mr.Shuffled(),
        mr.Shuffled(3, 1, 2),
        mr.Offsets({"obs": [-1, 0], ("a", "b"): range(3)}),
        mr.Future(0.9),
        Damage("a", "lost", ("a/x/c.0",)),
    ],
    ids=repr,
)
def test_the_pickles_that_checkpoints_hold_name_no_private_module(value):
    data = pickle.dumps(value)
    assert not any("mmreplay._" in str(argument) for _, argument, _ in pickletools.genops(data))
    assert repr(pickle.loads(data)) == repr(value)


MADE_BY_CALLS = {"Buffer", "Task", "Error", "Imported", "Exported", "ShardedTask", "ShardedWriter"}
PROMISED = (ROOT / "tests/releases/interface.txt").read_text()


def written(name, function):
    """As the list of promised names has it."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`".replace("'", '"')


MODULES = [
    ("", "numpy"),
    (".types", "numpy"),
    (".formats", "numpy"),
    (".integrations.gymnasium", "gymnasium"),
    (".integrations.jax", "jax"),
    (".integrations.pettingzoo", "pettingzoo"),
    (".integrations.sb3", "stable_baselines3"),
    (".integrations.torch", "torch"),
    (".integrations.torchrl", "torchrl"),
    (".integrations.ray", "ray"),
]


@pytest.mark.parametrize(("module", "needs"), [*MODULES, (".presets", "stable_baselines3")])
def test_tools_find_the_source_and_the_types_of_every_name(module, needs):
    import_torchrl() if needs == "torchrl" else extra(needs)
    imported = importlib.import_module(f"mmreplay{module}")
    values = {name: getattr(imported, name) for name in imported.__all__}
    defined = {
        name: value
        for name, value in values.items()
        if getattr(value, "__module__", "").startswith("mmreplay")
    }
    assert defined
    for name, value in defined.items():
        assert f"{'class' if inspect.isclass(value) else 'def'} {name}" in inspect.getsource(value)
        # A class's hints take in those of its bases, and some of other libraries' cannot be resolved.
        if not {"gymnasium", "stable_baselines3"} & {
            base.__module__.partition(".")[0] for base in getattr(value, "__mro__", ())
        }:
            typing.get_type_hints(value)
        for method in filter(inspect.isfunction, vars(value).values()):
            typing.get_type_hints(method)
    assert typing.get_type_hints(mr.Field)["mutable"] is bool


def test_a_saved_model_names_its_buffer_class_by_the_public_path():
    extra("stable_baselines3")
    from mmreplay.integrations.sb3 import DiskReplayBuffer

    for pickler in (pickle, extra("cloudpickle")):
        data = pickler.dumps(DiskReplayBuffer)
        assert b"._" not in data and pickle.loads(data) is DiskReplayBuffer


class Longer(mr.NStep):
    pass


def test_a_subclass_pickles_as_itself():
    assert type(pickle.loads(pickle.dumps(Longer(3, 0.5)))) is Longer


@pytest.mark.parametrize("changed", [None, "gather.pxi", "system.h"])
def test_a_kernel_that_was_built_from_other_sources_is_refused(tmp_path, changed):
    shutil.copytree(ROOT / "mmreplay", tmp_path / "mmreplay", ignore=shutil.ignore_patterns("__pycache__"))
    if changed:
        with open(tmp_path / "mmreplay/_kernel" / changed, "a") as file:
            file.write("\n")
    result = subprocess.run([sys.executable, "-c", "import mmreplay"], cwd=tmp_path, capture_output=True)
    assert (result.returncode, b"reinstall mmreplay" in result.stderr) == (
        (1, True) if changed else (0, False)
    )


@pytest.mark.parametrize(("module", "needs"), MODULES)
def test_every_name_and_signature_is_as_promised(module, needs):
    import_torchrl() if needs == "torchrl" else extra(needs)
    imported = importlib.import_module(f"mmreplay{module}")
    for name in imported.__all__:
        value = getattr(imported, name)
        is_called = callable(value) and name not in MADE_BY_CALLS and module != ".types"
        assert (written(name, value) if is_called else f"`{name}`") in PROMISED


@pytest.mark.parametrize("kind", [mr.Buffer, mr.Task, mr.Field, mr.Mix, Writer, Selection, Consumer])
def test_every_member_is_as_promised(kind):
    arguments = inspect.signature(kind).parameters if kind is mr.Field else ()  # Each is an attribute.
    assert set(inspect.get_annotations(kind)) <= set(arguments)
    for name, member in inspect.getmembers(kind):
        if not name.startswith("_"):
            assert (written(name, member) if callable(member) else f"`{name}`") in PROMISED


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("snapshot", mr.Buffer.snapshot),
        ("backup", mr.Buffer.backup),
        ("verify", mr.Buffer.verify),
        ("restore", mr.restore),
        ("repair", mr.repair),
        ("import", formats.import_data),
        ("export", formats.export_data),
        ("report", formats.write_report),
    ],
)
def test_commands_take_the_arguments_of_their_functions(name, function):
    parameters = ["path" if each == "self" else each for each in inspect.signature(function).parameters]
    wanted = [each for each in parameters if each not in ("progress", "sync_every")]
    assert sorted(each.name for each in command.commands[name].params) == sorted(wanted)
    positional = [each.name for each in command.commands[name].params if isinstance(each, click.Argument)]
    assert positional == wanted[: len(positional)]


@pytest.mark.parametrize(
    ("platform", "message"), [("win32", "Use WSL"), ("freebsd14", "runs on Linux and macOS")]
)
def test_an_unsupported_platform_is_told_so(platform, message):
    program = f"import runpy, sys; sys.platform = {platform!r}; runpy.run_path('setup.py')"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
