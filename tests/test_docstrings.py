"""`help()` is enough to work from: public docstrings exist, agree with the code, and their examples run."""

import builtins
import doctest
import inspect
import re

import numpy as np
import pytest

import mmreplay as mr
from tests.releases.interface import exports, is_ours, members, parameters
from tests.test_interface import module  # noqa: F401 (a fixture)


@pytest.fixture
def public(module):  # noqa: F811
    """The module's public functions and classes, and the members of the classes, by name."""
    found = {name: value for name, value in exports(module).items() if is_ours(value)}
    for name, value in list(found.items()):
        if inspect.isclass(value):
            found |= {f"{name}.{key}": member for key, member in members(value).items()}
    return found


def entries(value, heading):
    """Return the names that a section of a docstring lists, or None if there is no such section."""
    section = re.search(rf"^{heading}:\n((?:    .*\n?)+)", inspect.getdoc(value) or "", re.MULTILINE)
    if section is None:
        return None
    terms = re.findall(r"^    (\S[^:\n]*)", section[1], re.MULTILINE)
    return [name.lstrip("*") for term in terms for name in term.split(", ")]


def test_every_public_name_has_a_docstring(public):
    # A class must have its own, since `getdoc` would find that of any base.
    texts = {
        name: value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
        for name, value in public.items()
    }
    assert [name for name, text in texts.items() if not text] == []


def test_each_args_section_lists_exactly_the_parameters(public):
    wrong = {}
    for name, value in public.items():
        listed = entries(value, "Args")
        if listed is not None and sorted(listed) != sorted(each.name for each in parameters(value)):
            wrong[name] = listed
    assert wrong == {}


def test_each_raises_section_names_real_errors(public):
    known = vars(builtins) | vars(mr.errors)
    errors = {name for name, kind in known.items() if inspect.isclass(kind) and issubclass(kind, Exception)}
    unknown = {name: set(entries(value, "Raises") or ()) - errors for name, value in public.items()}
    assert {name: names for name, names in unknown.items() if names} == {}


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
