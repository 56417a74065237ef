"""The examples in the README, the docs and the notebooks run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_examples(page, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", EXAMPLES[page]], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    command = [
        Path(sys.executable).with_name("jupyter-execute"),
        path,
        "--output",
        tmp_path / "executed",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "image/png" in (tmp_path / "executed.ipynb").read_text()
