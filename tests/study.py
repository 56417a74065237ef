"""Small studies, which tests also run in processes of their own, and which tests/stored holds the
files of.
"""

import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import problems
from jax.sharding import AxisType, PartitionSpec

import jaxctrl as jc
from jaxctrl._backend._devices import devices

A, B, C = np.array([[0.9, 0.2], [0.0, 0.8]]), np.array([[0.0], [1.0]]), np.array([[1.0, 0.0]])
AXES = dict(gain=[0.0, -0.1, -0.2], seed=7)
STORED_POINTS = [0, 1, 2, 3, 4, 5, 9, 10, 11, 12, 13, 14]


def run(gain, seed):
    return jc.simulate(problems.task(), jc.static_feedback(gain), steps=64, key=seed)


def swept(**options):
    return jc.sweep(run, **AXES, **options)


def compared(**options):
    return jc.compare(problems.task(), {"DRC-ONS": problems.controller(memory=2)}, steps=64, seeds=5, **options)


def explorer(key=3):
    controller = jc.drc_ons_unknown(jc.static_feedback(0.0), problems.cost(), steps=1000, memory=2)
    return jc.Live(controller, problems.cost(), key=key)


# How each stored Live was built, and the steps that it had taken.
LIVE = {
    "live": (lambda **settings: jc.Live(problems.controller(**settings), problems.cost(), listen=0), 100),
    "explorer": (explorer, 300),
    # Saved between an update and its switch.
    "held": (lambda: jc.Live(problems.controller(memory=161, update_every=50), problems.cost(), listen=0), 110),
}


def drive(live, x, times, actuator=lambda u: u):
    inputs = []
    for t in times:
        inputs.append(actuator(live.act(C @ x)))
        live.update(inputs[-1])
        x = A @ x + B @ inputs[-1] + np.sin(2 * np.pi * t / 30)
    return x, np.array(inputs)


def distributed(folder, port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    (folder / "taken").mkdir(exist_ok=True)
    (folder / "taken" / "notes.txt").touch()

    def fails_late(x):
        def check(x):
            if x == 3:
                raise OSError("the disk is full")
            return x

        return jax.pure_callback(check, x, x, vmap_method="sequential")

    def pushed(size):
        return jc.Task(problems.plant(), problems.cost(), jc.Adversary(lambda seen: size * jnp.cos(seen.x)))

    refused = {
        "function": lambda: jc.sweep(lambda x: (rank + 1.0) * x, x=[1.0, 2.0], folder=folder / "unused"),
        "axes": lambda: jc.sweep(lambda x: x, x=[1.0, 2.0 + rank]),
        "argument": lambda: jc.sweep(lambda x: x, x=[1.0] * rank),
        "folder": lambda: jc.sweep(lambda x: x, x=[1.0], folder=folder / ("taken" if rank else "unused")),
        "comparison": lambda: jc.compare(pushed(rank + 1.0), {"idle": jc.static_feedback(0.0)}, steps=9, seeds=2),
        "seeds": lambda: jc.compare(pushed(1.0), {"idle": jc.static_feedback(0.0)}, steps=9, seeds=rank),
        "batch": lambda: jc.sweep(fails_late, x=np.arange(4.0)),
    }
    errors = {}
    for name, call in refused.items():
        try:
            call()
        except (ValueError, RuntimeError) as error:
            errors[name] = str(error)
    (folder / f"errors-{rank}.json").write_text(json.dumps(errors))
    jc.save_results(swept(folder=folder / "shared"), folder / f"sweep-{rank}.nc")
    jc.save_results(swept(folder=folder / "old", batch_size=2 + 3 * rank), folder / f"resumed-{rank}.nc")
    jc.save_results(jc.sweep(lambda x: x, x=[1.0]), folder / f"single-{rank}.nc")
    jc.save_results(compared(), folder / f"compare-{rank}.nc")


def on_meshes(folder):
    def weighted(shard):
        weights = jnp.arange(4.0)
        found = jc.sweep(lambda x: shard(x * weights, PartitionSpec("columns")).sum(), x=[1.0, 2.0, 3.0])
        assert found.value.values.tolist() == [6, 12, 18]

    swept(folder=folder / "shared")
    for kind, shard in (("Explicit", jax.sharding.reshard), ("Auto", jax.lax.with_sharding_constraint)):
        with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "columns"), axis_types=(AxisType[kind],) * 2)):
            task = problems.task()  # Its arrays are on the mesh.
            own = lambda gain, seed, task=task: jc.simulate(task, jc.static_feedback(gain), steps=64, key=seed)
            jc.save_results(jc.sweep(own, **AXES), folder / f"sweep-{kind}.nc")
            jc.save_results(compared(), folder / f"compare-{kind}.nc")
            swept(folder=folder / "shared")
            weighted(shard)
    with jax.default_device(jax.devices()[3]):
        jc.save_results(swept(), folder / "sweep-default.nc")
        assert devices() == [jax.devices()[3]]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    mode, folder = sys.argv[1], Path(sys.argv[2])
    if mode == "distributed":
        distributed(folder, int(sys.argv[3]), int(sys.argv[4]))
    elif mode == "meshes":
        on_meshes(folder)
    else:
        if mode == "stall":  # Hang in the middle of a write, once three batches are safe.
            sys.addaudithook(
                lambda event, _: event == "os.rename" and len(list(folder.glob("batch-*"))) >= 3 and time.sleep(600)
            )
        swept(folder=folder, batch_size=3)
