"""The Python examples of each page run, in order, in an empty directory."""

import multiprocessing
import re
from functools import partial

import pytest

from tests.helpers import ROOT, extra

EXTRAS = ("stable_baselines3", "torch", "torchrl")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


# Those of Ray run with its other tests, in a network namespace.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page.name != "ray.md"], ids=lambda page: page.name
)
def test_examples(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    names = {}
    # Importing TorchRL changes it.
    request.addfinalizer(partial(multiprocessing.set_start_method, multiprocessing.get_start_method(), True))
    for example in examples(page):
        for module in EXTRAS:
            if re.search(rf"^(from|import) {module}\b", example, re.MULTILINE):
                extra(module)
        exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", page.read_text()):
        assert (page.parent / target).exists()
