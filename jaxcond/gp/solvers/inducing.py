"""Titsias's collapsed bound, from a few inducing points."""

import operator
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcond.boundary import Status, check, is_eager
from jaxcond.boundary.inputs import as_points, owned
from jaxcond.boundary.labels import Labels, order_of
from jaxcond.boundary.padding import picked
from jaxcond.boundary.tables import Names, is_frame, names_of
from jaxcond.gp.solvers.base import Data, Evidence, Predictor, Solver, needs_preparing
from jaxcond.gp.solvers.informative import least_explained
from jaxcond.gp.solvers.neighbors import coarse_to_fine, scaled_points
from jaxcond.gp.solvers.survey import distance_misleads
from jaxcond.kernels.base import Kernel, Points
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.products import diagonal, gram_of, matmul
from jaxcond.linalg.rows import sum_rows
from jaxcond.linalg.sharding import Shards, sum_shards
from jaxcond.linalg.tolerances import rank_tolerance, resolution
from jaxcond.linalg.tuning import Block
from jaxcond.linalg.whitening import principal_whitening

# The default points are chosen from this many candidates for each.
CANDIDATES = 20
# What rounding cannot tell apart is dropped, which may cost this share of the noise.
MAX_DROPPED = 0.02


class Inducing(Solver):
    """Summarise the data by the process at m points, in O(n m²) time and O(m²) memory.

    The likelihood is then a lower bound, which `fit` raises by moving the points too. It takes any
    kernel, suits smooth functions of many columns, and needs positive noise.

    Args:
        points: How many points to spread over the data, or their locations, of shape (m, d).
    """

    count: int = eqx.field(static=True)
    points: Float[Array, "m d"] | None = eqx.field(metadata={"units": "location"})
    names: Names | None = eqx.field(static=True, repr=False, default=None)  # of the points' columns

    picks_points: ClassVar[bool] = True

    def __init__(self, points: Any = 512) -> None:
        is_count = np.isscalar(points) or getattr(points, "shape", None) == ()
        self.points = None if is_count else owned(as_points(points, "points"))
        self.names = names_of(points) if is_frame(points) else None
        self.count = operator.index(points) if self.points is None else len(self.points)
        if self.count < 1:
            raise ValueError("`Inducing` needs at least one point.")

    def numbered(self, labels: Labels) -> "Inducing":
        order = order_of(self.names, labels.names, "points", extra=True)
        return Inducing(picked(self.points, order)) if order and self.points is not None else self

    def prepared(self, kernel: Kernel, X: Any, y: Any) -> Solver:
        if self.points is not None:
            as_points(self.points, "points", X.shape[1])
            return self
        if not is_eager(kernel, X, y):
            raise needs_preparing("Inducing")
        rows = np.random.default_rng(0).permutation(len(X))
        rows = rows[np.argsort(np.isnan(np.asarray(y))[rows], stable=True)]
        X = np.asarray(X)[rows[: min(CANDIDATES * self.count, max(1, np.sum(~np.isnan(y))))]]
        points = scaled_points(kernel, X)
        if len(X) > self.count and distance_misleads(kernel, X, points):
            return Inducing(X[least_explained(kernel, X, self.count)])
        return Inducing(X[coarse_to_fine(points, self.count)])

    def check_data(self, data: Data) -> Status:
        return check(
            jnp.any(data.noise == 0),
            "`Inducing` needs positive noise. `Exact` can interpolate noise-free data.",
        )

    def _summarise(self, kernel: Kernel, data: Data) -> tuple[Evidence, "Summary"]:
        points = jnp.asarray(self.points)
        # The bound holds for any combinations of the values at the points, so some may be dropped.
        upper, _, share, singular, semidefinite = principal_whitening(kernel.matrix(points, points))
        size = len(points)
        sums, log_noise, signal, lost = sum_shards(_sum_terms, (kernel, points, upper), data)
        capacitance = sums[:size, :size] + jnp.eye(size, dtype=sums.dtype)
        wanted = ["log_determinant", "weights", "inverse_root"]
        results = eliminate(capacitance, wanted, sums[size:, :size], assume_definite=True)
        gram = sums[size:, size:] - matmul(results["weights"], sums[:size, size:])
        # The bound charges for the variance that the inducing points leave unexplained.
        unexplained = signal - diagonal(sums)[:size].sum()
        unresolved = ~semidefinite | (lost > 0)
        if sums.dtype == jnp.float32:
            dropped = rank_tolerance(size, sums.dtype) * signal / data.present.sum(dtype=sums.dtype)
            unresolved |= singular & (dropped > MAX_DROPPED)
        evidence = Evidence(results["log_determinant"] + log_noise + unexplained, gram, unresolved)
        weights = matmul(upper, results["weights"].T)
        return evidence, Summary(gram, share, points, weights, upper, results["inverse_root"])

    def evidence(self, kernel: Kernel, data: Data) -> Evidence:
        return self._summarise(kernel, data)[0]

    def condition(self, kernel: Kernel, data: Data) -> tuple["Summary", Array, Array]:
        evidence, summary = self._summarise(kernel, data)
        return summary, evidence.unresolved, jnp.array(False)


def _sum_terms(
    shards: Shards, shared: tuple[Kernel, Points, Array], data: Data
) -> tuple[Array, ...]:
    kernel, points, upper = shared
    limit = resolution(len(data.X) * shards.devices, data.X.dtype)
    precision = data.present.astype(data.noise.dtype) / data.noise
    ratio = kernel.diagonal(data.X) * precision

    def on_chunk(real: Array, X: Points, columns: Array, weight: Array) -> Array:
        whitened = jnp.hstack([matmul(kernel.matrix(X, points), upper), columns])
        return gram_of(whitened * jnp.where(real, weight, 0)[:, None])

    rows = data.X, data.columns, jnp.where(data.present, lax.rsqrt(data.noise), 0)
    # Rows count as narrower than they are, for fewer steps: each also adds up an m × m matrix.
    block = Block(3 * len(points) // 4, upper.dtype, at_least=2 * len(points))
    gram = sum_rows(on_chunk, rows, block)
    log_noise = jnp.sum(jnp.log(data.noise), where=data.present)
    return gram, log_noise, ratio.sum(), jnp.sum(limit * ratio > 1)


class Summary(Predictor):
    """The posterior of the process at the inducing points."""

    points: Points
    weights: Float[Array, "m c"]
    upper: Float[Array, "m m"]  # whitens the prior there
    root: Float[Array, "m m"]  # of the posterior covariance, in those coordinates

    cheap_mean: ClassVar[bool] = True

    @property
    def terms(self) -> int:
        return len(self.points)

    def moments(self, kernel: Kernel, X: Points, nearby: Any) -> tuple[Array, Array]:
        cross = kernel.matrix(X, self.points)
        whitened = matmul(cross, self.upper)
        explained = jnp.sum(whitened**2 - matmul(whitened, self.root) ** 2, 1)
        return matmul(cross, self.weights), kernel.diagonal(X) - explained

    def covariance(self, kernel: Kernel, X: Points, nearby: Any) -> Array:
        whitened = matmul(kernel.matrix(X, self.points), self.upper)
        return kernel.matrix(X, X) - gram_of(whitened.T) + gram_of(matmul(whitened, self.root).T)
