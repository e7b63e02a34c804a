"""Means, and noise variances, that vary with the input."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcond.inputs import as_floats, as_parameter
from jaxcond.kernels.nonstationary import find_outputs


class Trend(eqx.Module):
    """A polynomial mean whose coefficients are integrated out under a flat prior.

    Degree 0 is ordinary kriging, and higher degrees are universal kriging. The likelihood is then
    the restricted one, and predictions include the uncertainty of the coefficients. With a
    `Coregional` kernel, each output has a polynomial of its own.
    """

    degree: int = eqx.field(default=0, static=True, converter=operator.index)

    def __check_init__(self) -> None:
        if self.degree < 0:
            raise ValueError(f"The degree of a `Trend` cannot be negative, but is {self.degree}.")


class PerOutput(eqx.Module):
    """A mean or a noise variance with one value for each output of a `Coregional` kernel.

    Args:
        values: One number for each output.
        column: The input column that holds the output numbers.
    """

    values: Any = eqx.field(converter=lambda x: as_floats(x, "values"), metadata={"inherit": True})
    column: int = eqx.field(default=-1, static=True)

    def __call__(self, x: Float[Array, " d"]) -> Array:
        return jnp.take(self.values, x[self.column].astype(jnp.int32), mode="fill")


class Function(eqx.Module):
    """A callable that holds more than numbers, split so that it can pass through `jax.jit`."""

    numbers: Any
    rest: Any = eqx.field(static=True)

    def __call__(self, x: Float[Array, " d"]) -> Array:
        leaves, tree = self.rest
        return eqx.combine(self.numbers, tree.unflatten(leaves))(x)


class Frame(NamedTuple):
    """Where the data lie. A trend is written in these coordinates to keep it well conditioned."""

    centre: Float[Array, " d"]
    radius: Float[Array, " d"]
    level: Float[Array, ""]  # of the targets
    spread: Float[Array, ""]


def as_mean(value: Any) -> Any:
    """Convert a constant, a `Trend` or a callable into a pytree of numbers."""
    if isinstance(value, Trend):
        return value
    if not callable(value):
        return as_parameter(value)
    numbers, rest = eqx.partition(value, lambda x: eqx.is_array(x) or isinstance(x, float))
    leaves, tree = jax.tree.flatten(rest)
    return Function(numbers, (tuple(leaves), tree)) if leaves else value


def at_points(value: Any, X: Float[Array, "n d"]) -> Float[Array, " n"]:
    """Evaluate a constant, or a function of one point, at each row."""
    function: Callable[..., Any] = value if callable(value) else lambda x: value
    values = jax.vmap(lambda x: jnp.asarray(function(x), X.dtype))(X)
    if values.size != len(X):
        raise ValueError(
            "A mean or a noise is one number, or a function from one point, of shape "
            f"{X.shape[1:]}, to one number. This one gives shape {values.shape[1:]}."
        )
    return values.reshape(len(X))


def frame_of(X: Float[Array, "n d"], y: Float[Array, " n"]) -> Frame:
    low, high, present = X.min(0), X.max(0), ~jnp.isnan(y)
    count = jnp.maximum(1, present.sum()).astype(y.dtype)
    level = jnp.sum(jnp.where(present, y, 0)) / count
    spread = jnp.max(jnp.where(present, abs(y - level), 0))
    radius = jnp.where(high > low, (high - low) / 2, 1)
    return lax.stop_gradient(Frame((low + high) / 2, radius, level, spread))


def prior_mean(gp: Any, frame: Frame, X: Float[Array, "n d"]) -> tuple[Array, Array]:
    """Return the known part of the model's mean, and the basis functions of the unknown part."""
    if not isinstance(gp.mean, Trend):
        return at_points(gp.mean, X), X[:, :0]
    outputs = find_outputs(gp.kernel, np.arange(X.shape[1]))
    columns = [j for j in range(X.shape[1]) if not outputs or j != outputs.column]
    scaled = (X - frame.centre[None]) / frame.radius[None]
    terms: dict[tuple[int, ...], Array] = {(): jnp.ones_like(X[:, 0])}
    for degree in range(1, gp.mean.degree + 1):
        for powers in itertools.combinations_with_replacement(columns, degree):
            terms[powers] = terms[powers[:-1]] * scaled[:, powers[-1]]
    basis = jnp.stack(list(terms.values()), 1)
    if outputs:
        own = (X[:, outputs.column, None] == number for number in range(outputs.number))
        basis = jnp.hstack([jnp.where(rows, basis, 0) for rows in own])
    return frame.level * terms[()], basis
