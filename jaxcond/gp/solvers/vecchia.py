"""Vecchia's approximation: each point is conditioned on a few neighbours only."""

import functools
import operator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from scipy.spatial import KDTree

from jaxcond.errors import is_eager, is_traced, report
from jaxcond.gp.solvers.base import Data, Evidence, Predictor, Solver, needs_preparing
from jaxcond.gp.solvers.neighbors import coarse_to_fine, earlier_neighbors, metric, scaled_points
from jaxcond.kernels.base import Kernel, Points
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.indices import Indices
from jaxcond.linalg.products import einsum, gram_of
from jaxcond.linalg.rows import scan_rows, sum_rows
from jaxcond.linalg.sharding import Shards, sum_shards
from jaxcond.linalg.tolerances import resolution
from jaxcond.linalg.tuning import block_rows

PROBES = 16
# A new point's nearest neighbours may all lie on one side of it, as at the edge of a gap. So it
# also takes neighbours from sparser copies of the data: (thinning, share of `neighbors`).
PREDICTION_LEVELS = ((1, 1.0), (8, 0.5), (64, 0.5))
# Below this many pairs of points, comparing them all is quicker than building a tree.
MIN_TREE_PAIRS = 2**22


class Vecchia(Solver):
    """Condition each point on its nearest predecessors in a coarse-to-fine order.

    It takes any kernel, costs O(n · neighbors³), and suits data in a few dimensions. Distances are
    measured in the lengthscales that the kernel has when it is prepared.
    """

    neighbors: int = eqx.field(default=30, static=True, converter=operator.index)
    sets: Int[Array, "n neighbors+1"] | None = None  # the neighbours, or −1, then the point itself
    probes: Int[Array, "probes d"] | None = None  # recognise the inputs that `sets` is for

    takes_padding: ClassVar[bool] = False

    def __check_init__(self) -> None:
        if self.neighbors < 1:
            raise ValueError(f"`neighbors` must be at least 1, but is {self.neighbors}.")

    def prepared(self, kernel: Kernel, X: Any, y: Any) -> Solver:
        eager = is_eager(kernel, X, y)
        if self.sets is not None and len(self.sets) == len(X) and not (eager and self._is_stale(np.asarray(X))):
            return self
        return self.renewed(kernel, X, y)

    def renewed(self, kernel: Kernel, X: Any, y: Any) -> Solver:
        if not is_eager(kernel, X, y):
            raise needs_preparing("Vecchia")
        points, present = scaled_points(kernel, X), np.flatnonzero(~np.isnan(y))
        order = present[coarse_to_fine(points[present])] if len(present) else present
        found = earlier_neighbors(points[order], min(self.neighbors, max(1, len(X) - 1)))
        sets = np.full((len(X), found.shape[1] + 1), -1, np.int32)
        sets[order, :-1], sets[order, -1] = np.where(found < 0, -1, order[found]), order
        return Vecchia(self.neighbors, sets, _probes(np.asarray(X)))

    def _is_stale(self, X: Any) -> Any:
        probes = _probes(X)
        return probes.shape != jnp.shape(self.probes) or (abs(probes - self.probes) > 2).any()

    def report_data(self, data: Data) -> Array:
        left_out = jnp.any(data.present & (jnp.asarray(self.sets)[:, -1] < 0))
        return report(
            left_out | self._is_stale(data.X),
            "`Vecchia` was prepared for other data. Call `gp = jaxcond.prepare(gp, X)` again.",
        )

    def evidence(self, kernel: Kernel, data: Data) -> Evidence:
        log_determinant, gram, unresolved = sum_shards(_sum_terms, kernel, (data, self.sets))
        return Evidence(log_determinant, gram, unresolved > 0)

    def condition(self, kernel: Kernel, data: Data) -> tuple["Local", Array, Array]:
        _, gram, unresolved = self.evidence(kernel, data)
        scale = lax.stop_gradient(metric(kernel, data.X))
        return Local(gram, jnp.ones_like(gram[0, 0]), data, scale, self.neighbors), unresolved, jnp.array(False)


def _probes(X: Any) -> Any:
    """Return where a few rows lie within the range of the data, in hundredths."""
    low, high = X.min(0, keepdims=True), X.max(0, keepdims=True)
    numbers = np.linspace(0, len(X) - 1, PROBES).astype(int)
    if is_traced(X):  # a sum, unlike an index, needs no gather of sharded rows
        picks = jnp.arange(len(X))[None, :, None] == numbers[:, None, None]
        rows = jnp.where(picks, X[None], 0).sum(1)
    else:
        rows = X[numbers]
    return (100 * (rows - low) / (high - low + (high == low))).astype(np.int32)


def _gather(data: Data, sets: Array, valid: Array) -> Data:
    X, columns, noise, present = (jnp.take(x, sets, 0, mode="clip") for x in data)
    return Data(X, jnp.where(valid[..., None], columns, 0), noise, present & valid)


def _sum_terms(shards: Shards, kernel: Kernel, rows: tuple[Data, Array]) -> tuple[Array, ...]:
    data, sets = rows
    table, places = shards.fetch(data, sets)
    count = sets.shape[1] - 1
    blocks = Indices.between(0, count), Indices.between(count, count + 1)

    def terms(real: Array, places: Array, valid: Array) -> tuple[Array, ...]:
        local = _gather(table, places, valid & real[:, None])
        matrix = jax.vmap(Data.covariance, (0, None))(local, kernel)
        residuals = local.columns[:, :-1].mT
        results = eliminate(matrix[:, None], ["shift", "schur"], residuals, blocks=blocks, trust="trust")
        variance = results["schur"][:, 0, 0, 0]
        surprise = local.columns[:, -1] - results["shift"][..., 0]
        lost = ~(variance > resolution(count, matrix.dtype) * matrix[:, -1, -1])
        return jnp.log(variance).sum(), gram_of(surprise * lax.rsqrt(variance)[:, None]), lost.sum()

    return sum_rows(terms, (places, sets >= 0), block_rows(2 * (count + 1) ** 2))


class Local(Predictor):
    """Kriging from each new point's own neighbours, with the covariance of the errors it makes."""

    data: Data
    scale: Float[Array, " d"]
    neighbors: int = eqx.field(static=True)

    def _levels(self) -> list[tuple[np.ndarray, int]]:
        """Return the rows in each copy of the data, and how many neighbours to take from it."""
        size = len(self.data.X)
        if size <= 2 * self.neighbors + 1:
            return [(np.arange(size), size)]
        shuffled = np.random.default_rng(0).permutation(size)
        levels = [(shuffled[: size // step], int(share * self.neighbors)) for step, share in PREDICTION_LEVELS]
        return [(rows, min(count, len(rows))) for rows, count in levels if count and len(rows)]

    @property
    def terms(self) -> int:
        return 2 * self.neighbors

    @property
    def chunk(self) -> int:
        return block_rows(self.terms**2)

    def locate(self, kernel: Kernel, X: Points) -> Any:
        if is_traced(self, X) or len(X) * len(self.data.X) < MIN_TREE_PAIRS:
            return None
        known, present = np.asarray(self.data.X), np.asarray(self.data.present)
        points, queries = (np.nan_to_num((np.asarray(x) - known[0]) * np.asarray(self.scale)) for x in (known, X))
        found = []
        for rows, count in self._levels():
            rows = rows[present[rows]]
            near = KDTree(points[rows], balanced_tree=False).query(queries, np.arange(count) + 1, workers=-1)[1]
            found.append(np.append(rows, -1).astype(np.int32)[near])
        return np.hstack(found)

    def _search(self, x: Array) -> Array:
        squared = jnp.sum(((self.data.X - x[None]) * self.scale[None]) ** 2, 1)
        closeness = jnp.where(self.data.present, -squared, -jnp.inf)
        found = [jnp.asarray(rows)[lax.top_k(closeness[rows], count)[1]] for rows, count in self._levels()]
        return jnp.concatenate(found)

    def _nearby(self, X: Points, located: Any) -> Array:
        if located is not None:
            return located
        return lax.map(self._search, lax.stop_gradient(X), batch_size=block_rows(len(self.data.X)))

    def _krige(self, kernel: Kernel, X: Points, nearby: Array) -> tuple[Data, Array, Array]:
        """Return each point's neighbours, their weights, and the variance that they explain."""
        repeated = jnp.tril(nearby[:, :, None] == nearby[:, None, :], -1).any(-1)
        local = _gather(self.data, nearby, (nearby >= 0) & ~repeated)
        matrix = jax.vmap(Data.covariance, (0, None))(local, kernel)
        cross = jnp.where(local.present, jax.vmap(kernel.matrix)(X[:, None], local.X)[:, 0], 0)
        results = eliminate(matrix, ["weights", "quadratic"], cross, trust="trust")
        return local, results["weights"], results["quadratic"]

    def moments(self, kernel: Kernel, X: Points, nearby: Any) -> tuple[Array, Array]:
        local, weights, explained = self._krige(kernel, X, self._nearby(X, nearby))
        return einsum("mk,mkc->mc", weights, local.columns), kernel.diagonal(X) - explained

    def covariance(self, kernel: Kernel, X: Points, nearby: Any) -> Array:
        krige, rows = functools.partial(self._krige, kernel), self._nearby(X, nearby)
        local, weights, _ = scan_rows(krige, (X, rows), self.chunk)
        # Each error is a weighted sum of the process at the point and of the data at its neighbours.
        points = lax.collapse(jnp.concatenate([X[:, None], local.X], 1), 0, 2)
        signed = jnp.pad(-weights, [(0, 0), (1, 0)], constant_values=1)

        def row(own: tuple[Array, Array, Array, Array]) -> Array:
            own_points, own_signed, own_rows, own_noise = own
            process = einsum("k,kn->n", own_signed, kernel.matrix(own_points, points))
            noise = jnp.zeros_like(self.data.noise).at[own_rows].add(own_noise)
            return jnp.sum(process.reshape(signed.shape) * signed, 1) + jnp.sum(noise[rows] * weights, 1)

        return lax.map(row, (points.reshape(*signed.shape, -1), signed, rows, local.noise * weights))
