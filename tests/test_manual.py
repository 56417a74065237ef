"""The examples in the README, the docs, the docstrings and the notebooks run as they stand."""

import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from manual import ROOT, examples

import jaxctrl as jc

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page)]


def documented():
    """Everything that the API page shows, by name."""
    page = (ROOT / "docs" / "api.md").read_text()
    found = {}
    for name, members in re.findall(r"::: jaxctrl\.(\w+)\n(?: +options: {members: \[(.*)\])?", page):
        found[name] = owner = getattr(jc, name)
        for member in re.findall(r"\w+", members):
            found[f"{name}.{member}"] = getattr(owner, member, None)
    return found


DOCUMENTED = documented()
WITH_EXAMPLES = [name for name, item in DOCUMENTED.items() if ">>>" in (item.__doc__ or "")]


def test_every_public_name_is_in_the_api_page():
    assert {name for name in DOCUMENTED if "." not in name} == set(jc.__all__)


def test_every_docstring_gives_the_arguments_and_the_result():
    lacking = []
    for name, item in DOCUMENTED.items():
        text = inspect.getdoc(item) or ""
        if not callable(item) or inspect.isabstract(item) or item is jc.Source:
            continue
        signature = inspect.signature(item)
        arguments = [] if item in (jc.Fault, jc.Phase) else [each for each in signature.parameters if each != "self"]
        lacking += [f"{name}({each})" for each in arguments if not re.search(rf"\b{each}: ", text)]
        returns = not inspect.isclass(item) and signature.return_annotation is not None
        lacking += [f"{name}'s result"] * (returns and "Returns:" not in text) + [name] * (not text)
    assert lacking == []


def test_the_main_names_have_examples():
    main = "drc_ons drc simulate compare sweep Live Task LinearSystem identify parameter_free"
    assert {*main.split(), "Controller", "Cost", "Source", "Plant", "Learner"} <= set(WITH_EXAMPLES)


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_docstrings_examples(name):
    names = dict(jc=jc, jax=jax, jnp=jnp, np=np, __name__="example")
    test = doctest.DocTestParser().get_doctest(DOCUMENTED[name].__doc__, names, name, None, None)
    with jax.numpy_rank_promotion("allow"):
        assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples(page, tmp_path):
    command = [sys.executable, "-c", examples(page)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        # test_claims.py runs what the second and the fourth do.
        pytest.param(path, id=path.stem, marks=[pytest.mark.exhaustive] * (path.stem[0] in "24"))
        for path in sorted(ROOT.glob("notebooks/*.ipynb"))
    ],
)
def test_a_notebook(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    program = Path(sys.executable).with_name("jupyter-execute")
    command = [program, path, "--output", tmp_path / "executed"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "image/png" in (tmp_path / "executed.ipynb").read_text()
