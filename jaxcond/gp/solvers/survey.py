"""Tell cheaply whether the nearest points, in lengthscales, make good neighbours."""

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.spatial import KDTree

from jaxcond.boundary import OK, Checked, public
from jaxcond.boundary.precision import process_dtype
from jaxcond.kernels.base import Kernel, Points
from jaxcond.linalg.tolerances import epsilon

# The kernel is evaluated on this many pairs at a time, so that it is compiled once.
PAIRS = 2**13
# Of two pairs of points, the farther may be more correlated by this share of 1 − correlation.
MAX_DISORDER = 0.1
# On logarithmic axes, 1 − correlation flattens with distance. If its slope rises again by this
# much, a second scale has taken over.
MAX_STEEPENING = 0.25
# A point is in a clump if it takes this many times the radius to double its neighbours, where
# points that are spread along a line take twice.
CLUMP_RATIO = 4
CLUMP_SIZES = 2 ** np.arange(2, 14)
# This many points are tried, of which this share may be in clumps.
TRIED, MAX_CLUMPED = 64, 0.25


def distance_misleads(kernel: Kernel, X: np.ndarray, points: np.ndarray) -> bool:
    """Return False if the correlation falls with distance, on one scale, and few points clump.

    `points` are the rows of `X` in lengthscale units.
    """
    tree, rng = KDTree(points, balanced_tree=False, compact_nodes=False), np.random.default_rng(0)
    if _is_clumped(tree, points[rng.integers(len(X), size=TRIED)]):
        return True
    # The tree lists near points together. Pair every row with the next, and some with later ones.
    places = np.arange((len(X) // PAIRS + 2) * PAIRS)
    lags = np.where(places < len(X), 1, len(X) ** rng.random(len(places))).astype(int)
    places[len(X) :] = rng.integers(len(X), size=len(places) - len(X))
    first, second = tree.indices[places], tree.indices[(places + lags) % len(X)]
    batches = zip(first.reshape(-1, PAIRS), second.reshape(-1, PAIRS), strict=True)
    gaps = np.concatenate([_decorrelation(kernel, X[i], X[j]) for i, j in batches])
    return not _has_one_scale(np.linalg.norm(points[first] - points[second], axis=1), gaps)


def _is_clumped(tree: KDTree, points: np.ndarray) -> bool:
    radii = tree.query(points, CLUMP_SIZES)[0]
    jumps = np.isfinite(radii[:, 1:]) & (radii[:, 1:] > CLUMP_RATIO * radii[:, :-1])
    return bool(jumps.any(1).mean() > MAX_CLUMPED)


@public(process=True)
def _decorrelation(kernel: Kernel, X1: Points, X2: Points) -> Checked[Float[Array, " n"]]:
    product = kernel.diagonal(X1) * kernel.diagonal(X2)
    return 1 - jax.vmap(kernel.pair)(X1, X2) * jax.lax.rsqrt(product), OK


def _has_one_scale(distances: np.ndarray, gaps: np.ndarray) -> bool:
    """Return whether `gaps` are a function of distance that rises, and concavely in logarithms."""
    order, rounding = np.argsort(distances), epsilon(process_dtype()) ** 0.5
    distances, gaps = distances[order], gaps[order]
    if not np.all(gaps + rounding >= (1 - MAX_DISORDER) * np.maximum.accumulate(gaps)):
        return False
    resolved = (gaps > rounding) & (distances > 0)
    octaves, heights = np.log2(distances[resolved]), np.log2(gaps[resolved])
    if not len(octaves):
        return True
    slopes = np.diff(np.interp(np.arange(octaves[0], octaves[-1]), octaves, heights))
    return bool(np.all(slopes <= np.minimum.accumulate(slopes) + MAX_STEEPENING))
