"""Weighted draws that reach far into a spectrum's tail.

What data leave unknown lies at high frequencies, which may hold 1e-10 of a kernel's variance. Plain
draws would miss them, or give one of them far too much weight. In each function here, the last axis
of the weights runs over draws, and averages to one.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

Draws = Float[Array, "*shape d"]
Terms = list[tuple[Array, Draws]]
Weights = Float[Array, " *shape"]

# Half of the draws are stretched, by one of this many factors.
STRETCHES = 8
# They reach the tail that holds about exp(−DEPTH) of the variance: float64 resolves no less.
DEPTH = 30
# A rough kernel's tail is that far out only at absurd frequencies, whose phases would be rounding.
MAX_STRETCH = 1e5
# Where the density is unknown, the tail is reached through a pool of this many draws for each one
# that is kept, and of at most so many numbers.
POOL_RATIO, MAX_POOL_ENTRIES = 256, 2**21


class Factor(NamedTuple):
    """Plain draws of one factor of a frequency, from a radial distribution."""

    draws: Draws
    log_density: Callable[[Array], Array]  # of the squared length, up to a constant
    reach: Array | float  # the stretch that takes a typical draw far enough into the tail


def normal_factor(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Factor:
    reach = math.sqrt(1 + 2 * DEPTH / (shape[-1] + 2))
    return Factor(jax.random.normal(key, shape, dtype), lambda squared: -squared / 2, reach)


def student_factor(
    key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike, freedom: int
) -> Factor:
    normals = jax.random.normal(key, (*shape[:-1], shape[-1] + freedom), dtype)
    draws = normals[..., freedom:] / jnp.sqrt(jnp.mean(normals[..., :freedom] ** 2, -1))[..., None]
    power, reach = (freedom + shape[-1]) / 2, min(MAX_STRETCH, math.exp(DEPTH / freedom))
    return Factor(draws, lambda squared: -power * jnp.log1p(squared / freedom), reach)


def gamma_root_factor(key: PRNGKeyArray, shape: tuple[int, ...], alpha: Array) -> Factor:
    """Draw numbers whose squares have a gamma distribution of shape `alpha` and mean one."""
    squares = jax.random.gamma(key, alpha, (*shape, 1), alpha.dtype) / alpha
    draws = jnp.sqrt(jnp.maximum(squares, jnp.finfo(alpha.dtype).tiny ** 0.5))  # for the logarithm
    reach = jnp.sqrt(1 + DEPTH / (2 * alpha + 2))
    return Factor(draws, lambda squared: (alpha - 0.5) * jnp.log(squared) - alpha * squared, reach)


def stretched(key: PRNGKeyArray, factors: Sequence[Factor]) -> tuple[Weights, list[Draws]]:
    """Stretch some draws of all the factors, and weight them so as to keep their distribution."""
    shape, dtype = factors[0].draws.shape[:-1], factors[0].draws.dtype
    # Each stretch gets its exact share of the draws, so that a single path has them all.
    turns = _shuffled(key, shape)[..., None] % (2 * STRETCHES)
    taken = jnp.where(turns % 2, turns // 2 + 1, 0).astype(dtype)
    steps = np.arange(STRETCHES + 1, dtype=dtype).reshape(*[1] * len(shape), -1)
    results, densities = [], jnp.zeros(steps.shape, dtype)  # of each draw, under each stretch
    for draws, log_density, reach in factors:
        step = jnp.log(jnp.asarray(reach, dtype)) / STRETCHES
        results.append(draws * jnp.exp(step * taken))
        squared = jnp.sum(results[-1] ** 2, -1, keepdims=True) * jnp.exp(-2 * step * steps)
        densities += log_density(squared) - draws.shape[-1] * step * steps
    mixture = jax.nn.logsumexp(densities, -1, np.where(steps, 1, STRETCHES).astype(dtype))
    return shape[-1] * jax.nn.softmax(densities[..., 0] - mixture), results


def from_plain_draws(
    spectrum: Callable[..., Terms | None], key: PRNGKeyArray, shape: tuple[int, ...], columns: int
) -> Terms | None:
    """Return the weighted terms of a `spectrum` method that gives only plain draws."""
    wanted = math.prod(shape)
    size = max(wanted, min(POOL_RATIO * wanted, MAX_POOL_ENTRIES // columns))
    pools = spectrum(jax.random.fold_in(key, 0), (1, size), columns)
    terms = []
    for number, (variance, pool) in enumerate(pools or [], 1):
        weights, draws = _thinned(jax.random.fold_in(key, number), pool[0], shape)
        terms.append((jnp.reshape(variance, ()) * weights, draws))
    return terms or None


def _thinned(
    key: PRNGKeyArray, pool: Float[Array, "pool d"], shape: tuple[int, ...]
) -> tuple[Weights, Draws]:
    """Take draws from a much larger pool, and favour the long ones. This needs no density."""
    sizes = abs(jax.lax.stop_gradient(pool))
    typical = jnp.exp(jnp.mean(jnp.log(jnp.where(sizes > 0, sizes, 1)), 0, keepdims=True))
    longest_first = jnp.argsort(-jnp.sum((sizes / typical) ** 2, 1).astype(jnp.float32))
    # Each draw stands for a band of ranks. Half of the edges are spaced evenly, half geometrically.
    ranks = np.geomspace(1, len(pool) + 1, 1000) - 1
    progress = (ranks / len(pool) + np.log1p(ranks) / math.log1p(len(pool))) / 2
    edges = np.interp(np.linspace(0, 1, shape[-1] + 1), progress, ranks).astype(pool.dtype)
    keys = jax.random.split(key)
    bands = _shuffled(keys[0], shape)
    starts, widths = jnp.asarray(edges)[bands], jnp.diff(edges)[bands]
    picks = (starts + widths * jax.random.uniform(keys[1], shape, pool.dtype)).astype(jnp.int32)
    return widths * (shape[-1] / len(pool)), pool[longest_first[picks]]


def _shuffled(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Return 0, 1, ... in a random order along the last axis, for each factor of a product."""
    return jnp.argsort(jax.random.bits(key, shape, jnp.uint32))
