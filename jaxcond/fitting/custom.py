"""Run an optax optimiser of the caller's choice through the one loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxcond.branching import select_members
from jaxcond.fitting.descent import GradientMethod, Run, State, Vector

# A first-order optimiser has converged when no coordinate has a slope above this, in nats.
NEGLIGIBLE_SLOPE = 1e-3
# A step whose cosine with the gradient is above this goes uphill by design, and not by chance.
STRAIGHT = 0.999


class _Memory(NamedTuple):
    own: optax.OptState
    step: Vector  # the last one
    damping: Array
    heading: Array  # of the first telling step: 1 for downhill, −1 for straight uphill, or 0


class Custom(GradientMethod):
    """Any optax optimiser. It sees the loss for each of `count` observations."""

    optimizer: optax.GradientTransformation = eqx.field(static=True)
    loss: Callable[[Vector], Array]
    count: float

    def initial(self, point: Vector) -> _Memory:
        own = _first_accepted(lambda: self.optimizer.init(point), [{}])
        own = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), own)
        return _Memory(own, jnp.zeros_like(point), jnp.ones((), point.dtype), jnp.int32(0))

    def advance(self, state: State, value: Array, gradient: Vector) -> State:
        own, step, damping, heading = memory = state.memory
        update, later = self._update(own, state.trial, value / self.count, gradient / self.count)
        rise, steepest = (
            jnp.sum(update * gradient),
            jnp.linalg.norm(update) * jnp.linalg.norm(gradient),
        )
        latest = (rise < 0).astype(jnp.int32) - (rise > STRAIGHT * steepest).astype(jnp.int32)
        heading = jnp.where(heading == 0, latest, heading)
        # A step that fails is taken back by half, and so are all later ones.
        onward = (
            state.trial + damping * update,
            _Memory(later, damping * update, damping, heading),
        )
        retreat = state.trial - step / 2, memory._replace(step=step / 2, damping=damping / 2)
        trial, memory = select_members(jnp.isfinite(value), onward, retreat)
        lower = value < state.value
        converged = lower & (abs(gradient).max(initial=0) < NEGLIGIBLE_SLOPE)
        point, best = select_members(lower, (state.trial, value), (state.point, state.value))
        return State(point, best, trial, converged | jnp.isinf(best), converged, memory)

    @staticmethod
    def was_idle(run: Run) -> Array:
        """Return whether the optimiser gained nothing because it stood still or went uphill."""
        return (run.memory.heading <= 0) & (run.value >= run.history[0]) & ~run.converged

    def _update(self, own: optax.OptState, point: Vector, value: Array, slope: Vector) -> Any:
        def loss(point: Vector) -> Array:
            return self.loss(point) / self.count

        def update(**extras: Any) -> Any:
            return optax.with_extra_args_support(self.optimizer).update(slope, own, point, **extras)

        # Line searches need the first set, `sophia` the second, and `sam` refuses both.
        searching = {"value": value, "grad": slope, "value_fn": loss}
        return _first_accepted(update, [searching, searching | {"obj_fn": loss}, {}])


def _first_accepted[T](call: Callable[..., T], choices: list[dict[str, Any]]) -> T:
    """Call an optimiser's function with the first set of arguments that it takes."""
    errors = []
    for arguments in choices:
        try:
            return call(**arguments)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            errors.append(error)
    raise ValueError(
        "`fit` cannot use this `optimizer`. It passes the parameters as one flat vector, which "
        "does not suit one that needs a pytree of its own, such as `partition` or `lookahead`. "
        "Hold parameters with `fixed=`, or write your own loop with `unconstrain`. The optimiser "
        f"raised: {errors[0]!r}"
    ) from errors[0]
