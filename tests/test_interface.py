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
from mmreplay.types import Damage
from tests.helpers import ROOT, extra, import_torchrl
from tests.releases.interface import MODULES, describe, exports, is_ours

PACKAGES = {"errors", "formats", "integrations", "presets", "types"}


def test_there_are_few_public_names():
    modules = {module.name for module in pkgutil.iter_modules(mr.__path__)}
    public = {name for name in {*dir(mr), *modules} if not name.startswith("_")}
    assert public == {*mr.__all__, *PACKAGES}
    assert len(public) <= 25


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


@pytest.fixture(params=MODULES)
def module(request):
    """Each public module in turn."""
    needs = MODULES[request.param]
    import_torchrl() if needs == "torchrl" else extra(needs)
    return importlib.import_module(request.param)


def test_tools_find_the_source_and_the_types_of_every_name(module):
    defined = {name: value for name, value in exports(module).items() if is_ours(value)}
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


@pytest.mark.parametrize("changed", [None, "core.pyx", "sampling/gather.pxi", "system/system.h"])
def test_a_kernel_that_was_built_from_other_sources_is_refused(tmp_path, changed):
    shutil.copytree(ROOT / "mmreplay", tmp_path / "mmreplay", ignore=shutil.ignore_patterns("__pycache__"))
    if changed:
        with open(tmp_path / "mmreplay/_kernel" / changed, "a") as file:
            file.write("\n")
    result = subprocess.run([sys.executable, "-c", "import mmreplay"], cwd=tmp_path, capture_output=True)
    assert (result.returncode, b"reinstall mmreplay" in result.stderr) == (
        (1, True) if changed else (0, False)
    )


def listed(file_name, module):
    """Return the lines of a list in `tests/releases` that are about one module."""
    lines = (ROOT / "tests/releases" / file_name).read_text().splitlines()
    return [line for line in lines if line.startswith(f"{module.__name__}:")]


def parse_signature(text):
    """Parse a signature such as "(n, *, view=None)". Its defaults must be literals."""
    if not text:
        return None
    return inspect.signature(eval(f"lambda {text[1:-1]}: None"))


def takes_every_call_of(new, old):
    """Whether each call that fits the signature `old` also fits `new`, and means the same there."""
    if old is None or new is None:
        return old is new
    for position, before in enumerate(old.parameters.values()):
        if before.kind in (before.VAR_POSITIONAL, before.VAR_KEYWORD):
            if not any(each.kind == before.kind for each in new.parameters.values()):
                return False
            continue
        now = new.parameters.get(before.name)
        # A keyword may come to be taken by position too.
        allowed = (before.kind, before.POSITIONAL_OR_KEYWORD if before.kind == before.KEYWORD_ONLY else None)
        if now is None or now.kind not in allowed:
            return False
        if before.kind != before.KEYWORD_ONLY and list(new.parameters).index(now.name) != position:
            return False
        # Release 1 wrote out the default of `prefetch`, which None now stands for.
        if before.default not in (before.empty, now.default) and (now.name, now.default) != (
            "prefetch",
            None,
        ):
            return False
    added = [each for each in new.parameters.values() if each.name not in old.parameters]
    return all(each.default is not each.empty or str(each).startswith("*") for each in added)


def signatures(lines):
    """Return each line's signature by its name. A name that is not called has None."""
    parts = (line.partition("(") for line in lines)
    return {name: parse_signature(bracket + rest) for name, bracket, rest in parts}


@pytest.mark.parametrize("release", [1, 2])
def test_every_name_and_call_of_an_earlier_release_still_works(module, release):
    promised = signatures(listed(f"interface-{release}.txt", module))
    present = signatures(describe(module.__name__))
    assert promised or (release == 1 and module.__name__.endswith(("jax", "pettingzoo")))
    assert [name for name in promised if name not in present] == []
    assert [name for name in promised if not takes_every_call_of(present[name], promised[name])] == []


def test_the_present_interface_is_listed(module):
    """If the change is meant, write the list again, as `tests/releases/interface.py` says."""
    assert set(describe(module.__name__)) == set(listed("interface.txt", module))


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("(a, b=1, *, c=2, **more)", True),
        ("(a=0, b=1, d=3, *, e=4, c=2, **others)", True),
        ("(a, b=1, c=2, **more)", True),
        ("(x, b=1, *, c=2, **more)", False),
        ("(a, d=3, b=1, *, c=2, **more)", False),
        ("(a, *, b=1, c=2, **more)", False),
        ("(a, /, b=1, *, c=2, **more)", False),
        ("(a, b, *, c=2, **more)", False),
        ("(a, b=1, *, c=3, **more)", False),
        ("(a, b=1, *, c=2, d, **more)", False),
        ("(a, b=1, *, c=2)", False),
        ("", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, fits):
    assert takes_every_call_of(parse_signature(new), parse_signature("(a, b=1, *, c=2, **more)")) == fits


def test_the_promised_attributes_of_objects_are_there(buffer, tmp_path):
    """The lists hold only what a class shows."""
    assert mr.errors.EmptyError("nothing", "a").task == "a"
    with buffer.batches(1, prefetch=0) as batches:
        assert batches.sampled == 0
    extra("stable_baselines3")
    from mmreplay.integrations.sb3 import Checkpoints

    assert not Checkpoints(tmp_path / "checkpoints", every=10).stopping


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("snapshot", mr.Buffer.snapshot),
        ("backup", mr.Buffer.backup),
        ("publish", mr.Buffer.publish),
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
    # The function takes a selection in the place of the command's filter.
    taken = [each.name for each in command.commands[name].params if (name, each.name) != ("export", "where")]
    assert sorted(taken) == sorted(wanted)
    positional = [each.name for each in command.commands[name].params if isinstance(each, click.Argument)]
    assert positional == wanted[: len(positional)]


@pytest.mark.parametrize(
    ("platform", "message"), [("win32", "Use WSL"), ("freebsd14", "runs on Linux and macOS")]
)
def test_an_unsupported_platform_is_told_so(platform, message):
    program = f"import runpy, sys; sys.platform = {platform!r}; runpy.run_path('setup.py')"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
