"""Keeping the processes of `jax.distributed` in step.

Each of them must make the same calls in the same order.
"""

import hashlib
import pickle
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class _Failure(NamedTuple):
    """An error in words, since not every exception can be pickled."""

    message: str
    refusal: bool


def in_every_process[T](action: Callable[[], T]) -> list[T]:
    """What `action` returns in each process.

    If it raises in one, it raises in all, so that none is left waiting.
    """
    if jax.process_count() == 1:
        return [action()]
    try:
        own = pickle.dumps(action())
    except Exception as error:
        _exchange(
            pickle.dumps(
                _Failure(f"{type(error).__name__}: {error}", isinstance(error, ValueError))
            )
        )
        raise
    outcomes = [pickle.loads(data) for data in _exchange(own)]
    for process, outcome in enumerate(outcomes):
        if isinstance(outcome, _Failure):
            kind = ValueError if outcome.refusal else RuntimeError
            raise kind(f"process {process} stopped with {outcome.message}")
    return outcomes


def require_same_experiment(describe: Callable[[], str | bytes]) -> None:
    """Raise `ValueError` in all processes unless `describe` gives the same in each.

    With one, it is not called.
    """
    if jax.process_count() == 1:
        return

    def digest() -> bytes:
        description = describe()
        return hashlib.sha256(
            description.encode() if isinstance(description, str) else description
        ).digest()

    digests = in_every_process(digest)
    if others := [process for process, theirs in enumerate(digests) if theirs != digests[0]]:
        raise ValueError(
            f"the processes run different experiments: that of {others} is not that of process 0. "
            "Give them all the same arguments, precision and library versions"
        )


def own_share(indices: np.ndarray) -> np.ndarray:
    """This process's part of the work. It depends on nothing that can differ between machines."""
    return np.array_split(indices, jax.process_count())[jax.process_index()]


def _exchange(data: bytes) -> list[bytes]:
    """Every process's bytes. Numbers travel as bytes too, since JAX would round 64 bits to 32."""
    lengths = _gather(np.array([len(data)], "<u8").view(np.uint8)).view("<u8").ravel()
    rows = _gather(np.frombuffer(data.ljust(int(lengths.max())), np.uint8))
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


def _gather(row: np.ndarray) -> np.ndarray:
    """One row per process, through one device of each.

    JAX's `process_allgather` needs equal numbers of devices.
    """
    devices = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    mesh = Mesh(np.array(devices), ("processes",))
    with jax.set_mesh(mesh):
        rows = jax.make_array_from_callback(
            (len(devices), len(row)),
            NamedSharding(mesh, PartitionSpec("processes")),
            lambda _: row[None],
        )
        gathered = jax.jit(_identity, out_shardings=NamedSharding(mesh, PartitionSpec()))
        with jax.disable_jit(False):
            return np.array(jax.device_get(gathered(rows)))


def _identity(rows: jax.Array) -> jax.Array:
    return rows
