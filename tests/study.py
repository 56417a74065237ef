"""A small study, which tests also run in processes of its own."""

import sys
import time
from pathlib import Path

import jax
import problems

import jaxctrl as jc


def swept(**options):
    def run(gain, seed):
        return jc.simulate(problems.task(), jc.static_feedback(gain), steps=64, key=seed)

    return jc.sweep(run, gain=[0.0, -0.1, -0.2], seed=7, **options)


def compared():
    return jc.compare(problems.task(), {"DRC-ONS": problems.controller(memory=2)}, steps=64, seeds=5)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    mode, folder = sys.argv[1], Path(sys.argv[2])
    if mode == "distributed":
        address, rank = f"127.0.0.1:{sys.argv[3]}", int(sys.argv[4])
        jax.distributed.initialize(
            address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        jc.save_results(swept(folder=folder / "shared"), folder / f"sweep-{rank}.nc")
        jc.save_results(compared(), folder / f"compare-{rank}.nc")
    else:
        if mode == "stall":  # Hang in the middle of a write, once three batches are safe.
            sys.addaudithook(
                lambda event, _: event == "os.rename" and len(list(folder.glob("batch-*"))) >= 3 and time.sleep(600)
            )
        swept(folder=folder, batch_size=3)
