"""Any optax optimiser as a learner."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, PyTree

from .._backend import WithDerivative, cast, jvp_of_arrays, precise, select
from ..core._arrays import as_array, expect
from ..core._linalg import Scalar
from ..core._status import StepInfo
from ..domains._domain import Domain
from ._gradient_descent import GradientDescent
from ._learner import AffineLoss, Learner, Loss, Params


class Optax(Learner[PyTree]):
    """An optax optimiser, followed by a Euclidean projection.

    One that needs the loss itself is given `value`, `grad` and `value_fn`.

    Args:
        optimizer: A factory such as `optax.adam`, or a finished transformation.
        **arguments: The factory's. Real ones then sweep without recompiling, and take gradients.

    Examples:
        >>> import optax
        >>> learner = jc.Optax(optax.adam, learning_rate=0.01)
    """

    factory: Any = eqx.field(static=True)
    options: tuple[tuple[str, object], ...] = eqx.field(static=True)
    hyperparameters: dict[str, Array]

    def __init__(
        self, optimizer: Callable[..., Any] | optax.GradientTransformation, **arguments: object
    ) -> None:
        finished = isinstance(optimizer, optax.GradientTransformation)
        if not (finished or callable(optimizer)) or (finished and arguments):
            raise ValueError(
                "optimizer must be an optax factory and its arguments, or a transformation alone"
            )
        is_real = lambda value: isinstance(value, float) or eqx.is_inexact_array(value)
        real = sorted(name for name, value in arguments.items() if is_real(value))
        self.factory = optimizer
        self.options = tuple((name, value) for name, value in arguments.items() if name not in real)
        self.hyperparameters = {name: as_array(arguments[name], name) for name in real}

    def _transformation(self, dtype: DTypeLike) -> optax.GradientTransformationExtraArgs:
        transformation = self.factory
        if not isinstance(transformation, optax.GradientTransformation):
            transformation = self.factory(**dict(self.options), **cast(self.hyperparameters, dtype))
        return optax.with_extra_args_support(transformation)

    def init(self, params: Params) -> PyTree:
        state = self._transformation(params.dtype).init(params)
        return cast(jax.tree.map(jnp.asarray, state), params.dtype)

    @precise
    def update(
        self, state: PyTree, params: Params, loss: Loss, domain: Domain
    ) -> tuple[Params, PyTree, StepInfo]:
        if not isinstance(loss, AffineLoss):  # A derivative rule cannot see into a closure.
            loss = eqx.filter_closure_convert(loss, params)
        value, gradient = jax.value_and_grad(loss)(params)
        params, state = _step(gradient, value, self, state, params, loss)
        projection = domain.nearest(params)
        return projection.point, state, projection.info


def as_learner(learner: Learner[Any] | optax.GradientTransformation | None) -> Learner[Any]:
    if learner is None:
        return GradientDescent()
    if isinstance(learner, optax.GradientTransformation):
        return Optax(learner)
    example = "a learner such as SemiONS() or Optax(optax.adam, learning_rate=0.01)"
    expect(learner, Learner, "learner", example)
    return learner


def _plain_step(
    gradient: Params, value: Scalar, learner: Optax, state: PyTree, params: Params, loss: Loss
) -> tuple[Params, PyTree]:
    transformation = learner._transformation(params.dtype)
    extras: dict[str, Any] = dict(value=value, grad=gradient, value_fn=lambda point: loss(point))
    with jax.numpy_dtype_promotion("standard"):  # optax raises real settings to integer powers.
        change, after = transformation.update(gradient, state, params, **extras)
    stepped = cast((optax.apply_updates(params, change), after), params.dtype)
    # Some divide by the size of the gradients so far. A controller's first are zero, or underflow.
    vanishing = abs(gradient).max() < float(jnp.finfo(gradient.dtype).tiny) ** 0.4
    skipped = vanishing & ~_is_sound(stepped)
    return select(skipped, (params, state), stepped)  # pyright: ignore[reportReturnType]


def _is_sound(tree: PyTree) -> Bool[Array, ""]:
    """Infinity may be a state's marker, but NaN never is."""
    leaves = jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))
    return jnp.isfinite(leaves[0]).all() & ~jnp.stack([jnp.isnan(x).any() for x in leaves]).any()


_step = WithDerivative(_plain_step)


@_step.defjvp
def _step_rule(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    # Adam and its kin take the root of a sum of squared gradients, whose derivative at zero is
    # infinite. Taking the derivative just beside zero makes it finite and leaves the values alone.
    gradient, *rest = primals
    nudge = float(jnp.finfo(gradient.dtype).tiny) ** 0.35
    nudged = jnp.where(abs(gradient) < nudge, nudge, gradient)
    return _step(*primals), jvp_of_arrays(_plain_step, (nudged, *rest), tangents)[1]
