"""The Gaussian itself, and the checks on its arguments that every function shares."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcond.covariance import Cholesky, Covariance, Dense, Precision
from jaxcond.covariance.base import Structure, all_finite
from jaxcond.covariance.dense import Square, invert
from jaxcond.errors import checked, report
from jaxcond.inputs import as_floats
from jaxcond.module import Module
from jaxcond.precision import in_precision

_FLOATS = np.float32, np.float64


class Gaussian(Module):
    """A multivariate Gaussian, or a batch of them.

    Args:
        mean: Shape (..., D), or one number for every coordinate.
        cov: An array (..., D, D), or a `Cholesky`, `Precision` or `LowRank`. It may be singular.
            Batch axes broadcast, and a covariance that a batch shares is factored once.

    Attributes:
        mean: The mean, with the whole batch shape.
        structure: The covariance, in the form that it was given.
    """

    mean: Float[Array, "*batch d"]
    structure: Covariance

    def __init__(self, mean: Any, cov: Any) -> None:
        self.structure = cov if isinstance(cov, Covariance) else Dense(cov)
        is_number = type(mean) in (int, float)
        dtype = self.structure.dtype
        mean = np.asarray(mean, dtype) if is_number else as_floats(mean, "mean", dtype)
        shape = self.structure.shape
        if mean.ndim:
            shape = (*broadcast_batch(mean, "mean", shape), shape[-1])
        library = jnp if isinstance(mean, jax.Array) else np
        self.mean = mean if mean.shape == shape else library.broadcast_to(mean, shape)

    @property
    def variance(self) -> Float[Array, "*batch d"]:
        """The variance of each coordinate, in the shape of `mean`."""
        variance = self.structure.read("variance")
        if variance.shape == self.mean.shape:
            return variance
        return jnp.broadcast_to(variance, self.mean.shape)

    @property
    def cov(self) -> Float[Array, "*#batch d d"]:
        """The covariance matrix. One that a batch shares has no batch axes."""
        if isinstance(self.structure, Dense):
            return self.structure.matrix
        return self.structure.read("as_matrix")

    @property
    def precision(self) -> Float[Array, "*#batch d d"]:
        """The inverse of the covariance matrix."""
        if isinstance(self.structure, Precision):
            return self.structure.matrix
        structure = self.structure.settled()
        return in_precision(_precision, structure, like=structure, keep=False)

    def factored(self) -> "Gaussian":
        """Return the same Gaussian in Cholesky form, for repeated densities and samples."""
        structure = self.structure.settled()
        return Gaussian(self.mean, Cholesky(in_precision(_root, structure, like=structure)))


class Marginals(NamedTuple):
    """A mean and a variance for each coordinate, with no claim about their correlations."""

    mean: Float[Array, "*batch d"]
    variance: Float[Array, "*batch d"]


def parts(gaussian: Gaussian) -> tuple[Array, Structure]:
    """Return the mean and the covariance, ready to be passed to a compiled function."""
    if not isinstance(gaussian, Gaussian):
        raise TypeError(f"Expected a `Gaussian(mean, cov)`, but got {type(gaussian).__name__}.")
    return gaussian.mean, gaussian.structure.settled()


def on_data(function: Callable[..., Any], mean: Array, structure: Covariance, *data: Any) -> Any:
    """Call `function`, which returns JAX's default dtype.

    A float64 model on the host, such as `fit_gaussian` returns, is applied in float64, unless it
    meets data that are float32 or a mean that is. Rounding it first would lose the digits of a
    column with a large offset.
    """
    like: Any = None
    if structure.dtype == np.float64:
        arrays = [x for x in jax.tree.leaves(data) if getattr(x, "dtype", None) in _FLOATS]
        like = structure if not arrays else arrays if mean.dtype == np.float64 else None
    return in_precision(function, mean, structure, *data, like=like, keep=False)


def as_vectors(values: Any, name: str, mean: Array, size: int | None = None) -> Array:
    """Convert vectors of `size` entries, by default the mean's, that broadcast with its batch."""
    values = as_floats(values, name, mean.dtype)
    size = mean.shape[-1] if size is None else size
    values = values.reshape(1) if values.ndim == 0 and size == 1 else values
    broadcast_batch(values, name, (*mean.shape[:-1], size))
    return values


def broadcast_batch(vectors: Any, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the batch shape that `vectors` and `shape` broadcast to. The last axes must match."""
    if vectors.shape[-1:] != shape[-1:]:
        raise ValueError(
            f"`{name}` must have shape (..., {shape[-1]}), but has shape {vectors.shape}."
        )
    if vectors.shape == shape:
        return shape[:-1]
    try:
        return np.broadcast_shapes(vectors.shape[:-1], shape[:-1])
    except ValueError:
        raise ValueError(
            f"The batch shape {vectors.shape[:-1]} of `{name}` does not broadcast with "
            f"{shape[:-1]}."
        ) from None


def report_mean(mean: Array) -> Array:
    return report(~all_finite(mean), "The mean holds NaN or infinity.")


def report_values(values: Array) -> Array:
    return report(
        ~all_finite(values),
        "The observed values hold NaN or infinity. For data with gaps, use `impute`.",
    )


def report_contradiction(contradictory: Array) -> Array:
    return report(
        contradictory,
        "The observed values contradict each other: the covariance is singular, so they must obey "
        "an exact constraint, and they do not. If they are noisy, add that noise to the "
        "covariance.",
    )


@checked
def _root(structure: Structure) -> Array:
    return (structure if isinstance(structure, Square) else Dense(structure.as_matrix())).root()


@checked
def _precision(structure: Structure) -> Array:
    return invert(structure.as_matrix(), "covariance", "Take a `marginal` that is not singular.")
