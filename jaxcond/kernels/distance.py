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
from jaxcond.linalg.tolerances import epsilon
from jaxcond.linalg.tuning import by_platform, tuning

# This many columns at a time make a chain of additions, which fuses into one vectorised loop.
UNROLLED_COLUMNS = 16
# With fewer points or columns, the derivative is quicker without a matrix product.
MIN_PRODUCT_POINTS, MIN_PRODUCT_COLUMNS = 48, 2
# In float64, points within this many lengthscales of their centre lose few digits to that product.
MAX_REACH = 30


def squared_distances(
    X1: Points, X2: Points, weights: Float[Array, " d"], cusped: bool
) -> Float[Array, "n m"]:
    """Return Σ weights · (x1 − x2)². Subtracting first keeps the digits of offset inputs.

    In float64 the derivative comes from the expanded square, which is a matrix product. A `cusped`
    kernel divides it by the distance, and so magnifies its rounding.
    """
    if min(len(X1), len(X2)) < MIN_PRODUCT_POINTS or len(weights) < MIN_PRODUCT_COLUMNS:
        return _by_subtraction(X1.T, X2.T, weights)

    def is_plain() -> bool:
        # A GPU fuses the derivative of a few differences, and would wait at the product's branch.
        return len(weights) <= UNROLLED_COLUMNS and not tuning().branches_are_cheap

    def run(plain: bool) -> Array:
        if not plain:
            return _with_product(X1, X2, weights, cusped)
        # With weights for each row, one launch sums all their slopes, and not one for each column.
        by_row = jnp.broadcast_to(weights[:, None, None], (len(weights), len(X1), 1))
        return _by_subtraction(X1.T, X2.T, by_row)

    return by_platform(is_plain, run)


def _with_product(X1: Points, X2: Points, weights: Array, cusped: bool) -> Array:
    X1_fixed, X2_fixed, fixed = lax.stop_gradient((X1, X2, weights))
    transposed = one_kernel(jnp.transpose)(X2_fixed)
    value = _by_subtraction(X1_fixed.T, transposed, fixed)
    columns = X1.T, with_value(X2.T, transposed)
    if X1.dtype != jnp.float64:
        return _by_subtraction(*columns, weights)

    a, b = (X - X1_fixed.mean(0, keepdims=True) for X in (X1, X2))
    reach = lax.stop_gradient(jnp.max(jnp.vstack([a, b]) ** 2 * weights[None]))

    def expanded() -> Array:
        formula = _by_expansion(a, b, weights)
        # A pair this close adds next to nothing to a cusp's slope, except rounding.
        return jnp.where(value > epsilon(X1.dtype) * reach, formula, 0) if cusped else formula

    # This is seldom needed, so a plain loop saves compile time.
    looped = jax.checkpoint(lambda: _by_subtraction(*columns, weights, unroll=1), prevent_cse=False)
    return with_value(lax.cond(largest(reach > MAX_REACH**2), looped, expanded), value)


def _by_expansion(a: Points, b: Points, weights: Array) -> Array:
    ones = jnp.ones_like(a[:, :1]), jnp.ones_like(b[:, :1])
    left = jnp.hstack([matmul(a**2, weights[:, None]), ones[0], -2 * a * weights[None]])
    right = jnp.hstack([ones[1], matmul(b**2, weights[:, None]), b])
    return matmul(left, right.T)


def _by_subtraction(
    a: Float[Array, "d n"],
    b: Float[Array, "d m"],
    weights: Array,
    *,
    unroll: int = UNROLLED_COLUMNS,
) -> Array:
    if len(a) <= unroll:
        return total((a[j, :, None] - b[j, None, :]) ** 2 * weights[j] for j in range(len(a)))
    groups = -(-len(a) // unroll)
    size = -(-len(a) // groups)

    def grouped(x: Array) -> Array:
        padding = [(0, groups * size - len(x))] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(groups, size, *x.shape[1:])

    def add(sums: Array, group: tuple[Array, ...]) -> tuple[Array, None]:
        return sums + _by_subtraction(*group), None

    zeros = jnp.zeros((a.shape[1], b.shape[1]), a.dtype)
    return lax.scan(add, zeros, tuple(map(grouped, (a, b, weights))))[0]
