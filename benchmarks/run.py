"""Time every feature through each interface; print a table and write JSON.

It runs on whatever device JAX finds.

    python benchmarks/run.py                # everything
    python benchmarks/run.py batch single   # some sections
"""

import argparse
import json
import platform
import time
from pathlib import Path

import features
import held
import jax
import pandas as pd
import rollouts

SECTIONS = {
    function.__name__: function
    for function in (*rollouts.SECTIONS, *held.SECTIONS, *features.SECTIONS)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)}")
    parser.add_argument("--json", type=Path, default=Path("results/benchmarks.json"))
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {sorted(unknown)}")
    rows = []
    for name in options.sections or SECTIONS:
        started = time.perf_counter()
        rows += [dict(section=name, **row) for row in SECTIONS[name]()]
        print(f"{name}: done in {time.perf_counter() - started:.0f} s", flush=True)
        jax.clear_caches()
    print(
        pd.DataFrame(rows).to_string(
            index=False, na_rep="", float_format=lambda value: f"{value:.4g}"
        )
    )
    machine = dict(
        jax=jax.__version__, device=jax.devices()[0].device_kind, python=platform.python_version()
    )
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps(dict(machine=machine, rows=rows), indent=1))
