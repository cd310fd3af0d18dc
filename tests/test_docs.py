import importlib
import inspect
import re
import sys
import types
import typing
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    for block in code_of(page):
        exec(compile(block, page.name, "exec"), vars(module))


def test_the_readme_shows_the_minimal_example():
    assert (ROOT / "examples" / "minimal.py").read_text().endswith(code_of(PAGES[0])[0])


def test_links_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert [link for link in links if not link.exists()] == []
    assert set(PAGES[1:]) <= {link.resolve() for link in links}


@pytest.mark.parametrize("name", ["trainloop", "trainloop.callbacks", "trainloop.checkpoint", "trainloop.embedding"])
def test_public_names_have_docstrings(name):
    package = importlib.import_module(name)
    public = {name: getattr(package, name) for name in package.__all__ if not typing.get_origin(getattr(package, name))}
    for owner in filter(inspect.isclass, list(public.values())):
        members = (
            key for key, value in vars(owner).items() if inspect.isfunction(value) or isinstance(value, property)
        )
        public |= {
            f"{owner.__name__}.{key}": getattr(owner, key) for key in members if not key.startswith(("_", "on_"))
        }
    assert [name for name, value in public.items() if not inspect.getdoc(value)] == []
