"""Rank-revealing Cholesky factorisation, on the scale of each coordinate."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxcond.branching import largest
from jaxcond.linalg.lapack import Lapack, solve_lower
from jaxcond.linalg.products import diagonal, diagonal_matrix, einsum, matmul, symmetrize
from jaxcond.linalg.tolerances import entry_rounding, negative_tolerance, rank_tolerance

# A direction that is dropped may still hold this many of its own standard deviations.
SLACK_DEVIATIONS = 8


def _reciprocal(scale: Array) -> Array:
    return jnp.where(scale > 0, 1 / scale, 0)


def range_slack(scale: Array, residual: Array, centre: Array, size: int) -> Array:
    """Return how far each entry of a residual may stray from a singular matrix's range."""
    tolerance = rank_tolerance(size, residual.dtype)
    residual, centre, scale = jnp.broadcast_arrays(residual, centre, scale)
    magnitude = abs(centre) + abs(residual)
    # Subtracting the centre rounds on its scale, and that error spreads to every coordinate.
    spread = jnp.max(magnitude * _reciprocal(scale), -1, keepdims=True, initial=0)
    return jnp.where(
        scale > 0,
        scale * (SLACK_DEVIATIONS * tolerance**0.5 + tolerance * spread),
        negative_tolerance(residual.dtype) * magnitude,
    )


class Rounding(NamedTuple):
    """How to tell a pivot from rounding.

    A pivot is the variance of a combination v of standardised coordinates, so rounding their
    correlations moves it by about ε|v|². Below that it is zero, within the limits given here.
    """

    scale: Float[Array, "batch k"]  # the standard deviations that shares refer to
    sources: Float[Array, "batch k m"]  # each coordinate as a combination of standardised ones
    floor: Float[Array, " batch"]  # a smaller share is always zero
    ceiling: Float[Array, " batch"]  # a larger share is zero only if it is under the floor

    @staticmethod
    def of(variance: Array, gain: Array | None = None, size: int = 0) -> "Rounding":
        """For a Schur complement, give the prior variance and the gain in standardised terms."""
        scale, zeros = jnp.sqrt(abs(variance)), jnp.zeros(len(variance), variance.dtype)
        own = diagonal_matrix(scale)
        sources = own if gain is None else jnp.concatenate([own, gain], -1)
        ceiling = rank_tolerance(size or variance.shape[-1], variance.dtype)
        return Rounding(scale, sources, zeros, zeros + ceiling)


@jax.jit
@jax.vmap
def _pivoted_root(
    matrix: Float[Array, "k k"], rounding: Rounding
) -> tuple[Float[Array, "k k"], Int[Array, " k"], Bool[Array, ""]]:
    """Return F, the pivot order, and whether F Fᵀ is the matrix, for a batch.

    Columns of F past the rank are zero, and its rows in pivot order form a lower triangle.
    """
    scale, sources, floor, ceiling = rounding
    weight, slack = _reciprocal(scale), negative_tolerance(matrix.dtype)
    unit = entry_rounding(sources.shape[1], matrix.dtype)
    dot = functools.partial(einsum, "j,jk->k")

    def step(state: PyTree, _: None) -> tuple[PyTree, Array]:
        # A pivot's row of `columns` becomes its column of F, and that of `sources` its row of F⁻¹.
        columns, sources, remaining = state
        pivot = jnp.argmax(remaining).astype(jnp.int32)
        earlier, rows = columns[:, pivot], (matrix[pivot], sources[pivot])
        column, v = lax.cond(
            largest(remaining[pivot] > floor),
            lambda: (rows[0] - dot(earlier, columns), rows[1] - dot(earlier, sources)),
            lambda: rows,
        )
        share = column[pivot] * weight[pivot] * weight[pivot]
        # A variance that has gone negative shows how large rounding is, at least.
        deficit = -jnp.min(remaining, where=remaining > -jnp.inf, initial=0)
        noise = jnp.clip(unit * jnp.sum((v * weight[pivot]) ** 2), deficit, ceiling)
        kept = jnp.minimum(share, remaining[pivot]) > jnp.maximum(noise, floor)
        deviation = jnp.sqrt(jnp.where(kept, column[pivot], 1))
        # No entry exceeds the pivot unless it is rounding, which must not grow from step to step.
        bound = (1 + slack) * deviation * weight[pivot] * scale
        column = jnp.clip(column / deviation, -bound, bound)
        column = jnp.where(kept & (remaining > -jnp.inf), column, 0)
        # After one negligible pivot all are negligible, which keeps the zero columns last.
        remaining = jnp.where(kept, remaining - (column * weight) ** 2, jnp.minimum(remaining, 0))
        sources = sources.at[pivot].set(jnp.where(kept, v / deviation, 0))
        return (columns.at[pivot].set(column), sources, remaining.at[pivot].set(-jnp.inf)), pivot

    if not matrix.size:
        return matrix, jnp.zeros(0, jnp.int32), jnp.array(True)
    start = jnp.zeros_like(matrix), sources, diagonal(matrix) * weight * weight
    (columns, _, _), order = lax.scan(step, start, length=len(matrix))
    root = columns[order].T
    error = jnp.sqrt((slack + floor) * scale**2 + unit * jnp.sum(sources**2, 1))
    return root, order, jnp.all(abs(matrix - matmul(root, root.T)) <= jnp.outer(error, error))


class Pivoted(Lapack):
    """The factor of positive semidefinite matrices. Solves use a generalised inverse."""

    def __init__(self, matrix: Float[Array, "batch k k"], rounding: Rounding | None = None) -> None:
        rounding = rounding or Rounding.of(diagonal(matrix))
        self.scale, self.invert = rounding.scale, True
        self.factor, self.order, self.semidefinite = _pivoted_root(matrix, rounding)
        self.variance = jnp.take_along_axis(self.scale, self.order, 1) ** 2
        triangle = jnp.take_along_axis(self.factor, self.order[:, :, None], 1)
        self.kept = diagonal(triangle) != 0
        self.rank = jnp.sum(self.kept, 1, dtype=jnp.int32)
        # With ones for the dropped pivots, substitution leaves there what the rest cannot explain.
        self.lower = jnp.where(self.kept[:, None, :], triangle, self.identity())

    def matrix(self) -> Float[Array, "batch k k"]:
        """Return the matrix without the directions that were rounding."""
        return symmetrize(self.gram(self.factor, self.factor))

    def shares(self) -> Array:
        return jnp.where(self.kept, super().shares(), 1)

    def _in_pivot_order(self, side: Array) -> Array:
        return jnp.take_along_axis(side, self.order[:, None, :], 2)

    def whiten(self, side: Array) -> Array:
        solved = solve_lower(self.lower, self._in_pivot_order(side))
        return jnp.where(self.kept[:, None, :], solved, 0)

    def finish(self, whitened: Array) -> Array:
        positions = jnp.argsort(self.order)[:, None, :]
        return jnp.take_along_axis(super().finish(whitened), positions, 2)

    def contradicts(self, residual: Array, centre: Array) -> Bool[Array, "batch vectors"]:
        """Return whether each residual, measured from `centre`, leaves the matrix's range."""
        slack = range_slack(self.scale[:, None, :], residual, centre, residual.shape[-1])
        unexplained = abs(solve_lower(self.lower, self._in_pivot_order(residual)))
        return jnp.any(~self.kept[:, None, :] & (unexplained > self._in_pivot_order(slack)), -1)

    def _range(self) -> tuple[Array, Array]:
        """Return an orthonormal basis of the range, and the factor's pivots in that basis."""
        # Householder's method stays accurate in mixed units if the large rows come first.
        order = jnp.argsort(-self.scale)[:, :, None]
        basis, triangle = jnp.linalg.qr(jnp.take_along_axis(self.factor, order, 1))
        basis = jnp.take_along_axis(basis, jnp.argsort(order, 1), 1)
        return jnp.where(self.kept[:, None, :], basis, 0), abs(diagonal(triangle))

    def log_determinant(self) -> Array:
        """Return the logarithm of the product of the non-zero eigenvalues."""
        pivots = jnp.where(self.kept.all(1, keepdims=True), self.pivots(), self._range()[1])
        return 2 * jnp.sum(jnp.log(jnp.where(self.kept, pivots, 1)), -1)

    def inverse(self) -> Array:
        """Return the pseudo-inverse, which is the derivative of `log_determinant`."""
        basis, whitened = self._range()[0], self.inverse_root()
        projected = matmul(basis, matmul(basis.mT, whitened))
        whitened = jnp.where(self.kept.all(1)[:, None, None], whitened, projected)
        return self.gram(whitened, whitened)

    def triangular(self) -> tuple[Array, Array]:
        """Return `root` and `inverse_root` for a factor rotated into a lower triangle."""
        rotation, upper = jnp.linalg.qr(self.factor.mT)
        signs = jnp.where(diagonal(upper) < 0, -1, 1).astype(upper.dtype)[:, None, :]
        return upper.mT * signs, matmul(self.inverse_root(), rotation) * signs
