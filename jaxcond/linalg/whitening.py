"""The inverse Cholesky factor of a large matrix, which turns every later solve into a product."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxcond.branching import largest
from jaxcond.linalg.attach import attach
from jaxcond.linalg.lapack import Lapack, solve_lower
from jaxcond.linalg.pivoted import Pivoted, Rounding
from jaxcond.linalg.products import (
    diagonal,
    matmul,
    pad_with_identity,
    symmetrize,
    upper_half,
)
from jaxcond.linalg.tolerances import epsilon, negative_tolerance, rank_tolerance, resolution

# More pieces of a triangle skip more zeros, but narrow products are slow.
MAX_PIECES, MIN_PIECE_COLUMNS = 6, 128
# An eigenvalue is rounded by about this many ε of the largest.
EIGENVALUE_ROUNDING = 3
# Principal axes take over when a pivot has lost this fraction of its digits.
MAX_DIGITS_LOST = 0.65


class Whitening(NamedTuple):
    """An upper triangle W with W Wᵀ the inverse of a matrix, whose rows are taken in `order`.

    The rows that others determine are left out: their rows and columns of W are zero.
    """

    upper: Float[Array, "n n"]
    order: Int[Array, " n"]
    share: Float[Array, ""]  # the least share of a variance that was left at a pivot
    singular: Bool[Array, ""]  # a row that is present was left out
    semidefinite: Bool[Array, ""]


def whitening(
    matrix: Float[Array, "n n"],
    present: Bool[Array, " n"],
    prior: Float[Array, " n"] | None = None,
    gain: Float[Array, "n m"] | None = None,
    floor: Float[ArrayLike, ""] = 0.0,
) -> Whitening:
    """Factor a symmetric matrix, with pivoting only if it is nearly singular.

    Rows that are not `present` must be the identity's, and are left out. A Schur complement is
    judged by its `prior` variances and its `gain`, as in `Rounding.of`. A row with less than the
    share `floor` left is left out too.
    """
    frozen, prior, gain = lax.stop_gradient((matrix, prior, gain))
    variance = diagonal(frozen) if prior is None else prior
    size = len(matrix) + (0 if gain is None else gain.shape[1])
    plain = Lapack(frozen)
    share = jnp.min(plain.pivots() ** 2 / variance)

    def with_pivoting() -> tuple[Array, ...]:
        shown = jnp.where(present, variance, 0)[None]
        rounding = Rounding.of(shown, None if gain is None else gain[None], size)
        rounding = rounding._replace(floor=rounding.floor + floor)
        factor = Pivoted(jnp.where(present[:, None], frozen, 0)[None], rounding)
        lower, kept = pad_with_identity(factor.lower[0], factor.kept[0]), factor.kept[0]
        return lower, factor.order[0], kept, factor.shares().min(), factor.semidefinite[0]

    safe = share > max(resolution(size, matrix.dtype), rank_tolerance(size, matrix.dtype))
    safe &= share > floor
    as_given = plain.root(), jnp.arange(len(matrix), dtype=jnp.int32), present, share, safe
    lower, order, kept, share, semidefinite = lax.cond(
        largest(~safe), with_pivoting, lambda: as_given
    )
    upper = jnp.where(kept[None, :], solve_lower(lower, plain.identity()), 0)
    upper = attach(_upper_tangent, upper, matrix, order)
    return Whitening(upper, order, share, kept.sum() < present.sum(), semidefinite)


def principal_whitening(matrix: Float[Array, "n n"]) -> Whitening:
    """Like `whitening`, but a nearly singular matrix leaves out principal axes instead of rows.

    That is one library call, where pivoting takes n small steps. W is then no triangle, and
    `share` is the least eigenvalue of the correlations that is kept.
    """
    size, frozen = len(matrix), lax.stop_gradient(matrix)
    plain, tolerance = Lapack(frozen), rank_tolerance(size, matrix.dtype)
    share = plain.shares().min()

    def by_axes() -> tuple[Array, ...]:
        weight = jnp.where(plain.variance == 0, 0, lax.rsqrt(plain.variance))
        values, axes = jnp.linalg.eigh(frozen * weight[:, None] * weight[None, :])
        kept = values > EIGENVALUE_ROUNDING * epsilon(matrix.dtype) * values[-1]
        root = jnp.where(kept[None, :], axes * weight[:, None] * lax.rsqrt(values)[None, :], 0)
        semidefinite = values[0] >= -negative_tolerance(matrix.dtype) * values[-1]
        return root, jnp.min(values, where=kept, initial=1), ~kept.all(), semidefinite

    # Without pivoting, a small pivot magnifies the rounding in the large coordinates after it.
    least = epsilon(matrix.dtype) ** MAX_DIGITS_LOST
    safe = share > max(least, tolerance, resolution(size, matrix.dtype))
    root, *rest = lax.cond(
        largest(~safe), by_axes, lambda: (plain.inverse_root(), share, ~safe, safe)
    )
    order = jnp.arange(size, dtype=jnp.int32)
    return Whitening(attach(_upper_tangent, root, matrix, order), order, *rest)


def times_upper(rows: Float[Array, "m n"], upper: Float[Array, "n n"]) -> list[Array]:
    """Return `rows @ upper` in pieces side by side, which skip most of the triangle's zeros."""
    size = len(upper)
    pieces = min(MAX_PIECES, 1 + size // MIN_PIECE_COLUMNS) if len(rows) >= 64 else 1
    edges = [size * piece // pieces for piece in range(pieces + 1)]
    return [matmul(rows[:, :b], upper[:b, a:b]) for a, b in itertools.pairwise(edges)]


def _upper_tangent(change: Array, upper: Array, order: Array) -> Array:
    whitened = matmul(upper.T, matmul(symmetrize(change)[order][:, order], upper))
    return -matmul(upper, upper_half(whitened))
