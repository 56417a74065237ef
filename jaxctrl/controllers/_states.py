"""Stored states: one array per leaf, and what says which controller they belong to.

A file's arrays are named `.path` for a leaf, `dtype.path` for the name of a dtype that NumPy's
files lack, and `controller:name` for a setting. Format 1 has only the first kind.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core._arrays import as_host, is_key
from ..core._controller import Controller, as_controller
from ..core._files import FilePath, load_versioned, save_arrays
from ._settings import Settings, first_difference, settings_of
from ._state_names import migrated, named_leaves

_SETTING = "controller:"
_KEY = "key:"  # Before the name of a random key's implementation.


def save_state(path: FilePath, state: object, *, controller: Controller[Any] | None = None) -> None:
    """Write a state as a NumPy .npz file, which appears whole or not at all.

    Args:
        path: The file. An existing one keeps its mode, and a symbolic link is followed.
        state: A controller's state, or a run's `final`: any pytree of arrays, random keys and
            numbers.
        controller: The controller that the state belongs to. Its model and settings are stored too,
            so that `load_state` can refuse another.
    """
    write_state(path, state, _settings_if_given(controller))


def load_state[T](path: FilePath, like: T, *, controller: Controller[Any] | None = None) -> T:
    """Read what `save_state` wrote, or raise `ValueError` if it is another controller's state.

    Args:
        path: The file.
        like: Any state of the same controller, such as `controller.init()`. It gives the structure
            and shapes.
        controller: If the file was saved with a controller, this one must match it within rounding.

    Returns:
        The stored state, in the structure of `like`.
    """
    return read_state(path, like, _settings_if_given(controller))


def write_state(path: FilePath, state: object, settings: Settings) -> None:
    arrays = {_SETTING + name: value for name, value in settings.items()}
    for name, leaf in named_leaves(state).items():
        array = as_host(leaf)
        if array.dtype.hasobject:
            raise ValueError(
                f"state must hold only arrays and numbers, but its {name} is a "
                f"{type(leaf).__name__}"
            )
        if is_key(leaf):
            arrays[f"dtype{name}"] = np.asarray(_key_name(leaf))
        elif array.dtype.isbuiltin == 2:  # Such as bfloat16.
            arrays[f"dtype{name}"] = np.asarray(array.dtype.name)
            array = array.view(f"u{array.itemsize}")
        arrays[name] = array
    save_arrays(path, arrays)


def read_state[T](path: FilePath, like: T, settings: Settings) -> T:
    version, arrays = load_versioned(path)
    refusal = f"{path} holds another controller's state"
    stored = {
        name.removeprefix(_SETTING): value
        for name, value in arrays.items()
        if name.startswith(_SETTING)
    }
    if stored and settings and (difference := first_difference(stored, settings)):
        raise ValueError(f"{refusal}: {difference}")

    wanted = named_leaves(like)
    arrays = migrated(arrays, version, wanted)
    for name in arrays:
        if name not in wanted and not name.startswith((_SETTING, "dtype.")):
            raise ValueError(
                f"{refusal}: its {name} is {_form(arrays[name])}, but should be absent"
            )
    leaves = []
    for name, example in wanted.items():
        if name not in arrays:
            raise ValueError(f"{refusal}: its {name} is absent, but should be {_form(example)}")
        leaf = _decoded(arrays[name], str(arrays.get(f"dtype{name}", "")), example)
        if not _fits(leaf, example):
            raise ValueError(
                f"{refusal}: its {name} is {_form(leaf)}, but should be {_form(example)}"
            )
        leaves.append(_in_kind(leaf, example))
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _settings_if_given(controller: Controller[Any] | None) -> Settings:
    return {} if controller is None else settings_of(as_controller(controller))


def _key_name(key: object) -> str:
    assert isinstance(key, jax.Array)
    return f"{_KEY}{jax.random.key_impl(key)}"


def _decoded(array: np.ndarray, dtype: str, example: object) -> np.ndarray | jax.Array:
    """The leaf that a stored array stands for.

    Format 1 names no dtype, so there the example decides.
    """
    plain = as_host(example)
    if is_key(example) and dtype in ("", _key_name(example)):
        assert isinstance(example, jax.Array)
        if _form(array) == _form(
            plain
        ):  # The example also knows an implementation of the user's own.
            return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(example))
        return array
    if dtype.startswith(_KEY):
        return jax.random.wrap_key_data(jnp.asarray(array), impl=dtype.removeprefix(_KEY))
    if dtype:
        return array.view(jnp.dtype(dtype))
    if array.dtype.kind == "V" and array.itemsize == plain.itemsize:
        return array.view(plain.dtype)
    return array


def _fits(leaf: np.ndarray | jax.Array, example: object) -> bool:
    if is_key(leaf) or is_key(example):
        return is_key(leaf) and is_key(example) and leaf.shape == getattr(example, "shape", None)
    if isinstance(example, jax.Array | np.ndarray | np.generic):
        return _form(leaf) == _form(example)
    # A Python number has no width, and becomes an array on its way through `jit`.
    return leaf.shape == () and leaf.dtype.kind == np.asarray(example).dtype.kind


def _in_kind(leaf: np.ndarray | jax.Array, example: object) -> object:
    """As the example's kind of value, since JAX would round a NumPy float64 to float32."""
    if isinstance(example, jax.Array):
        return jnp.asarray(leaf)
    if isinstance(example, np.ndarray):
        return leaf
    return leaf[()] if isinstance(example, np.generic) else leaf.item()


def _form(leaf: object) -> str:
    array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    return f"{array.dtype}{list(array.shape)}"
