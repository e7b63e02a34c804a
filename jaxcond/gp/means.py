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
from jaxtyping import Array, Bool, Float

from jaxcond.boundary import Module, storable
from jaxcond.boundary.inputs import as_owned, as_parameter
from jaxcond.boundary.labels import Labels, positions
from jaxcond.boundary.module import Function as Function  # pickles of format 1 look for it here
from jaxcond.boundary.module import with_numeric_leaves
from jaxcond.boundary.views import with_unseen_arrays
from jaxcond.kernels.nonstationary import find_outputs


class Trend(Module):
    """A polynomial mean whose coefficients are integrated out under a flat prior.

    Degree 0 is ordinary kriging, and higher degrees are universal kriging. The likelihood is then
    the restricted one, and predictions include the uncertainty of the coefficients. With a
    `Coregional` kernel, each output has a polynomial of its own.
    """

    degree: int = eqx.field(default=0, static=True, converter=operator.index)

    def __check_init__(self) -> None:
        if self.degree < 0:
            raise ValueError(f"The degree of a `Trend` cannot be negative, but is {self.degree}.")


class PerOutput(Module):
    """A mean or a noise variance with one value for each output of a `Coregional` kernel.

    Args:
        values: One number for each output.
        column: The input column that holds the output numbers, by position or by name.
    """

    values: Any = eqx.field(converter=lambda x: as_owned(x, "values"), metadata={"inherit": True})
    column: Any = eqx.field(default=-1, static=True)

    def numbered(self, labels: Labels) -> "PerOutput":
        return self.replace(column=positions([self.column], labels.names, "column")[0])

    def __call__(self, x: Float[Array, " d"]) -> Array:
        number = x[positions([self.column], None, "column")[0]]
        return jnp.take(self.values, number.astype(jnp.int32), mode="fill")


class Weighted(Module):
    """A noise that is divided by each row's weight. New points have a weight of one."""

    variance: Any = eqx.field(metadata={"inherit": True})  # a number, or a function of one point
    weights: Float[Array, " n"] | None  # `as_problem` moves them to the rows

    def __call__(self, x: Float[Array, " d"]) -> Array:
        return at_points(self.variance, x[None])[0]


@storable
class Origin(NamedTuple):
    """What was taken off host data before they were rounded to float32."""

    X: Float[Array, "1 d"]
    y: Any  # one number, or a `PerOutput`


@storable
class Frame(NamedTuple):
    """Where the data lie. A trend is written in these coordinates to keep it well conditioned."""

    centre: Float[Array, " d"]
    radius: Float[Array, " d"]
    level: Float[Array, ""]  # of the targets
    spread: Float[Array, ""]
    origin: Origin | None = None


def as_mean(value: Any) -> Any:
    """Convert a constant, a `Trend` or a callable into a pytree of numbers."""
    if isinstance(value, Trend):
        return value
    return with_numeric_leaves(value) if callable(value) else as_parameter(value)


def at_points(value: Any, X: Float[Array, "n d"]) -> Float[Array, " n"]:
    """Evaluate a constant, or a function of one point, at each row."""
    function: Callable[..., Any] = with_unseen_arrays(value) if callable(value) else lambda x: value
    values = jax.vmap(lambda x: jnp.asarray(function(x), X.dtype))(X)
    if values.size != len(X):
        raise ValueError(
            "A mean or a noise is one number, or a function from one point, of shape "
            f"{X.shape[1:]}, to one number. This one gives shape {values.shape[1:]}."
        )
    return values.reshape(len(X))


def average(values: Float[Array, "n *#k"], counted: Bool[Array, "n *#k"]) -> Float[Array, "*k"]:
    """Return the mean over the counted rows, or zero if there are none."""
    count = jnp.maximum(counted.sum(0), 1).astype(values.dtype)
    return jnp.where(counted, values, 0).sum(0) / count


def frame_of(X: Float[Array, "n d"], y: Float[Array, " n"]) -> Frame:
    low, high, present = X.min(0), X.max(0), ~jnp.isnan(y)
    level = average(y, present)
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
