"""Write a file of every kind in the current format: `python tests/stored/write.py`.

A released format's files are evidence of what users have on disk, so never write those again.
"""

import shutil
import sys
from pathlib import Path

import jax
import numpy as np

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

import problems  # noqa: E402
import study  # noqa: E402

import jaxctrl as jc  # noqa: E402
from jaxctrl.core._files import FORMAT  # noqa: E402

jax.config.update("jax_enable_x64", True)

jc.save_results(study.compared(), HERE / f"results-format-{FORMAT}.nc")

final = jc.simulate(problems.task(), problems.controller(), steps=100, key=0).final
jc.save_state(HERE / f"run-format-{FORMAT}.npz", final, controller=problems.controller())

for kind, (build, steps) in study.LIVE.items():
    live = build()
    study.drive(live, np.zeros(2), range(steps))
    live.save(HERE / f"{kind}-format-{FORMAT}.npz")

states = {name: problems.stepped(controller) for name, controller in problems.one_of_each().items()}
jc.save_state(HERE / f"each-kind-format-{FORMAT}.npz", states)

folder = HERE / f"sweep-format-{FORMAT}"
shutil.rmtree(folder, ignore_errors=True)
study.swept(folder=folder, batch_size=3)
(folder / "results.nc").unlink()
for path in folder.glob("batch-*"):
    if np.load(path)["points"][0] not in study.STORED_POINTS:
        path.unlink()

with jax.enable_x64(False):
    final = jc.simulate(problems.task(), problems.controller(), steps=100, key=0).final
    jc.save_state(HERE / f"run-float32-format-{FORMAT}.npz", final)
