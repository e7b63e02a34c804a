"""Cholesky factorisation by the platform's library: for large matrices, or few of them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcond.linalg.indices import Indices, blocks_of
from jaxcond.linalg.products import diagonal, einsum, matmul, symmetrize
from jaxcond.linalg.rows import balanced, map_rows
from jaxcond.linalg.tolerances import MAX_ASYMMETRY, epsilon
from jaxcond.linalg.tuning import block_rows

MIN_PROBED_SIZE = 32


def solve_lower(lower: Array, rows: Array, transpose: bool = False, invert: bool = True) -> Array:
    """Apply L⁻¹, or L⁻ᵀ, to each row. With `invert`, many rows may go through the inverse."""
    size = lower.shape[-1]
    if invert and rows.shape[-2] > 4 * size:
        # For many rows a product with the inverse is several times faster than substitution.
        identity = jnp.broadcast_to(jnp.eye(size, dtype=lower.dtype), lower.shape)
        return matmul(rows, solve_lower(lower, identity, transpose))
    # Transposed views are column-major, as LAPACK wants them, so nothing is copied.
    return lax.linalg.triangular_solve(
        lower, rows.mT, left_side=True, lower=True, transpose_a=transpose
    ).mT


class Lapack:
    """The factor L of symmetric matrices, held as (batch, row, column).

    `Lanes` and `Pivoted` share this interface. A right-hand side is a matrix whose rows are the
    vectors to solve for; `whitened` holds L⁻¹ times each of the `sides` that were given.
    """

    axis = 1  # of the matrix rows; the columns follow

    def __init__(self, matrix: Float[Array, "batch k k"], sides: list[Array]) -> None:
        self.lower = lax.linalg.cholesky(matrix.mT, symmetrize_input=False)
        self.whitened = [self.whiten(side) for side in sides]

    @staticmethod
    def map(function: Callable[..., Any], shared: Any, matrix: Array, residual: Array) -> Any:
        """Call `function` on chunks in the working layout. Outside it, the batch axis is first."""
        entries = (matrix.size + residual.size) // max(1, len(matrix))
        chunk = balanced(len(matrix), block_rows(entries))
        return map_rows(functools.partial(function, shared), (matrix, residual), chunk)

    diagonal = staticmethod(diagonal)

    @staticmethod
    def smallest(values: Array) -> Array:
        """Return each vector's least entry, or one if that is less, keeping the axis."""
        return jnp.min(values, axis=1, keepdims=True, initial=1)

    @staticmethod
    def symmetric_blocks(
        matrix: Array, pivots: Indices, rest: Indices
    ) -> tuple[list[Array], Array]:
        """Return the symmetric part's blocks, and whether the total asymmetry is tolerable."""
        size, weight = matrix.shape[-1], lax.rsqrt(abs(diagonal(matrix)))

        def averaged() -> tuple[list[Array], Array]:
            excess = (matrix - matrix.mT) * weight[:, :, None] * weight[:, None, :]
            tolerable = jnp.sum(excess**2, (1, 2)) <= MAX_ASYMMETRY**2
            return blocks_of(matrix, pivots, rest, 1, average=True), tolerable

        def as_given() -> tuple[list[Array], Array]:
            a, b, c = blocks_of(matrix, pivots, rest, 1)
            return [a, b, symmetrize(c)], jnp.ones(len(matrix), bool)

        if size < MIN_PROBED_SIZE:
            return averaged()
        # Reading a transpose is slow, and two products with a random vector show if that is needed.
        probe = weight * np.random.default_rng(0).uniform(-1, 1, (1, size)).astype(matrix.dtype)
        skew = einsum("bij,bj->bi", matrix, probe) - einsum("bi,bij->bj", probe, matrix)
        return lax.cond(
            jnp.all(abs(skew) * weight < size * epsilon(matrix.dtype)), as_given, averaged
        )

    @staticmethod
    def gram(left: Array, right: Array) -> Array:
        """Return the inner products of two sets of whitened vectors."""
        return matmul(left, right.mT)

    @staticmethod
    def squared_norms(whitened: Array) -> Array:
        return jnp.sum(whitened**2, -1)

    def whiten(self, side: Array) -> Array:
        return solve_lower(self.lower, side)

    def finish(self, whitened: Array) -> Array:
        """Apply L⁻ᵀ, which completes a solve."""
        return solve_lower(self.lower, whitened, transpose=True)

    def inverse_root(self) -> Array:
        """Return L⁻ᵀ."""
        identity = jnp.eye(self.lower.shape[-1], dtype=self.lower.dtype)
        return self.whiten(jnp.broadcast_to(identity, self.lower.shape))

    def inverse(self) -> Array:
        whitened = self.inverse_root()
        return self.gram(whitened, whitened)

    def root(self) -> Array:
        return self.lower

    def pivots(self) -> Array:
        """Return the diagonal of L."""
        return diagonal(self.lower)

    def log_determinant(self) -> Array:
        return 2 * jnp.sum(jnp.log(self.pivots()), -1)


def substitute(lower: Float[Array, "*#batch k k"], vector: Float[Array, "*#batch k"]) -> Array:
    """Return L⁻¹ times each vector."""
    size = lower.shape[-1]
    batch = jnp.broadcast_shapes(lower.shape[:-2], vector.shape[:-1])
    vector = jnp.broadcast_to(vector, (*batch, size))
    if lower.ndim == 2:
        return solve_lower(lower, vector.reshape(math.prod(batch), size)).reshape(vector.shape)
    lower = jnp.broadcast_to(lower, (*batch, size, size))
    return solve_lower(lower, vector[..., None, :])[..., 0, :]
