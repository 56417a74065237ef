import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import jaxctrl as jc

PACKAGE = Path(jc.__file__).parent
# Each room may import from those in the rows before its own.
ROWS = [
    {"_backend"},
    {"core"},
    {"domains", "systems"},
    {"learners"},
    {"controllers"},
    {"evaluation"},
    {"live", "experiments"},
    {"examples"},
]


def imports():
    """For each module, the package's modules that it imports."""
    found = {}
    for path in PACKAGE.glob("*/*.py"):
        room = path.parent.name
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if getattr(node, "level", 0)]
        found[f"{room}.{path.stem}"] = {f"{room}.{node.module}" if node.level == 1 else node.module for node in nodes}
    return found


def test_imports_run_downwards_only_and_in_no_circle():
    row = {room: index for index, rooms in enumerate(ROWS) for room in rooms}
    pairs = {
        (module.split(".")[0], target.split(".")[0]) for module, targets in imports().items() for target in targets
    }
    assert len(pairs) > 25 and ("learners", "systems") not in pairs
    assert [pair for pair in pairs if pair[0] != pair[1] and row[pair[0]] <= row[pair[1]]] == []
    graphlib.TopologicalSorter(imports()).prepare()


def test_only_the_backend_knows_the_device_or_the_compiler():
    telltales = r'on_cpu|"[cgt]pu"|compiler_options|optimization_barrier|custom_vmap|lax\.linalg'
    files = [path for path in PACKAGE.glob("*/*.py") if re.search(telltales, path.read_text())]
    assert {path.parent.name for path in files} == {"_backend"}


def test_importing_leaves_jax_alone():
    """Starting a backend would get in the way of `jax.distributed.initialize`."""
    script = (
        "import jax; before = dict(jax.config.values); from jaxctrl import *\n"
        "assert before.items() <= jax.config.values.items()\n"
        "jax.config.update('jax_num_cpu_devices', 2)"
    )
    assert subprocess.run([sys.executable, "-W", "error", "-c", script]).returncode == 0
