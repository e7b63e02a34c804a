"""Vecchia's approximation: each point is conditioned on a few neighbours only."""

import operator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxcond.errors import is_eager, is_traced, report
from jaxcond.gp.solvers.base import Data, Evidence, Solver, needs_preparing
from jaxcond.gp.solvers.local import Local, gather
from jaxcond.gp.solvers.neighbors import coarse_to_fine, earlier_neighbors, metric, scaled_points
from jaxcond.kernels.base import Kernel
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.indices import Indices
from jaxcond.linalg.products import gram_of
from jaxcond.linalg.rows import sum_rows
from jaxcond.linalg.sharding import Shards, map_shards, sum_shards
from jaxcond.linalg.tolerances import resolution
from jaxcond.linalg.tuning import block_rows

PROBES = 16


class Vecchia(Solver):
    """Condition each point on its nearest predecessors in a coarse-to-fine order.

    It takes any kernel, costs O(n · neighbors³), and suits data in a few dimensions. Distances are
    measured in the lengthscales that the kernel has when it is prepared.
    """

    neighbors: int = eqx.field(default=30, static=True, converter=operator.index)
    sets: Any = None  # for each point, its neighbours or −1, and then the point itself
    probes: Any = None  # recognise the inputs that `sets` is for

    picks_points: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if self.neighbors < 1:
            raise ValueError(f"`neighbors` must be at least 1, but is {self.neighbors}.")

    def prepared(self, kernel: Kernel, X: Any, y: Any) -> Solver:
        fits = self.sets is not None and len(self.sets) == len(X)
        if fits and not (is_eager(kernel, X, y) and self._is_stale(np.asarray(X))):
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
        left_out = map_shards(
            lambda _, rows: rows[0] & (rows[1][:, -1] < 0), None, (data.present, self.sets)
        ).any()
        return report(
            left_out | self._is_stale(data.X),
            "`Vecchia` was prepared for other data. Call `gp = jaxcond.prepare(gp, X)` again.",
        )

    def evidence(self, kernel: Kernel, data: Data) -> Evidence:
        log_determinant, gram, unresolved = sum_shards(_sum_terms, kernel, (data, self.sets))
        return Evidence(log_determinant, gram, unresolved > 0)

    def condition(self, kernel: Kernel, data: Data) -> tuple[Local, Array, Array]:
        _, gram, unresolved = self.evidence(kernel, data)
        scale = lax.stop_gradient(metric(kernel, data.X))
        shares = data.noise / (kernel.diagonal(data.X) + data.noise)
        share = lax.stop_gradient(jnp.where(data.present & (data.noise > 0), shares, 1).min())
        local = Local(gram, share, data, scale, self.neighbors)
        return local, unresolved, jnp.array(False)


def _probes(X: Any) -> Any:
    """Return where a few rows lie within the range of the data, in hundredths."""
    library: Any = jnp if is_traced(X) else np
    low, high = X.min(0, keepdims=True), X.max(0, keepdims=True)
    numbers = np.linspace(0, len(X) - 1, PROBES).astype(int)
    if is_traced(X):  # a sum, unlike an index, needs no gather of sharded rows
        picks = jnp.arange(len(X))[None, :, None] == numbers[:, None, None]
        rows = jnp.where(picks, X[None], 0).sum(1)
    else:
        rows = X[numbers]
    return (100 * (rows - low) / library.where(high > low, high - low, 1)).astype(np.int32)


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
            matrix[:, None], ["shift", "schur"], residuals, blocks=blocks, trust="trust"
        )
        variance = results["schur"][:, 0, 0, 0]
        surprise = local.columns[:, -1] - results["shift"][..., 0]
        lost = ~(variance > resolution(count, matrix.dtype) * matrix[:, -1, -1])
        return jnp.log(variance).sum(), gram_of(surprise * lax.rsqrt(variance)[:, None]), lost.sum()

    return sum_rows(terms, (places, sets >= 0), block_rows(2 * (count + 1) ** 2))
