"""Rank-revealing Cholesky factorisation, on the scale of each coordinate."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcond.branching import largest
from jaxcond.linalg.lapack import Lapack, solve_lower
from jaxcond.linalg.products import diagonal, einsum, matmul
from jaxcond.linalg.tolerances import negative_tolerance, rank_tolerance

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


@jax.jit
@jax.vmap
def pivoted_root(
    matrix: Float[Array, "k k"], scale: Float[Array, " k"]
) -> tuple[Float[Array, "k k"], Int[Array, " k"], Int[Array, ""], Bool[Array, ""]]:
    """Return F, the pivot order, the rank, and whether F Fᵀ is the matrix, for a batch.

    Rounding is judged against the standard deviations in `scale`. Columns of F past the rank are
    zero, and its rows in pivot order form a lower triangle.
    """
    size = len(matrix)
    weight = _reciprocal(scale)
    correlation = matrix * weight[:, None] * weight[None, :]
    tolerance = rank_tolerance(size, matrix.dtype)

    def step(j: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        columns, remaining, order = state
        pivot = jnp.argmax(remaining)
        column = lax.cond(
            largest(remaining[pivot] > tolerance),
            lambda: correlation[pivot] - einsum("j,jk->k", columns[:, pivot], columns),
            lambda: jnp.zeros_like(remaining),
        )
        keep = (jnp.minimum(column[pivot], remaining[pivot]) > tolerance) & (remaining > -jnp.inf)
        # No entry exceeds the pivot unless it is rounding, which must not grow from step to step.
        bound = (1 + negative_tolerance(matrix.dtype)) * column[pivot]
        column = jnp.where(keep, jnp.clip(column, -bound, bound) / jnp.sqrt(column[pivot]), 0)
        # After one negligible pivot all are negligible, which keeps the zero columns last.
        remaining = jnp.where(keep[pivot], remaining - column**2, jnp.minimum(remaining, 0))
        order = order.at[j].set(pivot.astype(order.dtype))
        return columns.at[j].set(column), remaining.at[pivot].set(-jnp.inf), order

    state = jnp.zeros_like(matrix), diagonal(correlation), jnp.zeros(size, jnp.int32)
    columns, _, order = lax.fori_loop(0, size, step, state) if size else state
    root = columns.T * scale[:, None]
    bound = negative_tolerance(matrix.dtype) * scale[:, None] * scale[None, :]
    semidefinite = jnp.all(abs(matrix - matmul(root, root.T)) <= bound)
    return root, order, jnp.sum(jnp.any(columns != 0, 1), dtype=jnp.int32), semidefinite


class Pivoted(Lapack):
    """The factor of positive semidefinite matrices. Solves use a generalised inverse."""

    def __init__(self, matrix: Float[Array, "batch k k"], sides: list[Array]) -> None:
        self.scale = jnp.sqrt(abs(diagonal(matrix)))
        self.factor, self.order, self.rank, self.semidefinite = pivoted_root(matrix, self.scale)
        size = matrix.shape[-1]
        self.kept = jnp.arange(size, dtype=jnp.int32)[None] < self.rank[:, None]
        triangle = jnp.take_along_axis(self.factor, self.order[:, :, None], 1)
        # With ones for the dropped pivots, substitution leaves there what the rest cannot explain.
        self.lower = jnp.where(self.kept[:, None, :], triangle, jnp.eye(size, dtype=matrix.dtype))
        self.whitened = [self.whiten(side) for side in sides]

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
