"""`help()` is enough to work from: each public call names its arguments, and its examples run."""

import doctest
import importlib
import inspect
import re

import numpy as np
import pytest

import mmreplay as mr
from tests.helpers import extra, import_torchrl
from tests.test_interface import MODULES

LIBRARYS_OWN = (mr.NStep.__base__, mr.Recent.__base__)  # The members of views and picks are not public.


def documented(module):
    """(name, object) of each public function, class, and member that this project defines."""
    for name in module.__all__:
        value = getattr(module, name)
        if getattr(value, "__module__", "").startswith("mmreplay"):
            yield name, value
            for key in dir(value) if inspect.isclass(value) and not issubclass(value, LIBRARYS_OWN) else ():
                member = getattr(value, key)
                owner = getattr(getattr(member, "fget", member), "__module__", "")
                is_foreign = any(
                    key in vars(b) and not b.__module__.startswith("mmreplay") for b in value.__mro__
                )
                if not key.startswith("_") and owner.startswith("mmreplay") and not is_foreign:
                    yield f"{name}.{key}", member


@pytest.fixture(params=[*MODULES, (".presets", "stable_baselines3")], ids=lambda pair: pair[0])
def public(request):
    name, needs = request.param
    import_torchrl() if needs == "torchrl" else extra(needs)
    return dict(documented(importlib.import_module(f"mmreplay{name}")))


def test_each_names_its_arguments(public):
    lacking = []
    for name, value in public.items():
        text = inspect.getdoc(value) or ""
        is_called = callable(value) and not re.search(r"[Mm]ade by|[Ff]or annotations", text)
        is_called = is_called and not (inspect.isclass(value) and issubclass(value, BaseException))
        arguments = inspect.signature(value).parameters.keys() - {"self"} if is_called else ()
        if (absent := [each for each in arguments if not re.search(rf"\b{each}\b", text)]) or not text:
            lacking.append((name, absent))
    assert lacking == []


def test_the_examples_run(public, tmp_path_factory, monkeypatch):
    """Each has `mr`, `np`, a `buffer`, and in that a `task` "demo" with ten episodes of ten steps."""
    failures = []
    for name, value in public.items():
        if ">>>" in (text := inspect.getdoc(value) or ""):
            monkeypatch.chdir(tmp_path_factory.mktemp("example"))
            with mr.open("demo.zarr", seed=0) as buffer:
                obs, terminals = np.arange(300, dtype=np.float32).reshape(100, 3), np.arange(100) % 10 == 9
                steps = {"actions": terminals * 1, "rewards": obs[:, 0], "terminals": terminals}
                (task := buffer.task("demo")).extend({"obs": obs, "next_obs": obs + 3, **steps})
                names = {"mr": mr, "np": np, "buffer": buffer, "task": task}
                example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
                doctest.DocTestRunner().run(example, out=failures.append)
    assert not failures, "".join(failures)
