"""Calls from a Python loop, where handing over the arguments takes longer than the work."""

import weakref
from typing import Any

from jax.tree_util import Partial
from jaxtyping import PyTree

from ._compiler import is_outermost
from ._trees import Packed, pack

_PACKED: dict[int, Packed[Any]] = {}


def packed_once[T](module: T) -> Packed[T]:
    """`pack`, remembered for as long as the module lives. Modules never change."""
    if id(module) not in _PACKED:
        if not is_outermost():  # Its arrays may be tracers, which must not outlive their trace.
            return pack(module)
        _PACKED[id(module)] = pack(module)
        weakref.finalize(module, _PACKED.pop, id(module), None)
    return _PACKED[id(module)]


def quick_method[T](function: T) -> T:
    """A method that binds to a pytree, as Equinox's do, but without building a module."""

    class Method:
        def __get__(self, module: object, owner: type | None = None) -> object:
            return function if module is None else Partial(function, module)  # pyright: ignore[reportArgumentType]

    return Method()  # pyright: ignore[reportReturnType]


def changes(before: PyTree, after: PyTree) -> PyTree:
    """The fields of nested NamedTuples that differ. `jit` would copy those that it returns."""
    if type(before) is not type(after) or not hasattr(before, "_fields"):
        return after
    pairs = zip(before._fields, before, after, strict=True)
    return {name: changes(old, new) for name, old, new in pairs if old is not new}


def with_changes(before: PyTree, changed: PyTree) -> PyTree:
    """The inverse of `changes`."""
    if not isinstance(changed, dict) or not hasattr(before, "_fields"):
        return changed
    fields = {name: with_changes(getattr(before, name), part) for name, part in changed.items()}
    return before._replace(**fields)
