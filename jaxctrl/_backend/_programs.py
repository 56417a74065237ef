"""Looking into a traced program."""

from collections.abc import Callable, Iterator

import jax.extend
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import PRNGKeyArray, PyTree

from ._devices import platform_name

_LAPACK_CALLS = {value for value in vars(lax.linalg).values() if isinstance(value, Primitive)}


def equations(jaxpr: Jaxpr, closed: str = "") -> Iterator[JaxprEqn]:
    """Every operation of a program, apart from those inside the primitive named `closed`."""
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name != closed:
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner, closed)


def must_take_turns(jaxpr: Jaxpr) -> bool:
    """Whether batching a user's program could deadlock. The library's calls are `per_lane`."""
    own = equations(jaxpr, "custom_vmap_call")
    return platform_name() == "cpu" and any(step.primitive in _LAPACK_CALLS for step in own)


def depends_on_key(function: Callable[[PRNGKeyArray], PyTree]) -> bool:
    program = jax.make_jaxpr(function)(jax.random.key(0)).jaxpr
    _, used = dce_jaxpr(program, [True] * len(program.outvars))
    return used[-1]
