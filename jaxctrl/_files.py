"""Files that appear whole or not at all and carry a format version, and stored controller states."""

import io
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ._arrays import as_host, is_key

T = TypeVar("T")

ARRAYS_FORMAT = 1


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """A reader sees the old file or the whole new one, even if this process is killed."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_format(found: Any, supported: int, path: Any) -> None:
    if found is None:
        raise ValueError(f"{path} has no jaxctrl format version, so it is not this kind of file")
    if int(found) > supported:
        raise ValueError(f"{path} has format {found}, but this jaxctrl reads up to format {supported}: upgrade it")


def save_arrays(path: str | os.PathLike[str], arrays: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, jaxctrl_format=ARRAYS_FORMAT, **arrays)
    write_atomically(path, buffer.getvalue())


def load_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file))
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise ValueError(f"{path} is damaged, or is not a file of arrays: {error}") from None
    check_format(arrays.pop("jaxctrl_format", None), ARRAYS_FORMAT, path)
    return arrays


def save_state(path: str | os.PathLike[str], state: Any) -> None:
    """Write a controller's state, or a run's `final`, as a NumPy .npz file with a format version."""
    save_arrays(path, _named_leaves(state))


def load_state(path: str | os.PathLike[str], like: T) -> T:
    """Read what `save_state` wrote. `like` is any state of the same controller, such as `controller.init()`."""
    stored, wanted = load_arrays(path), _named_leaves(like)
    for name in sorted(stored.keys() | wanted.keys()):
        found, needed = (
            f"{part[name].dtype}{list(part[name].shape)}" if name in part else "absent" for part in (stored, wanted)
        )
        if found != needed:
            raise ValueError(f"{path} holds another controller's state: its {name} is {found}, but should be {needed}")
    leaves, structure = jax.tree.flatten(like)
    restore = lambda name, leaf: (
        jax.random.wrap_key_data(jnp.asarray(stored[name])) if is_key(leaf) else jnp.asarray(stored[name])
    )
    return structure.unflatten(map(restore, wanted, leaves))


def _named_leaves(tree: Any) -> dict[str, np.ndarray]:
    return {
        "." + jax.tree_util.keystr(path, simple=True, separator="."): as_host(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
