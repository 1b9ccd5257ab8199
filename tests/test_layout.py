"""The rules that keep the package readable, where neither ruff nor the import contracts can check them."""

import ast
import re
from collections import defaultdict

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "mmreplay"
MODULES = {str(file.relative_to(PACKAGE)): ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
SOURCES = [file for file in PACKAGE.rglob("*") if file.suffix in (".py", ".pyi", ".pyx", ".pxi", ".h")]


def classes():
    for name, module in MODULES.items():
        yield from ((name, node) for node in ast.walk(module) if isinstance(node, ast.ClassDef))


def is_protocol(node):
    return any(ast.unparse(base).startswith("Protocol") for base in node.bases)


def test_no_two_classes_share_a_name():
    """A protocol may have the name of the kernel's class that implements it."""
    homes = defaultdict(list)
    for module, node in classes():
        homes[node.name.lstrip("_")].append(module)
    protocols = {node.name for _, node in classes() if is_protocol(node)}
    for file in PACKAGE.rglob("*.pxi"):
        for name in set(re.findall(r"^cdef class (\w+)\b.*:$", file.read_text(), re.MULTILINE)) - protocols:
            homes[name].append(file.name)
    # Both are public: the view, and what a preset's original calls its episodes.
    assert sorted(homes.pop("Episode")) == ["_sampling/views/episode.py", "presets/_environments.py"]
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}


def test_modules_classes_and_the_methods_of_protocols_have_docstrings():
    lacking = [name for name, module in MODULES.items() if not ast.get_docstring(module)]
    for module, node in classes():
        methods = [each for each in node.body if isinstance(each, ast.FunctionDef) and is_protocol(node)]
        lacking += [f"{module}: {each.name}" for each in [node, *methods] if not ast.get_docstring(each)]
    assert lacking == []


def test_only_bridges_know_particular_picks_and_views():
    """All other code goes by what a pick or a view declares, so a new one is one file."""
    particular = re.compile(r"mmreplay\._sampling\.(picks|views)\.(?!pick$|independent$|view$)")
    users = {
        name
        for name, module in MODULES.items()
        for node in ast.walk(module)
        if isinstance(node, ast.ImportFrom) and particular.match(node.module or "")
    }
    allowed = ("__init__.py", "integrations/", "formats/_report", "_sampling/picks/", "_sampling/views/")
    assert "__init__.py" in users and [name for name in users if not name.startswith(allowed)] == []


@pytest.mark.parametrize("files", [SOURCES, sorted(ROOT.glob("docs/*.md"))], ids=["sources", "docs"])
def test_the_source_files_that_are_named_exist(files):
    existing = [
        str(file) for folder in ("mmreplay", "scripts", "tests") for file in (ROOT / folder).rglob("*")
    ]
    existing.append("/setup.py")
    missing = {
        f"{file.name}: {name}"
        for file in files
        for name in re.findall(r"`([\w/]+\.(?:py|pyi|pyx|pxi|h))`", file.read_text())
        if not any(each.endswith(f"/{name}") for each in existing)
    }
    assert missing == set()
