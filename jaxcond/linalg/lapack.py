"""Cholesky factorisation by the platform's library: for large matrices, or few of them."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxcond.linalg.factor import Factorization
from jaxcond.linalg.indices import Blocks, blocks_of
from jaxcond.linalg.products import diagonal, diagonal_matrix, einsum, matmul, symmetrize
from jaxcond.linalg.rows import RowFunction, map_rows
from jaxcond.linalg.tolerances import MAX_ASYMMETRY, epsilon, negative_tolerance
from jaxcond.linalg.tuning import Block, tuning

# From this size on, testing for exact symmetry is cheaper than averaging with the transpose.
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


def with_slack(matrix: Float[Array, "*batch d d"]) -> Array:
    """Raise the diagonal, so that a Cholesky factor exists if only rounding stood in its way."""
    slack = 2 * math.sqrt(matrix.shape[-1]) * negative_tolerance(matrix.dtype)
    return matrix + diagonal_matrix(jnp.where(diagonal(matrix) > 0, slack * diagonal(matrix), 1))


class Lapack(Factorization[Array]):
    """The factor L of symmetric matrices, held as (batch, row, column), or of a single one."""

    axis = 1

    def __init__(self, matrix: Float[Array, "*batch k k"], invert: bool = True) -> None:
        self.variance, self.invert = diagonal(matrix), invert  # see `solve_lower`
        self.lower = lax.linalg.cholesky(matrix.mT, symmetrize_input=False)

    @staticmethod
    def map(function: RowFunction, shared: PyTree, matrix: Array, residual: Array) -> PyTree:
        """Call `function` on chunks in the working layout. Outside it, the batch axis is first."""
        entries = (matrix.size + residual.size) // max(1, len(matrix))
        block = Block(entries, matrix.dtype)
        return map_rows(functools.partial(function, shared), (matrix, residual), block)

    diagonal = staticmethod(diagonal)

    @staticmethod
    def smallest(values: Array) -> Array:
        """Return each vector's least entry, or one if that is less, keeping the axis."""
        return jnp.min(values, axis=1, keepdims=True, initial=1)

    @staticmethod
    def symmetric_blocks(matrix: Array, split: Blocks) -> tuple[list[Array], Array]:
        """Return the symmetric part's blocks, and whether the total asymmetry is tolerable."""
        size, weight = matrix.shape[-1], lax.rsqrt(abs(diagonal(matrix)))

        def averaged() -> tuple[list[Array], Array]:
            excess = (matrix - matrix.mT) * weight[:, :, None] * weight[:, None, :]
            tolerable = jnp.sum(excess**2, (1, 2)) <= MAX_ASYMMETRY**2
            return blocks_of(matrix, split, 1, average=True), tolerable

        def as_given() -> tuple[list[Array], Array]:
            a, b, c = blocks_of(matrix, split, 1)
            return [a, b, symmetrize(c)], jnp.ones(len(matrix), bool)

        if size < MIN_PROBED_SIZE or not tuning().branches_are_cheap:
            return averaged()
        # Reading a transpose is slow, and two products with a random vector show if that is needed.
        probe = weight * np.random.default_rng(0).uniform(-1, 1, (1, size)).astype(matrix.dtype)
        skew = einsum("bij,bj->bi", matrix, probe) - einsum("bi,bij->bj", probe, matrix)
        return lax.cond(
            jnp.all(abs(skew) * weight < size * epsilon(matrix.dtype)), as_given, averaged
        )

    @staticmethod
    def looks_valid(matrix: Array) -> Array:
        """Return whether each symmetric matrix is positive semidefinite, to within rounding."""
        return ~jnp.isnan(Lapack(with_slack(matrix)).pivots().sum(-1))

    def gram(self, left: Array, right: Array) -> Array:
        return matmul(left, right.mT)

    def squared_norms(self, whitened: Array) -> Array:
        return jnp.sum(whitened**2, -1)

    def whiten(self, side: Array) -> Array:
        return solve_lower(self.lower, side, invert=self.invert)

    def finish(self, whitened: Array) -> Array:
        return solve_lower(self.lower, whitened, transpose=True, invert=self.invert)

    def identity(self) -> Array:
        return diagonal_matrix(jnp.ones_like(self.variance))

    def inverse_root(self) -> Array:
        return self.whiten(self.identity())

    def root(self) -> Array:
        return self.lower

    def pivots(self) -> Array:
        return diagonal(self.lower)


def substitute(lower: Float[Array, "*#batch k k"], vector: Float[Array, "*#batch k"]) -> Array:
    """Return L⁻¹ times each vector."""
    size = lower.shape[-1]
    batch = jnp.broadcast_shapes(lower.shape[:-2], vector.shape[:-1])
    vector = jnp.broadcast_to(vector, (*batch, size))
    if lower.ndim == 2:
        return solve_lower(lower, vector.reshape(math.prod(batch), size)).reshape(vector.shape)
    lower = jnp.broadcast_to(lower, (*batch, size, size))
    return solve_lower(lower, vector[..., None, :])[..., 0, :]
