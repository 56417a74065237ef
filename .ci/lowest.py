"""Print each dependency in pyproject.toml, pinned to its floor."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    if ">=" not in requirement:
        raise SystemExit(f"{requirement} declares no floor")
    print(requirement.replace(">=", "=="))
