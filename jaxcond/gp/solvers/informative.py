"""Choose the neighbours that tell the most about a point, by the kernel's own values.

The candidates are the most correlated rows and the nearest ones, on every scale. They are picked
one at a time, each to remove the most of the variance that the earlier picks leave, so a replicate
counts only for what it adds. (Huan and others, "Sparse Cholesky factorization by greedy
conditional selection".)
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxcond.boundary import OK, Checked, is_eager, is_traced, public
from jaxcond.gp.solvers.base import Data
from jaxcond.gp.solvers.hierarchy import Closeness, Links, build, search
from jaxcond.kernels.base import Kernel, Points
from jaxcond.linalg.products import einsum
from jaxcond.linalg.rows import map_first
from jaxcond.linalg.sharding import map_shards
from jaxcond.linalg.tolerances import epsilon
from jaxcond.linalg.tuning import Block

# The likelihood's neighbours must serve every noise that a fit tries. Each is picked as if the
# noise were this share of the variance that is still left, so a large trend hides no small term.
NOMINAL_NOISE = 0.5
# Rows are padded to a power of two, and at least this, so that few sizes are compiled.
MIN_ROWS = 256
# Multiples of 2³² over the golden ratio deal the rows evenly, whatever order they came in.
SHUFFLER = 2654435769


class Sites(NamedTuple):
    """Points, with the kernel's variance at each."""

    X: Float[Array, "*n d"]
    variance: Float[Array, " *n"]

    def take(self, rows: Array) -> "Sites":
        return Sites(self.X[rows], self.variance[rows])


class _Left(NamedTuple):
    """What the picks so far leave of the covariance of a site and its candidates."""

    own: Float[Array, ""]
    cross: Float[Array, " candidates"]
    variances: Float[Array, " candidates"]
    free: Bool[Array, " candidates"]  # may still be picked


def informative_predecessors(
    kernel: Kernel, X: np.ndarray, scale: np.ndarray, count: int
) -> Int[np.ndarray, "n count"]:
    """Return `count` predecessors of each row, with −1 where it has too few.

    The order is that of `X`, except that rows which are unlike those around them move forward.
    """
    return np.asarray(_predecessors(kernel, _filled(X), scale, np.int32(len(X)), count))[: len(X)]


@public(process=True)
def _predecessors(
    kernel: Kernel, X: Points, scale: Array, used: Array, count: int
) -> Checked[Array]:
    sites, numbers = Sites(X, kernel.diagonal(X)), jnp.arange(len(X))
    levels, links = build(_measures(kernel, sites, scale), sites, used)

    def choose(site: Sites, row: Array) -> Array:
        def is_earlier(rows: Array) -> Array:
            return (levels[rows] < levels[row]) | ((levels[rows] == levels[row]) & (rows < row))

        rows = _candidates(_measures(kernel, sites, scale), links, site, count, is_earlier)
        return _picked(
            kernel, site, sites, lambda _, left: NOMINAL_NOISE * left, rows, count, count
        )

    return map_first(choose, (sites, numbers), used, _chunk(links, count)), OK


def informative_rows(
    kernel: Kernel, data: Data, scale: Array, X: Points, careful: int, count: int
) -> Int[Array | np.ndarray, "m count"]:
    """Return `count` rows of the data for each new point, or −1 where there are too few.

    The first `careful` of them are picked one at a time, and the others all at once.
    """
    known, queries = (data.X, data.noise, data.present), X
    if is_eager(kernel, known, X):
        known, queries = jax.tree.map(lambda x: _filled(np.asarray(x)), (known, queries))
    sizes = np.int32(len(data.X)), np.int32(len(X))
    found = _rows_for(kernel, known, scale, queries, sizes, careful, count)
    return (found if is_traced(found) else np.asarray(found))[: len(X)]


@public(process=True)
def _rows_for(
    kernel: Kernel,
    known: tuple[Points, Array, Array],
    scale: Array,
    queries: Points,
    sizes: tuple[Array, Array],
    careful: int,
    count: int,
) -> Checked[Array]:
    """`sizes` count the known rows and the queries, without their padding."""

    def on_shard(shared: PyTree, queries: Points) -> Array:
        kernel, known, scale, (used, wanted) = shared
        X, noise, present = map(_filled, known)
        numbers = jnp.arange(len(X), dtype=jnp.uint32)
        present &= numbers < used
        order = jnp.lexsort((numbers * np.uint32(SHUFFLER), ~present))
        sites = Sites(X, kernel.diagonal(X)).take(order)
        measures = _measures(kernel, sites, scale)
        _, links = build(measures, sites, present.sum())

        def choose(site: Sites) -> Array:
            rows = _candidates(measures, links, site, careful, lambda rows: rows >= 0)
            picks = _picked(
                kernel, site, sites, lambda rows, _: noise[order[rows]], rows, careful, count
            )
            return jnp.where(picks < 0, -1, order[picks]).astype(jnp.int32)

        new = Sites(queries, kernel.diagonal(queries))
        return map_first(choose, (new,), jnp.minimum(wanted, len(queries)), _chunk(links, careful))

    return map_shards(on_shard, *lax.stop_gradient(((kernel, known, scale, sizes), queries))), OK


def least_explained(kernel: Kernel, X: np.ndarray, count: int) -> Int[np.ndarray, " count"]:
    """Pick rows one at a time, each where those before it leave the most variance."""
    return np.asarray(_pivots(kernel, _filled(X), np.int32(len(X)), count))


@public(process=True)
def _pivots(kernel: Kernel, X: Points, used: Array, count: int) -> Checked[Array]:
    prior = kernel.diagonal(X) + jnp.finfo(X.dtype).tiny
    # With this noise the picks stay spread out after the kernel's numerical rank is reached.
    noise = epsilon(X.dtype) ** 0.5 * prior

    def pick(state: PyTree, step: Array) -> tuple[PyTree, Array]:
        factor, variance, free = state
        # Take turns: the plain variance would overlook an output in small units, and its share of
        # the prior the far end of a trend.
        best = jnp.argmax(jnp.where(free, variance / jnp.where(step % 2, prior, 1), -jnp.inf))
        column = _column(kernel, X, factor, best) * lax.rsqrt(variance[best] + noise[best])
        return (factor.at[step].set(column), variance - column**2, free.at[best].set(False)), best

    start = jnp.zeros((count, len(X)), X.dtype), prior, jnp.arange(len(X)) < used
    return lax.scan(pick, start, jnp.arange(count))[1], OK


def _column(kernel: Kernel, X: Points, factor: Float[Array, "k n"], row: Array) -> Array:
    """Return the covariances with one row that a partial Cholesky factor leaves."""
    return kernel.matrix(X[row][None], X)[0] - einsum("k,kn->n", factor[:, row], factor)


def _filled[Rows: (Array, np.ndarray)](rows: Rows) -> Rows:
    """Repeat the last row, up to a power of two."""
    size = max(MIN_ROWS, 1 << (len(rows) - 1).bit_length())
    return rows if size == len(rows) else rows[np.minimum(np.arange(size), len(rows) - 1)]


def _chunk(links: list[Links], count: int) -> Block:
    """Each site holds a factor, of `count` picks by all its candidates."""
    return Block(len(links) * len(links[0].rows) * count**2, float)


def _measures(kernel: Kernel, sites: Sites, scale: Array) -> list[Closeness]:
    """Return correlation and distance. In a sum, a far-reaching term can hide what is nearby."""
    tiny = jnp.finfo(sites.X.dtype).tiny

    def correlation(site: Sites, rows: Array) -> Array:
        others = sites.take(rows)
        covariance = abs(kernel.matrix(site.X[None], others.X)[0])
        shortfall = jnp.sqrt(site.variance * others.variance) - covariance
        # The log-odds keep their digits in float32, near a correlation of both zero and one.
        odds = covariance / jnp.maximum(shortfall, epsilon(covariance.dtype) * covariance + tiny)
        return jnp.log(odds + tiny)

    def nearness(site: Sites, rows: Array) -> Array:
        return -jnp.sum(((sites.X[rows] - site.X[None]) * scale[None]) ** 2, 1)

    return [correlation, nearness]


def _candidates(
    measures: list[Closeness],
    links: list[Links],
    site: Sites,
    width: int,
    allowed: Callable[[Array], Bool[Array, " k"]],
) -> Int[Array, " candidates"]:
    def score(measure: Closeness, rows: Array) -> Array:
        return jnp.where(allowed(rows), measure(site, rows), -jnp.inf)

    # Distance only backs up the correlation, so it gets half the width.
    searches = zip(measures, links, (width, width // 2), strict=True)
    return jnp.hstack([search(functools.partial(score, f), tree, k) for f, tree, k in searches])


def _picked(
    kernel: Kernel,
    site: Sites,
    sites: Sites,
    noise: Callable[[Array, Array], Array],
    rows: Array,
    careful: int,
    count: int,
) -> Int[Array, " count"]:
    """Pick among `rows` by a partial Cholesky factorisation of their covariance.

    `noise` is a function of the rows, and of the variance that is left at the site.
    """
    size = len(sites.X)
    rows = jnp.pad(rows, (0, max(0, count - len(rows))), constant_values=size)
    X, prior = sites.take(rows)
    # A variance below this is rounding, and dividing by it would make the gains meaningless.
    rounding = careful * epsilon(X.dtype) * prior + jnp.finfo(X.dtype).tiny

    def pivots(left: _Left) -> Array:
        return jnp.maximum(left.variances, 0) + jnp.maximum(noise(rows, left.own), rounding)

    def gains(left: _Left) -> Array:
        shares = jnp.nan_to_num(left.cross**2 / (pivots(left) * site.variance))
        return jnp.where(left.free, shares, -1).astype(jnp.float32)

    def pick(state: tuple[Array, _Left], step: Array) -> tuple[tuple[Array, _Left], Array]:
        factor, left = state
        best = jnp.argmax(gains(left))
        weight = lax.rsqrt(pivots(left)[best])
        column, entry = _column(kernel, X, factor, best) * weight, left.cross[best] * weight
        free = left.free & (rows != rows[best])
        after = _Left(
            left.own - entry**2, left.cross - column * entry, left.variances - column**2, free
        )
        return (factor.at[step].set(column), after), jnp.where(left.free[best], rows[best], -1)

    repeated = jnp.tril(rows[:, None] == rows[None], -1).any(1)
    left = _Left(site.variance, kernel.matrix(site.X[None], X)[0], prior, (rows < size) & ~repeated)
    factor = jnp.zeros((careful, len(rows)), X.dtype)
    (_, left), picks = lax.scan(pick, (factor, left), jnp.arange(careful))
    remaining, places = lax.top_k(gains(left), count - careful)
    return jnp.append(picks, jnp.where(remaining < 0, -1, rows[places]))
