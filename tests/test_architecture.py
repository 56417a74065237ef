import ast
import subprocess
import sys
from pathlib import Path

import jaxctrl as jc

PACKAGE = Path(jc.__file__).parent
ALLOWED = {
    "domains": set(),
    "learners": {"domains"},
    "systems": set(),
    "controllers": {"domains", "learners", "systems"},
    "evaluation": {"domains", "learners", "systems", "controllers"},
    "experiments": {"domains", "learners", "systems", "controllers", "evaluation"},
}


def test_imports_run_downwards_only():
    checked = 0
    for path in PACKAGE.rglob("*.py"):
        room, depth = path.parent.name, len(path.relative_to(PACKAGE).parts)
        if depth == 1 and path.stem in ("__init__", "__main__", "cli"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == depth:
                target, checked = (node.module or "").partition(".")[0], checked + 1
                assert target.startswith("_") or target in ALLOWED.get(room, ()), (
                    f"{path} imports {target}"
                )
    assert checked > 100


def test_importing_leaves_jax_alone():
    """Starting a backend would get in the way of `jax.distributed.initialize`."""
    script = (
        "import jax; before = dict(jax.config.values); import jaxctrl\n"
        "assert before.items() <= jax.config.values.items()\n"
        "jax.config.update('jax_num_cpu_devices', 2)"
    )
    assert subprocess.run([sys.executable, "-W", "error", "-c", script]).returncode == 0


def test_every_public_name_is_in_the_api_page():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    assert [name for name in jc.__all__ if f"`{name}" not in page] == []
