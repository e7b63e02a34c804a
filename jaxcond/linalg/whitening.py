"""The inverse Cholesky factor of a large matrix, which turns every later solve into a product."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcond.branching import largest
from jaxcond.linalg.attach import attach
from jaxcond.linalg.lapack import solve_lower
from jaxcond.linalg.pivoted import pivoted_root
from jaxcond.linalg.products import diagonal, matmul, pad_with_identity, symmetrize
from jaxcond.linalg.tolerances import rank_tolerance, resolution
from jaxcond.linalg.tuning import tuning


class Whitening(NamedTuple):
    """An upper triangle W with W Wᵀ the inverse of a matrix, whose rows are taken in `order`.

    The rows that others determine are left out: their rows and columns of W are zero.
    """

    upper: Float[Array, "n n"]
    order: Int[Array, " n"]
    share: Float[Array, ""]  # the least share of a variance that was left at a pivot
    singular: Bool[Array, ""]
    semidefinite: Bool[Array, ""]


def whitening(matrix: Float[Array, "n n"]) -> Whitening:
    """Factor a symmetric matrix, with pivoting only if it is singular to rounding."""
    frozen, size = lax.stop_gradient(matrix), len(matrix)
    lower = lax.linalg.cholesky(frozen.T, symmetrize_input=False)
    share = jnp.min(diagonal(lower) ** 2 / diagonal(frozen))
    order = jnp.arange(size, dtype=jnp.int32)

    def with_pivoting() -> tuple[Array, ...]:
        scale = jnp.sqrt(abs(diagonal(frozen)))
        root, pivots, rank, semidefinite = (x[0] for x in pivoted_root(frozen[None], scale[None]))
        return pad_with_identity(root[pivots], order < rank), pivots, order < rank, semidefinite

    safe = share > max(resolution(size, matrix.dtype), rank_tolerance(size, matrix.dtype))
    plain = lower, order, order >= 0, jnp.array(True)
    lower, order, kept, semidefinite = lax.cond(largest(~safe), with_pivoting, lambda: plain)
    upper = jnp.where(kept[None, :], _invert(lower), 0)
    share = jnp.min(jnp.where(kept, diagonal(lower) ** 2 / diagonal(frozen)[order], 1))
    return Whitening(
        attach(_upper_tangent, upper, matrix, order), order, share, ~safe, semidefinite
    )


def times_upper(rows: Float[Array, "m n"], upper: Float[Array, "n n"]) -> list[Array]:
    """Return `rows @ upper` in pieces side by side, which skip most of the triangle's zeros."""
    size = len(upper)
    pieces = min(6, 1 + 2 * size // tuning().tile_size) if len(rows) >= 64 else 1
    edges = [size * piece // pieces for piece in range(pieces + 1)]
    return [matmul(rows[:, :b], upper[:b, a:b]) for a, b in itertools.pairwise(edges)]


def _invert(lower: Array) -> Array:
    return solve_lower(lower, jnp.eye(len(lower), dtype=lower.dtype))


def _upper_tangent(change: Array, upper: Array, order: Array) -> Array:
    whitened = matmul(upper.T, matmul(symmetrize(change)[order][:, order], upper))
    return -matmul(upper, (jnp.triu(whitened) + jnp.triu(whitened, 1)) / 2)
