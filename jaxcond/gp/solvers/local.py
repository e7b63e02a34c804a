"""Kriging from each new point's own neighbours, with the covariance of the errors that it makes."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from scipy.spatial import KDTree

from jaxcond.boundary import is_traced
from jaxcond.boundary.padding import padded, unpadded
from jaxcond.boundary.precision import working_dtype
from jaxcond.branching import largest
from jaxcond.gp.solvers.base import Data, Predictor
from jaxcond.gp.solvers.informative import informative_rows
from jaxcond.kernels.base import Kernel, Points
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.products import einsum
from jaxcond.linalg.rows import map_rows, scan_rows
from jaxcond.linalg.tuning import Block

# A new point takes this many times the likelihood's neighbours: amid the data, and in a gap. There,
# no neighbour is near enough to screen off the others.
AMID_DATA, IN_GAP = 2, 5
# A point is in a gap if its nearest neighbour is this share of the way to the last usual one.
GAP_RATIO = 0.4
# Below this many pairs of points, comparing them all is quicker than building a tree.
MIN_TREE_PAIRS = 2**22


def gather(data: Data, sets: Array, valid: Array) -> Data:
    """Return a small data set for each row of `sets`."""
    X, columns, noise, present = (jnp.take(x, sets, 0, mode="clip") for x in data)
    return Data(X, jnp.where(valid[..., None], columns, 0), noise, present & valid)


class Local(Predictor):
    """The data, and the factors that put their columns in lengthscale units.

    Neighbours are the nearest points in those units, unless they are chosen `by_kernel`.
    """

    data: Data
    scale: Float[Array, " d"]
    neighbors: int = eqx.field(static=True)
    by_kernel: bool = eqx.field(default=False, static=True)

    @property
    def terms(self) -> int:
        return min(AMID_DATA * self.neighbors, len(self.data.X))

    @property
    def chunk(self) -> Block:
        return Block(self._most() ** 2, self.gram.dtype)

    def resized(self, count: int | None = None) -> "Local":
        if count is not None:
            return self.replace(data=unpadded(self.data, count))
        return self.replace(data=padded(self.data, blank=self.data.present))

    def _most(self) -> int:
        return min(IN_GAP * self.neighbors, len(self.data.X))

    def _in_gap(self, distances: Any) -> Any:
        return distances[..., 0] > GAP_RATIO * distances[..., self.terms - 1]

    def locate(self, kernel: Kernel, X: Points) -> Any:
        if self.by_kernel and len(self.data.X) == self._most():  # there is room for every row
            return np.tile(np.arange(self._most(), dtype=np.int32), (len(X), 1))
        if self.by_kernel and len(X):
            with working_dtype(self.gram.dtype):
                return informative_rows(kernel, self.data, self.scale, X, self.terms, self._most())
        if is_traced(self, X) or len(X) * len(self.data.X) < MIN_TREE_PAIRS:
            return None
        known, rows = np.asarray(self.data.X), np.flatnonzero(self.data.present)
        points, queries = (
            (np.asarray(x) - known[0]) * np.asarray(self.scale) for x in (known[rows], X)
        )
        tree = KDTree(points, balanced_tree=False)
        query = functools.partial(tree.query, workers=-1)
        found = np.full((len(X), self._most()), len(rows), np.int32)
        queries = np.where(np.isfinite(queries), queries, 0)
        distances, found[:, : self.terms] = query(queries, np.arange(self.terms) + 1)
        in_gap = self._in_gap(distances)
        found[in_gap] = query(queries[in_gap], np.arange(self._most()) + 1)[1]
        return np.append(rows, -1).astype(np.int32)[found]

    def _nearby(self, X: Points, located: Array | None) -> Array:
        """Return each point's neighbours, with −1 in the places that it does not need."""

        def search(x: Array) -> Array:
            squared = jnp.sum(((self.data.X - x[None]) * self.scale[None]) ** 2, 1)
            squared = jnp.where(self.data.present, squared, jnp.inf)
            closeness, rows = lax.top_k(-squared, self._most())
            usual = jnp.arange(len(rows)) < self.terms
            return jnp.where(usual | self._in_gap(jnp.sqrt(-closeness)), rows, -1)

        if located is not None:
            return located
        return map_rows(jax.vmap(search), (lax.stop_gradient(X),), Block(len(self.data.X), X.dtype))

    def _krige(self, kernel: Kernel, X: Points, nearby: Array) -> tuple[Array, Array]:
        """Return the neighbours' weights, and the variance that they explain."""

        def with_first(count: int) -> tuple[Array, Array]:
            local = gather(self.data, nearby[:, :count], nearby[:, :count] >= 0)
            matrix = jax.vmap(Data.covariance, (0, None))(local, kernel)
            cross = jnp.where(local.present, jax.vmap(kernel.matrix)(X[:, None], local.X)[:, 0], 0)
            results = eliminate(matrix, ["weights", "quadratic"], cross, assume_definite=True)
            weights = jnp.pad(results["weights"], [(0, 0), (0, self._most() - count)])
            return weights, results["quadratic"]

        in_gap = largest(nearby[:, self.terms :] >= 0)
        return lax.cond(in_gap, lambda: with_first(self._most()), lambda: with_first(self.terms))

    def moments(self, kernel: Kernel, X: Points, nearby: Array | None) -> tuple[Array, Array]:
        rows = self._nearby(X, nearby)
        weights, explained = self._krige(kernel, X, rows)
        projected = einsum("mk,mkc->mc", weights, self.data.columns[rows])
        return projected, kernel.diagonal(X) - explained

    def covariance(self, kernel: Kernel, X: Points, nearby: Array | None) -> Array:
        rows = self._nearby(X, nearby)
        weights, _ = scan_rows(functools.partial(self._krige, kernel), (X, rows), self.chunk)
        # Each error is a weighted sum of the process at the point and the data at its neighbours.
        points = jnp.concatenate([X[:, None], self.data.X[rows]], 1)
        signed = jnp.pad(-weights, [(0, 0), (1, 0)], constant_values=1)

        def row(own: tuple[Array, Array, Array, Array]) -> Array:
            own_points, own_signed, own_rows, own_noise = own
            cross = kernel.matrix(own_points, lax.collapse(points, 0, 2))
            process = einsum("k,kn->n", own_signed, cross).reshape(signed.shape)
            noise = jnp.zeros_like(self.data.noise).at[own_rows].add(own_noise)
            return jnp.sum(process * signed, 1) + jnp.sum(noise[rows] * weights, 1)

        return lax.map(row, (points, signed, rows, self.data.noise[rows] * weights))
