"""The dense solver."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int

from jaxcond.gp.solvers.base import Data, Evidence, Invertible, Solver
from jaxcond.gp.solvers.tiled import score_and_gradient
from jaxcond.kernels.base import Kernel, Points
from jaxcond.linalg.lapack import solve_lower
from jaxcond.linalg.pivoted import SLACK_DEVIATIONS
from jaxcond.linalg.products import diagonal, gram_of, matmul
from jaxcond.linalg.tolerances import rank_tolerance, resolution
from jaxcond.linalg.whitening import times_upper, whitening

# Building a posterior reserves this many n × n arrays, some for pivoting that is seldom needed.
ARRAYS_AT_PEAK = 7
# Noise-free data may be missed by this share of their size before they count as contradictory.
MAX_MISFIT = 1e-3


class Exact(Solver):
    """Dense linear algebra for any kernel, in O(n³) time and O(n²) memory.

    Args:
        max_bytes: Refuse problems that need more memory than this. The default, 16 GiB, admits
            17,515 points in float64.
    """

    max_bytes: float = eqx.field(default=2**34, static=True)

    def fits(self, X: Any) -> bool:
        return ARRAYS_AT_PEAK * len(X) ** 2 * X.dtype.itemsize <= self.max_bytes

    def prepared(self, kernel: Kernel, X: Any, y: Any) -> Solver:
        if not self.fits(X):
            raise ValueError(
                f"An exact GP on {len(X):,} points needs more than "
                f"max_bytes={self.max_bytes:,.0f}. "
                "Pass `solver=Vecchia()` for spatial data, `Inducing()` for tables, `StateSpace()` "
                "for a Matérn series, or `Exact(max_bytes=)` with a higher limit."
            )
        return self

    def evidence(self, kernel: Kernel, data: Data) -> Evidence:
        matrix = data.covariance(kernel)
        lower = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
        pivots = diagonal(lower)
        unresolved = ~jnp.all(pivots**2 > resolution(len(matrix), matrix.dtype) * diagonal(matrix))
        whitened = solve_lower(lower, data.columns.T, invert=False)
        return Evidence(2 * jnp.log(pivots).sum(), gram_of(whitened.T), unresolved)

    def score(self, kernel: Kernel, data: Data) -> tuple[Array, Array]:
        return _score(kernel, data)

    def condition(self, kernel: Kernel, data: Data) -> tuple["Factor", Array, Array]:
        matrix = data.covariance(kernel)
        upper, order, share, singular, semidefinite = whitening(matrix)
        upper = jnp.where(data.present[order][None, :], upper, 0)
        whitened = matmul(data.columns[order].T, upper)
        weights = matmul(upper, whitened.T)
        size, residual = len(matrix), data.columns[:, 0]

        fitted = matmul(matrix, jnp.zeros_like(weights[:, :1]).at[order].set(weights[:, :1]))[:, 0]
        rounding = rank_tolerance(size, matrix.dtype) * abs(diagonal(matrix))
        slack = SLACK_DEVIATIONS * jnp.sqrt(rounding)
        missed = abs(fitted - residual) > jnp.maximum(slack, MAX_MISFIT * abs(residual).max())
        # Pivoting treats the noise as zero, which float32 may do only if it is.
        noisy = jnp.any(data.present & (data.noise > 0))
        ignored = singular & noisy & (matrix.dtype == jnp.float32)
        gram, tail = gram_of(whitened.T), upper[:, :0]
        factor = Factor(gram, share, data.X[order], order, weights, upper, tail)
        return factor, ignored | ~semidefinite, singular & missed.any()


@jax.custom_jvp
def _score(kernel: Kernel, data: Data) -> tuple[Array, Array]:
    return Solver.score(Exact(), kernel, data)


def _score_jvp(primals: Any, tangents: Any) -> Any:
    (kernel, data), (d_kernel, d_data) = primals, tangents
    changes = d_kernel, d_data.X, d_data.columns, d_data.noise
    moving = jax.tree.map(lambda change: not isinstance(change, SymbolicZero), changes)
    score, unresolved, gradient = score_and_gradient(kernel, data, moving[:2])
    slopes = jax.tree.leaves((gradient[:2], eqx.filter(gradient[2:], moving[2:])))
    pairs = zip(slopes, jax.tree.leaves(eqx.filter(changes, moving)), strict=True)
    change = sum((jnp.sum(slope * step) for slope, step in pairs), jnp.zeros_like(score))
    return (score, unresolved), (change, np.zeros((), jax.dtypes.float0))


_score.defjvp(_score_jvp, symbolic_zeros=True)


class Factor(Invertible):
    """K⁻¹ as W Wᵀ. The triangle W is `upper`, then the columns in `tail` that updates fill.

    An update then copies the narrow tail, and leaves the large triangle where it is.
    """

    points: Points  # in the order of W's rows
    rows: Int[Array, " n"]  # the place of each point in the data
    weights: Float[Array, "n c"]  # K⁻¹ C
    upper: Float[Array, "first first"]
    tail: Float[Array, "n n-first"]

    cheap_mean: ClassVar[bool] = True

    @property
    def terms(self) -> int:
        return len(self.points)

    def cancellation(self, kernel: Kernel, spread: Array) -> Array:
        variance = kernel.diagonal(self.points).max()
        scale = jnp.maximum(spread, jnp.sqrt(variance))
        return jnp.linalg.norm(variance / scale * self.weights[:, 0])

    def _whiten(self, vectors: Float[Array, "m n"]) -> list[Array]:
        return [*times_upper(vectors[:, : len(self.upper)], self.upper), matmul(vectors, self.tail)]

    def _finish(self, whitened: Float[Array, "m n"]) -> Float[Array, "n m"]:
        first = len(self.upper)
        head = jnp.pad(matmul(self.upper, whitened[:, :first].T), [(0, self.tail.shape[1]), (0, 0)])
        return head + matmul(self.tail, whitened[:, first:].T)

    def moments(self, kernel: Kernel, X: Points, nearby: Any) -> tuple[Array, Array]:
        cross = kernel.matrix(X, self.points)
        explained = sum(jnp.sum(piece**2, 1) for piece in self._whiten(cross))
        return matmul(cross, self.weights), kernel.diagonal(X) - explained

    def covariance(self, kernel: Kernel, X: Points, nearby: Any) -> Array:
        whitened = jnp.hstack(self._whiten(kernel.matrix(X, self.points)))
        return kernel.matrix(X, X) - gram_of(whitened.T)

    def solve(self, kernel: Kernel, columns: Array) -> Array:
        ordered = jnp.take(columns, self.rows, 0, mode="clip")
        solved = self._finish(jnp.hstack(self._whiten(ordered.T)))
        return jnp.zeros_like(columns).at[self.rows].add(solved, mode="drop")

    def precisions(self, count: int) -> Array:
        head = jnp.pad(jnp.sum(self.upper**2, 1), (0, self.tail.shape[1]))
        ordered = head + jnp.sum(self.tail**2, 1)
        return jnp.zeros(count, head.dtype).at[self.rows].add(ordered, mode="drop")

    def with_room(self, room: int) -> "Factor":
        """Move the tail into the triangle, and start an empty one."""
        size, used = len(self.points), self.tail.shape[1]
        return Factor(
            self.gram,
            self.share,
            jnp.pad(self.points, [(0, room), (0, 0)], "edge"),
            jnp.pad(self.rows, (0, room)),
            jnp.pad(self.weights, [(0, room), (0, 0)]),
            jnp.hstack([jnp.pad(self.upper, [(0, used), (0, 0)]), self.tail]),
            jnp.zeros((size + room, room), self.upper.dtype),
        )

    def extended(self, kernel: Kernel, data: Data, first_row: Array, room: Array) -> "Factor":
        """Put more data into the last `room` places. The result leaves out `upper`, unchanged."""
        count, slot = len(data.X), len(self.points) - room
        cross = jnp.where(data.present[:, None], kernel.matrix(data.X, self.points), 0)
        whitened, prior = jnp.hstack(self._whiten(cross)), data.covariance(kernel)
        lower = lax.linalg.cholesky(prior - gram_of(whitened.T))
        share = jnp.minimum(self.share, jnp.min(diagonal(lower) ** 2 / diagonal(prior)))

        def put(array: Array, part: Array, start: Array = slot, axis: int = 0) -> Array:
            return lax.dynamic_update_slice_in_dim(array, part.astype(array.dtype), start, axis)

        contrasts = put(-self._finish(whitened), jnp.diag(data.present))
        added = solve_lower(lower, contrasts)
        news = solve_lower(lower, (data.columns - matmul(cross, self.weights)).T).T
        return dataclasses.replace(
            self,
            gram=self.gram + gram_of(news),
            share=lax.stop_gradient(jnp.nan_to_num(share)),
            points=put(self.points, data.X),
            rows=put(self.rows, first_row + jnp.arange(count)),
            weights=self.weights + matmul(added, news),
            upper=self.upper[:0, :0],
            tail=put(self.tail, added, slot - len(self.upper), 1),
        )
