"""What counts as rounding. Every tolerance is relative to a coordinate's own variance."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

# A finite-difference step is less asymmetric than this; a Cholesky factor is more so.
MAX_ASYMMETRY = 0.01


def epsilon(dtype: DTypeLike) -> float:
    """Return the spacing of floating-point numbers at one."""
    return float(jnp.finfo(dtype).eps)


def rank_tolerance(size: int, dtype: DTypeLike) -> float:
    """Return the share of a variance above which a pivot is never taken for rounding."""
    return (3 * size + 6) * epsilon(dtype)


def entry_rounding(size: int, dtype: DTypeLike) -> float:
    """Return the rounding allowed in a correlation, which grows slowly with the size.

    Less would find rank in collinear data, and more would drop pivots that the dtype resolves.
    float64 can spare two bits, and so covers sums over more rows.
    """
    units = max(5, 3 + math.log2(max(size, 1)) / 2)
    return units * epsilon(dtype) * (4 if dtype == jnp.float64 else 1)


def negative_tolerance(dtype: DTypeLike) -> float:
    """Return the share of a variance by which a matrix may miss being positive semidefinite.

    It is generous because a covariance is often the small difference of large terms.
    """
    return 3 * epsilon(dtype) ** 0.5


def resolution(size: int, dtype: DTypeLike) -> float:
    """Return the least share of a variance that a large factorisation gets to within percents."""
    return 30 * epsilon(dtype) * min(size, 10_000) ** 0.5


def least_fitted_share(dtype: DTypeLike) -> float:
    """Return the least share of a variance that a fit can leave to one direction.

    Derivatives divide by its square, so a little over √ε keeps their rounding under a few percent.
    """
    return epsilon(dtype) ** 0.45


def power_of_two(size: Array) -> Array:
    """Return a constant within a factor of two of each size, dividing by which rounds nothing."""
    return jnp.ldexp(jnp.ones_like(size), jnp.frexp(jax.lax.stop_gradient(size))[1])
