"""Vecchia's approximation: each point is conditioned on a few neighbours only."""

import operator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxcond.boundary import Status, check, is_eager, is_traced
from jaxcond.boundary.padding import rearranged
from jaxcond.gp.solvers.base import Data, Evidence, Solver, needs_preparing
from jaxcond.gp.solvers.informative import informative_predecessors
from jaxcond.gp.solvers.local import Local, gather
from jaxcond.gp.solvers.neighbors import (
    coarse_to_fine,
    earlier_neighbors,
    host_metric,
    metric,
    scaled_points,
)
from jaxcond.gp.solvers.survey import distance_misleads
from jaxcond.kernels.base import Kernel, Points
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.indices import Indices
from jaxcond.linalg.products import gram_of
from jaxcond.linalg.rows import sum_rows
from jaxcond.linalg.sharding import Shards, map_shards, sum_shards
from jaxcond.linalg.tolerances import resolution
from jaxcond.linalg.tuning import Block

# Prepared neighbours recognise their inputs by this many rows.
PROBES = 16


class Vecchia(Solver):
    """Condition each point on its nearest predecessors in a coarse-to-fine order.

    It takes any kernel, costs O(n · neighbors³), and suits data in a few dimensions. Distances are
    measured in the lengthscales that the kernel has when it is prepared. If the kernel is more than
    a function of that distance, or the points clump, its own values choose the neighbours.
    """

    neighbors: int = eqx.field(default=30, static=True, converter=operator.index)
    sets: Any = None  # for each point, its neighbours or −1, and then the point itself
    probes: Any = None  # `_probes` of the inputs that `sets` was chosen for
    by_kernel: bool = eqx.field(default=False, static=True)  # whether distance misled for them

    picks_points: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if self.neighbors < 1:
            raise ValueError(f"`neighbors` must be at least 1, but is {self.neighbors}.")

    def prepared(self, kernel: Kernel, X: Points, y: Array) -> Solver:
        fits = self.sets is not None and len(self.sets) == len(X)
        if fits and not (is_eager(kernel, X, y) and self._is_stale(_fetched_probes(X))):
            return self
        return self.renewed(kernel, X, y)

    def renewed(self, kernel: Kernel, X: Any, y: Any) -> Solver:
        if not is_eager(kernel, X, y):
            raise needs_preparing("Vecchia")
        X = np.asarray(X)
        points, present = scaled_points(kernel, X), np.flatnonzero(~np.isnan(y))
        order = present[coarse_to_fine(points[present])] if len(present) else present
        count = min(self.neighbors, max(1, len(X) - 1))
        by_kernel = len(order) > count + 1 and distance_misleads(kernel, X[order], points[order])
        if by_kernel:
            found = informative_predecessors(kernel, X[order], host_metric(kernel, X), count)
        else:
            found = earlier_neighbors(points[order], count)
        sets = np.full((len(X), found.shape[1] + 1), -1, np.int32)
        sets[order, :-1], sets[order, -1] = np.where(found < 0, -1, order[found]), order
        return self.replace(sets=jax.device_put(sets), probes=_probes(X), by_kernel=by_kernel)

    def padded(self, X: Points) -> "Vecchia":
        padding = [(0, len(X) - len(self.sets)), (0, 0)]
        sets = rearranged(lambda xp, sets: xp.pad(sets, padding, constant_values=-1), self.sets)
        return self.replace(sets=sets, probes=_fetched_probes(X))

    def _is_stale(self, probes: Array | np.ndarray) -> Any:
        return probes.shape != jnp.shape(self.probes) or (abs(probes - self.probes) > 2).any()

    def check_data(self, data: Data) -> Status:
        left_out = map_shards(
            lambda _, rows: rows[0] & (rows[1][:, -1] < 0), None, (data.present, self.sets)
        ).any()
        return check(
            left_out | self._is_stale(_probes(data.X)),
            "`Vecchia` was prepared for other data. Call `gp = jaxcond.prepare(gp, X)` again.",
        )

    def evidence(self, kernel: Kernel, data: Data) -> Evidence:
        log_determinant, gram, unresolved = sum_shards(_sum_terms, kernel, (data, self.sets))
        return Evidence(log_determinant, gram, unresolved > 0)

    def condition(self, kernel: Kernel, data: Data) -> tuple[Local, Array, Array]:
        _, gram, unresolved = self.evidence(kernel, data)
        scale = lax.stop_gradient(metric(kernel, data.X))
        local = Local(gram, data.noise_share(kernel), data, scale, self.neighbors, self.by_kernel)
        return local, unresolved, jnp.array(False)


def _probes(X: Array | np.ndarray) -> Any:
    """Return where a few rows lie within the range of the data, in hundredths."""
    low, high = X.min(0, keepdims=True), X.max(0, keepdims=True)
    numbers = np.linspace(0, len(X) - 1, PROBES).astype(int)
    rows: Array | np.ndarray
    if is_traced(X):  # a sum, unlike an index, needs no gather of sharded rows
        picks = jnp.arange(len(X))[None, :, None] == numbers[:, None, None]
        rows = jnp.where(picks, X[None], 0).sum(1)
    else:
        rows = X[numbers]
    return (100 * (rows - low) / (high - low + (high == low).astype(X.dtype))).astype(np.int32)


def _fetched_probes(X: Points) -> np.ndarray:
    """Return `_probes` on the host, without fetching all the points from their device."""
    probes = rearranged(lambda xp, X: _probes(X) if xp is np else jax.jit(_probes)(X), X)
    return np.asarray(probes)


def _sum_terms(shards: Shards, kernel: Kernel, rows: tuple[Data, Array]) -> tuple[Array, ...]:
    data, sets = rows
    table, places = shards.fetch(data, sets)
    count = sets.shape[1] - 1
    blocks = Indices.between(0, count), Indices.between(count, count + 1)

    def terms(real: Array, places: Array, valid: Array) -> tuple[Array, ...]:
        local = gather(table, places, valid & real[:, None])
        matrix = jax.vmap(Data.covariance, (0, None))(local, kernel)
        residuals = local.columns[:, :-1].mT
        results = eliminate(
            matrix[:, None], ["shift", "schur"], residuals, blocks=blocks, assume_definite=True
        )
        variance = results["schur"][:, 0, 0, 0]
        surprise = local.columns[:, -1] - results["shift"][..., 0]
        lost = ~(variance > resolution(count, matrix.dtype) * matrix[:, -1, -1])
        return jnp.log(variance).sum(), gram_of(surprise * lax.rsqrt(variance)[:, None]), lost.sum()

    return sum_rows(terms, (places, sets >= 0), Block(2 * (count + 1) ** 2, data.X.dtype))
