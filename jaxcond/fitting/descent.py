"""The optimisation loop. Each step evaluates the loss once, so that it is compiled only once."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from tqdm import tqdm

from jaxcond.boundary import Module
from jaxcond.branching import select_members

Vector = Any  # of shape (p,): a NumPy array on the host, or a JAX one
Scalar = Any  # likewise, or a Python number

# A run that gains less than this many nats in this many evaluations has reached its limit.
NEGLIGIBLE_PROGRESS, LAP = 5e-3, 50


class State(NamedTuple):
    """A run's best point so far, and the point that it wants evaluated next."""

    point: Vector
    value: Scalar  # infinite until the loss has been finite
    trial: Vector
    done: Scalar
    converged: Scalar
    memory: Any


class Run(NamedTuple):
    """The end of a run, and the best value after each evaluation."""

    point: Vector
    value: Scalar
    converged: Scalar
    history: Vector
    memory: Any


class Method(Protocol):
    """A rule for the next point to evaluate."""

    def begin(self, start: Vector) -> State: ...

    def step(self, state: State, value: Array, direction: Vector) -> State:
        """Take in the loss at `state.trial`, and its gradient or the like."""


class GradientMethod(Module):
    """A compiled `Method`. Where the loss or the gradient is not finite, it sees infinity."""

    @abc.abstractmethod
    def initial(self, point: Vector) -> Any:
        """Return the first `State.memory`."""

    @abc.abstractmethod
    def advance(self, state: State, value: Array, gradient: Vector) -> State: ...

    @jax.jit
    def begin(self, start: Vector) -> State:
        no = jnp.array(False)
        return State(start, jnp.array(jnp.inf, start.dtype), start, no, no, self.initial(start))

    @jax.jit
    def step(self, state: State, value: Array, gradient: Vector) -> State:
        usable = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        value, gradient = jnp.where(usable, value, jnp.inf), jnp.where(usable, gradient, 0)
        # optax passes no `precision`, and mixes its integer counts with floats.
        with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
            return self.advance(state, value, gradient)


class Paced(GradientMethod):
    """A method that also stops once it only creeps, as it does towards an optimum at infinity."""

    method: GradientMethod

    def initial(self, point: Vector) -> Any:
        return self.method.initial(point), jnp.int32(0), jnp.array(jnp.inf, point.dtype)

    def advance(self, state: State, value: Array, gradient: Vector) -> State:
        memory, count, earlier = state.memory
        state = self.method.advance(state._replace(memory=memory), value, gradient)
        lap_ends = count % LAP == 0
        creeps = lap_ends & (earlier - state.value < NEGLIGIBLE_PROGRESS)
        memory = state.memory, count + 1, jnp.where(lap_ends, state.value, earlier)
        return state._replace(
            done=state.done | creeps, converged=state.converged | creeps, memory=memory
        )


class Restarted(GradientMethod):
    """A method that begins again from zero if the loss is not finite at its start."""

    method: GradientMethod

    def initial(self, point: Vector) -> Any:
        return self.method.initial(point)

    def advance(self, state: State, value: Array, gradient: Vector) -> State:
        later = self.method.advance(state, value, gradient)
        failed = jnp.isinf(later.value) & jnp.any(state.trial != 0)
        return select_members(failed, self.begin(jnp.zeros_like(state.trial)), later)


def minimize(
    evaluate: Callable[[Vector], tuple[Scalar, Vector]],
    method: Method,
    start: Vector,
    steps: int,
    bar: tqdm | None = None,
    until: Callable[[State], bool] = lambda state: False,
) -> Run:
    """Descend from `start`, where `evaluate` gives the loss and the direction that `method` takes.

    With a progress `bar` the loop runs in Python, so that Ctrl-C or `until` stops it. Without one
    it can be traced, and the history has a fixed length.
    """

    def step(carry: tuple[State, Scalar, Any]) -> tuple[State, Scalar, Any]:
        state, count, history = carry
        state = method.step(state, *evaluate(state.trial))
        if bar is None:
            return state, count + 1, history.at[count].set(state.value)
        history.append(np.asarray(state.value))
        bar.set_postfix_str(f"objective {-history[-1]:.3f}", refresh=False)
        bar.update()
        return state, count + 1, history

    if bar is None:
        carry: Any = method.begin(start), jnp.int32(0), jnp.full(steps, -jnp.inf, start.dtype)
        state, _, history = lax.while_loop(lambda c: ~c[0].done & (c[1] < steps), step, carry)
        history = jnp.maximum(history, state.value)
        return Run(state.point, state.value, state.converged, history, state.memory)
    state, count, history = method.begin(start), 0, []
    while count < steps and not (state.done or until(state)):
        state, count, history = step((state, count, history))
    point, value, converged = jax.device_get((state.point, state.value, state.converged))
    return Run(point, value, converged, np.array(history), state.memory)
