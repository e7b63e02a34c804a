"""Order points from coarse to fine, and find their neighbours, on the host."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.spatial import KDTree

from jaxcond.kernels.base import Kernel, Points, inverse_lengths

# Each level of the ordering is this much finer than the last.
REFINEMENT = 2**0.5
# Earlier neighbours are found in trees that grow by this factor.
TREE_GROWTH = 1.25
# The spread of the columns is measured on this many rows.
METRIC_ROWS = 1000


@jax.jit
def metric(kernel: Kernel, X: Points) -> Float[Array, " d"]:
    """Return the factors that put the columns in lengthscale units, or else standardise them."""
    rates, spread = inverse_lengths(kernel, X), X.std(0)
    return jnp.where(rates.any(), rates, jnp.where(spread > 0, 1 / spread, 0))


def host_metric(kernel: Kernel, X: np.ndarray) -> Float[np.ndarray, " d"]:
    """Return the `metric` of a fixed number of rows, so that it is compiled once."""
    rows = np.linspace(0, len(X) - 1, METRIC_ROWS).astype(int)
    with jax.enable_x64(True):
        return np.asarray(metric(jax.device_get(kernel), X[rows]), np.float64)


def scaled_points(kernel: Kernel, X: np.ndarray) -> np.ndarray:
    """Return the points in lengthscale units."""
    points = (X - X[:1]) * host_metric(kernel, X)
    if not np.isfinite(points).all():
        raise ValueError("The inputs hold NaN or infinity, or a lengthscale is not positive.")
    return points


def coarse_to_fine(points: np.ndarray, count: int | None = None) -> Int[np.ndarray, " count"]:
    """Approximate the max-min ordering: on ever finer grids, take a point from each empty cell."""
    rng = np.random.default_rng(0)
    count = len(points) if count is None else min(count, len(points))
    waiting, taken = rng.permutation(len(points)), np.zeros(0, int)
    width = extent = np.ptp(points, axis=0).max()
    mixer = rng.integers(1, 2**62, points.shape[1])
    while len(taken) < count and len(waiting) > len(points) // 8 and width > 1e-6 * extent:
        keys = np.floor(points / width + rng.random(points.shape[1])).astype(np.int64) @ mixer
        first = np.unique(np.concatenate([keys[taken], keys[waiting]]), return_index=True)[1]
        fresh = np.sort(first[first >= len(taken)]) - len(taken)
        taken, waiting = np.concatenate([taken, waiting[fresh]]), np.delete(waiting, fresh)
        width /= REFINEMENT
    return np.concatenate([taken, waiting])[:count]


def earlier_neighbors(points: np.ndarray, count: int) -> Int[np.ndarray, "n count"]:
    """Return each point's nearest predecessors, with −1 where it has too few."""
    found = np.full((len(points), count), -1, np.int32)
    edges = [1]
    while edges[-1] < len(points):
        edges.append(min(len(points), int(edges[-1] * TREE_GROWTH) + 2 * count + 1))
    for start, stop in itertools.pairwise(edges):
        tree, reach = KDTree(points[:stop], balanced_tree=False), count
        pending = tree.indices[tree.indices >= start]  # in this order, queries hit the cache
        while len(pending):
            reach = min(stop, int(1.5 * reach) + 2)
            near = tree.query(points[pending], np.arange(reach) + 1, workers=-1)[1]
            earlier = near < pending[:, None]
            rank = np.cumsum(earlier, 1)
            rows, places = np.nonzero(earlier & (rank <= count))
            found[pending[rows], rank[rows, places] - 1] = near[rows, places]
            pending = pending[rank[:, -1] < np.minimum(count, pending)]
    return found
