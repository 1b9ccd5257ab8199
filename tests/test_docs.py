"""The examples of each page run, in order, in an empty directory."""

import multiprocessing
import re
import shlex
import subprocess
import sys
from functools import partial

import pytest

import mmreplay as mr
from mmreplay._cli import command
from mmreplay._engine.durability.store import _open_stores
from tests.helpers import ROOT, extra, require

EXTRAS = ("stable_baselines3", "torch", "torchrl", "imagecodecs", "pettingzoo")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


# Those of Ray run with its other tests, in a network namespace.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page.name != "ray.md"], ids=lambda page: page.name
)
def test_examples(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    names, others = {}, set(_open_stores)
    request.addfinalizer(lambda: [store.close() for store in set(_open_stores) - others])
    # Importing TorchRL changes it.
    request.addfinalizer(partial(multiprocessing.set_start_method, multiprocessing.get_start_method(), True))
    for example in examples(page):
        if "import jax" in example:  # A process that has used it must not fork.
            require("jax")
            subprocess.run([sys.executable, "-c", f"import mmreplay as mr\n{example}"], check=True)
            continue
        for module in EXTRAS:
            if re.search(rf"^(from|import) {module}\b", example, re.MULTILINE):
                extra(module)
        for module in ("av", "pyarrow") * ('format="lerobot"' in example) + ("imagecodecs",) * (
            '"png"' in example
        ):
            extra(module)
        exec(compile(example, page.name, "exec"), names)


@pytest.mark.slow
def test_the_commands(tmp_path):
    lines = re.findall(r"^mmreplay .*", (ROOT / "docs/command-line.md").read_text(), re.MULTILINE)
    assert {line.split()[1] for line in lines} == set(command.commands)
    for line in lines:
        if line.startswith("mmreplay checkpoints"):  # Only a program takes one.
            with mr.open(tmp_path / "run/replay.zarr") as buffer:
                buffer.checkpoint()
        subprocess.run([sys.executable, "-m", *shlex.split(line)], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^):#]+)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target
        assert file.exists()
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else [""]
        assert file.name == "reference.md" or anchor in {
            re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
        }
