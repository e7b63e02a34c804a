"""The dense solver."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int, PyTree

from jaxcond.boundary.precision import process_dtype
from jaxcond.boundary.resources import memory
from jaxcond.gp.solvers.base import Data, Evidence, Invertible, Solver
from jaxcond.gp.solvers.tiled import score_and_gradient
from jaxcond.kernels.base import Kernel, Points
from jaxcond.linalg.lapack import Lapack
from jaxcond.linalg.pivoted import SLACK_DEVIATIONS
from jaxcond.linalg.products import diagonal, gram_of, matmul
from jaxcond.linalg.tolerances import epsilon, rank_tolerance, resolution
from jaxcond.linalg.whitening import Whitening, times_upper, whitening

# Building a posterior reserves this many n × n arrays, some for pivoting that is seldom needed.
ARRAYS_AT_PEAK = 7
FEW_BYTES, MAX_BYTES = 2**28, 2**34
# Noise-free data may be missed by this share of their size before they count as contradictory.
MAX_MISFIT = 1e-3
# An update is rougher than one factorisation, so its pivots must be this many times larger.
UPDATE_MARGIN = 10
# An update cannot reorder the old points, so it leaves out a noise-free point whose variance has
# lost this fraction of its digits. More lets tiny pivots spoil later ones; less fits more loosely.
MAX_DIGITS_LOST = 0.55


class Exact(Solver):
    """Dense linear algebra for any kernel, in O(n³) time and O(n²) memory.

    Args:
        max_bytes: Refuse problems that need more memory than this. By default that is 16 GiB,
            which admits 17,515 points in float64, or the device's memory if it has less.
    """

    max_bytes: float | None = eqx.field(default=None, static=True)

    def prepared(self, kernel: Kernel, X: Points, y: Array) -> Solver:
        needed = ARRAYS_AT_PEAK * len(X) ** 2 * process_dtype().itemsize
        # Asking for the memory takes longer than a small call.
        limit = self.max_bytes or min(MAX_BYTES, memory() if needed > FEW_BYTES else MAX_BYTES)
        if needed > limit:
            raise ValueError(
                f"An exact GP on {len(X):,} points needs more than max_bytes={limit:,.0f}. "
                "Pass `solver=Vecchia()` for spatial data, `Inducing()` for tables, `StateSpace()` "
                "for a Matérn series, or `Exact(max_bytes=)` with a higher limit."
            )
        return self

    def evidence(self, kernel: Kernel, data: Data) -> Evidence:
        factor = Lapack(data.covariance(kernel), invert=False)
        unresolved = ~jnp.all(factor.shares() > resolution(len(data.X), factor.variance.dtype))
        gram = gram_of(factor.whiten(data.columns.T).T)
        return Evidence(factor.log_determinant(), gram, unresolved)

    def score(self, kernel: Kernel, data: Data) -> tuple[Array, Array]:
        return _score(kernel, data)

    def condition(self, kernel: Kernel, data: Data) -> tuple["Factor", Array, Array]:
        matrix = data.covariance(kernel)
        upper, order, share, *_ = root = whitening(matrix, data.present)
        whitened = matmul(data.columns[order].T, upper)
        weights = matmul(upper, whitened.T)
        fitted = matmul(matrix, jnp.zeros_like(weights[:, :1]).at[order].set(weights[:, :1]))
        factor = Factor(
            gram_of(whitened.T), share, data.X[order], order, weights, upper, upper[:, :0]
        )
        ignorable = rank_tolerance(len(matrix), matrix.dtype) * diagonal(matrix)
        return factor, *_failures(root, data, fitted[:, 0], ignorable)


def _failures(
    root: Whitening, data: Data, fitted: Array, ignorable: Array, spread: Array | int = 0
) -> tuple[Array, Array]:
    """Return whether a factor is unresolved, and whether the data contradict.

    `fitted` is K K⁻¹ times the residuals, `ignorable` the variance that a point may have had when
    it was left out, and `spread` the size of any earlier residuals.
    """
    residual = data.columns[:, 0]
    slack = SLACK_DEVIATIONS * jnp.sqrt(abs(ignorable))
    slack = jnp.maximum(slack, MAX_MISFIT * jnp.maximum(spread, abs(residual).max()))
    missed = data.present & (abs(fitted - residual) > slack)
    # Leaving a point out treats its noise as zero, which float32 may do only if it is.
    noisy = data.present & (data.noise > 0)
    ignored = root.singular & noisy.any() & (fitted.dtype == jnp.float32)
    return ignored | ~root.semidefinite, jnp.any(missed & (root.singular | ~noisy))


@jax.custom_jvp
def _score(kernel: Kernel, data: Data) -> tuple[Array, Array]:
    return Solver.score(Exact(), kernel, data)


def _score_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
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
    grows: ClassVar[bool] = True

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

    def precisions(self, kernel: Kernel, count: int) -> Array:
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

    def extended(
        self, kernel: Kernel, data: Data, first_row: Array, room: Array
    ) -> tuple["Factor", Array, Array, Array]:
        """Put more data into the last `room` places, leaving out what the others determine.

        Returns the factor without `upper`, which is unchanged; whether factoring all the data anew
        would be more accurate; and the two flags of `Exact.condition`.
        """
        size, slot = len(self.points), len(self.points) - room
        cross = jnp.where(data.present[:, None], kernel.matrix(data.X, self.points), 0)
        whitened, prior = jnp.hstack(self._whiten(cross)), data.covariance(kernel)
        gain, scale = self._finish(whitened), jnp.sqrt(kernel.diagonal(self.points))
        schur = prior - gram_of(whitened.T)
        noisy = jnp.any(data.present & (data.noise > 0))
        floor = jnp.where(noisy, 0, epsilon(prior.dtype) ** MAX_DIGITS_LOST).astype(prior.dtype)
        root = whitening(schur, data.present, diagonal(prior), (gain * scale[:, None]).T, floor)

        def put(array: Array, part: Array, start: Array = slot, axis: int = 0) -> Array:
            return lax.dynamic_update_slice_in_dim(array, part.astype(array.dtype), start, axis)

        # The new points go in pivot order, which keeps W a triangle.
        added = put(-matmul(gain[:, root.order], root.upper), root.upper)
        predicted = matmul(cross, self.weights)
        news = matmul(root.upper.T, (data.columns - predicted)[root.order])
        factor = self.replace(
            gram=self.gram + gram_of(news),
            share=jnp.minimum(self.share, root.share),
            points=put(self.points, data.X[root.order]),
            rows=put(self.rows, first_row + root.order),
            weights=self.weights + matmul(added, news),
            upper=self.upper[:0, :0],
            tail=put(self.tail, added, slot - len(self.upper), 1),
        )
        fitted = matmul(put(cross, prior[:, root.order], axis=1), factor.weights[:, :1])[:, 0]
        spread = scale.max() * jnp.sqrt(self.gram[0, 0] / size)
        rough = factor.share < UPDATE_MARGIN * resolution(size, prior.dtype)
        ignorable = jnp.maximum(floor, rank_tolerance(size, prior.dtype)) * diagonal(prior)
        return factor, rough | root.singular, *_failures(root, data, fitted, ignorable, spread)
