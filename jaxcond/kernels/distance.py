"""Squared distances between all pairs of points, in lengthscale units."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcond.branching import largest
from jaxcond.kernels.base import Points
from jaxcond.linalg.attach import with_value
from jaxcond.linalg.lanes import total
from jaxcond.linalg.products import matmul
from jaxcond.linalg.rows import one_kernel

# This many columns at a time make a chain of additions, which fuses into one vectorised loop.
UNROLLED_COLUMNS = 16
# With fewer points or columns, the derivative is quicker without a matrix product.
MIN_PRODUCT_POINTS, MIN_PRODUCT_COLUMNS = 48, 2
# In float32, points within this many lengthscales of their centre lose little to that product.
MAX_FLOAT32_REACH = 8


def squared_distances(X1: Points, X2: Points, weights: Float[Array, " d"]) -> Float[Array, "n m"]:
    """Return Σ weights · (x1 − x2)². Subtracting first keeps the digits of offset inputs."""
    small = min(len(X1), len(X2)) < MIN_PRODUCT_POINTS or len(weights) < MIN_PRODUCT_COLUMNS
    if small:
        return _by_subtraction(X1.T, X2.T, weights)
    X1_fixed, X2_fixed, fixed = lax.stop_gradient((X1, X2, weights))
    value = _by_subtraction(X1_fixed.T, one_kernel(jnp.transpose)(X2_fixed), fixed)
    # Expanding the square cancels too much for the value, but a slope can often afford it.
    centre = X1_fixed.mean(0, keepdims=True)
    a, b = X1 - centre, X2 - centre
    if X1.dtype == jnp.float64:
        return with_value(_by_expansion(a, b, weights), value)
    reach = lax.stop_gradient(jnp.maximum(abs(a).max(0), abs(b).max(0)) ** 2 * weights)
    formula = lax.cond(
        largest(reach > MAX_FLOAT32_REACH**2),
        jax.checkpoint(lambda: _by_subtraction(X1.T, X2.T, weights), prevent_cse=False),
        lambda: _by_expansion(a, b, weights),
    )
    return with_value(formula, value)


def _by_expansion(a: Points, b: Points, weights: Array) -> Array:
    ones = jnp.ones_like(a[:, :1]), jnp.ones_like(b[:, :1])
    left = jnp.hstack([matmul(a**2, weights[:, None]), ones[0], -2 * a * weights[None]])
    right = jnp.hstack([ones[1], matmul(b**2, weights[:, None]), b])
    return matmul(left, right.T)


def _by_subtraction(a: Float[Array, "d n"], b: Float[Array, "d m"], weights: Array) -> Array:
    if len(a) <= UNROLLED_COLUMNS:
        return total((a[j, :, None] - b[j, None, :]) ** 2 * weights[j] for j in range(len(a)))
    groups = -(-len(a) // UNROLLED_COLUMNS)
    size = -(-len(a) // groups)

    def grouped(x: Array) -> Array:
        padding = [(0, groups * size - len(x))] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(groups, size, *x.shape[1:])

    def add(sums: Array, group: tuple[Array, ...]) -> tuple[Array, None]:
        return sums + _by_subtraction(*group), None

    zeros = jnp.zeros((a.shape[1], b.shape[1]), a.dtype)
    return lax.scan(add, zeros, tuple(map(grouped, (a, b, weights))))[0]
