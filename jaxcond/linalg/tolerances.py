"""What counts as rounding. Every tolerance is relative to a coordinate's own variance."""

import jax.numpy as jnp
from jax.typing import DTypeLike

# A finite-difference step is less asymmetric than this; a Cholesky factor is more so.
MAX_ASYMMETRY = 0.01


def epsilon(dtype: DTypeLike) -> float:
    """Return the spacing of floating-point numbers at one."""
    return float(jnp.finfo(dtype).eps)


def rank_tolerance(size: int, dtype: DTypeLike) -> float:
    """Return the share of a variance below which a pivot is zero."""
    return (3 * size + 6) * epsilon(dtype)


def negative_tolerance(dtype: DTypeLike) -> float:
    """Return the share of a variance by which a matrix may miss being positive semidefinite.

    It is generous because a covariance is often the small difference of large terms.
    """
    return 3 * epsilon(dtype) ** 0.5


def resolution(size: int, dtype: DTypeLike) -> float:
    """Return the least share of a variance that a large factorisation gets to within percents."""
    return 30 * epsilon(dtype) * min(size, 10_000) ** 0.5
