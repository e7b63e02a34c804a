"""The optimisation loop. Each step evaluates the loss once, so that it is compiled only once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcond.branching import select_members
from jaxcond.module import Module

Vector = Any  # of shape (p,): a NumPy array on the host, or a JAX one

# A first-order optimiser has converged when no coordinate has a slope above this, in nats.
NEGLIGIBLE_SLOPE = 1e-3


class State(NamedTuple):
    """A run's best point so far, and the point that it wants evaluated next."""

    point: Vector
    value: Float[Array, ""]
    trial: Vector
    done: Bool[Array, ""]
    converged: Bool[Array, ""]
    memory: Any


class Run(NamedTuple):
    """The end of a run. The value is infinite if the loss was not finite at the start."""

    point: Vector
    value: Float[Array, ""]
    converged: Bool[Array, ""]
    history: Float[Array, " steps"]


class Custom(Module):
    """Any optax optimiser. It sees the loss for each of `count` observations."""

    optimizer: optax.GradientTransformation = eqx.field(static=True)
    loss: Callable[[Vector], Array]
    count: Any

    def initial(self, point: Vector) -> Any:
        memory = jax.tree.map(
            lambda x: jnp.asarray(x, jnp.result_type(x)), self.optimizer.init(point)
        )
        return memory, jnp.zeros_like(point), jnp.ones((), point.dtype)

    def advance(self, state: State, value: Array, gradient: Vector) -> State:
        memory, step, damping = state.memory
        update, later = optax.with_extra_args_support(self.optimizer).update(
            gradient / self.count,
            memory,
            state.trial,
            value=value / self.count,
            grad=gradient / self.count,
            value_fn=lambda point: self.loss(point) / self.count,
        )
        # A step that fails is taken back by half, and so are all later ones.
        onward = state.trial + damping * update, (later, damping * update, damping)
        retreat = state.trial - step / 2, (memory, step / 2, damping / 2)
        trial, memory = select_members(jnp.isfinite(value), onward, retreat)
        lower = value < state.value
        converged = lower & (abs(gradient).max(initial=0) < NEGLIGIBLE_SLOPE)
        point, best = select_members(lower, (state.trial, value), (state.point, state.value))
        return State(point, best, trial, converged | jnp.isinf(best), converged, memory)


def minimize(
    evaluate: Callable[[Vector], tuple[Array, Vector]],
    method: Any,
    start: Vector,
    steps: int,
    bar: Any = None,
    until: Callable[[State], bool] = lambda state: False,
) -> Run:
    """Descend from `start`, where `evaluate` gives the loss and its gradient.

    With a progress `bar` the loop runs in Python, so that Ctrl-C or `until` stops it. Without one
    it can be traced, and the history has a fixed length.
    """
    state = _initial(method, start)
    if bar is not None:
        values: list[Any] = []
        while len(values) < steps and not (state.done or until(state)):
            state = _advance(method, state, *evaluate(state.trial))
            values.append(np.asarray(state.value))
            bar.set_postfix_str(f"objective {-values[-1]:.3f}", refresh=False)
            bar.update()
        return Run(*jax.device_get((state.point, state.value, state.converged, np.array(values))))

    def step(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, index, history = carry
        state = _advance(method, state, *evaluate(state.trial))
        return state, index + 1, history.at[index].set(state.value)

    carry = state, jnp.int32(0), jnp.full(steps, -jnp.inf, start.dtype)
    state, _, history = lax.while_loop(lambda c: ~c[0].done & (c[1] < steps), step, carry)
    return Run(state.point, state.value, state.converged, jnp.maximum(history, state.value))


@jax.jit
def _initial(method: Any, start: Vector) -> State:
    no = jnp.array(False)
    return State(start, jnp.array(jnp.inf, start.dtype), start, no, no, method.initial(start))


@jax.jit
def _advance(method: Any, state: State, value: Array, gradient: Vector) -> State:
    usable = jnp.isfinite(value) & jnp.isfinite(gradient).all()
    # These reach the code inside optax.
    with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
        return method.advance(
            state, jnp.where(usable, value, jnp.inf), jnp.where(usable, gradient, 0)
        )
