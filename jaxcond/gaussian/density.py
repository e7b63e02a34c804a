"""Log-densities, samples, and measures of information, in nats."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcond.covariance import Cholesky, Dense
from jaxcond.covariance.base import Evidence, Structure, all_finite
from jaxcond.errors import checked, is_traced, poison, report
from jaxcond.gaussian.distribution import (
    Gaussian,
    as_vectors,
    broadcast_batch,
    on_data,
    parts,
    report_mean,
)
from jaxcond.gaussian.selection import Selection, select
from jaxcond.inputs import as_mask, promote
from jaxcond.linalg.batching import with_batch_rank
from jaxcond.linalg.products import aligned

LOG_2PI = math.log(2 * math.pi)


def log_density(gaussian: Gaussian, x: Any, observed: Any = None) -> Float[Array, "*batch"]:
    """Return log N(x; μ, Σ).

    For a singular Σ this is the density on its support, with the pseudo-determinant, and −inf
    away from it.

    Args:
        gaussian: The distribution.
        x: Shape (..., D).
        observed: A boolean mask (..., D), which may be traced and differ between rows. The result
            is then the marginal density of those entries, and the others may be NaN.
    """
    mean, structure = parts(gaussian)
    x = as_vectors(x, "x", mean)
    if observed is not None:
        observed = as_mask(observed, "observed")
        broadcast_batch(observed, "observed", np.broadcast_shapes(x.shape, mean.shape))
    return on_data(_log_density, mean, structure, x, observed)


def sample(key: PRNGKeyArray, gaussian: Gaussian, shape: Any = ()) -> Float[Array, "*shape d"]:
    """Return samples of shape `shape + batch + (D,)`, differentiable in the mean and covariance."""
    shape = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    mean, structure = gaussian.mean, gaussian.structure.sampler()
    # Drawn in the result's dtype, a key's numbers are the same inside and outside a trace.
    dtype = jax.dtypes.canonicalize_dtype(np.promote_types(mean.dtype, structure.dtype))
    return on_data(functools.partial(_sample, shape=shape, dtype=dtype), mean, structure, key)


def entropy(gaussian: Gaussian) -> Float[Array, "*batch"]:
    """Return ½ log det(2πe Σ). For a singular Σ, this is the entropy on its support."""
    return on_data(_entropy, *parts(gaussian))


def kl_divergence(p: Gaussian, q: Gaussian) -> Float[Array, "*batch"]:
    """Return KL(p ‖ q), which is infinite if the two have different supports."""
    first, second = parts(p), parts(q)
    broadcast_batch(q.mean, "q.mean", p.mean.shape)
    return on_data(_kl_divergence, *first, *second)


def mutual_information(gaussian: Gaussian, a: Any, b: Any) -> Float[Array, "*batch"]:
    """Return the information that the disjoint sets of coordinates `a` and `b` share.

    It is infinite if one set determines some combination of the other exactly.
    """
    mean, structure = parts(gaussian)
    size = mean.shape[-1]
    sets = [select(a, size), select(b, size)]
    library: Any = jnp if is_traced(a, b) else np
    both = select(library.concatenate([each.chosen.positions() for each in sets]), size)
    return on_data(_mutual_information, mean, structure, [*sets, both])


@checked
def _log_density(mean: Array, structure: Structure, x: Array, observed: Array | None) -> Array:
    mean, structure, x = promote(mean, structure, x)
    mean, x = aligned(mean, x)
    bad = _report_point(mean, x, observed)
    if observed is None:
        evidence = structure.evidence(x - mean, mean)
    else:
        evidence = structure.masked_evidence(observed, x, mean)
    log_determinant, rank, quadratic, contradictory = aligned(*evidence)
    value = -(quadratic + log_determinant + LOG_2PI * rank.astype(x.dtype)) / 2
    return poison(jnp.where(contradictory, -jnp.inf, value), bad)


def _report_point(mean: Array, x: Array, observed: Array | None) -> Array:
    gaps = ~all_finite(x if observed is None else jnp.where(observed, x, 0))
    report(gaps, "`x` holds NaN or infinity. For data with gaps, pass `observed=~jnp.isnan(x)`.")
    return jnp.logical_or(*aligned(report_mean(mean), gaps))


@functools.partial(checked, static=("shape", "dtype"))
def _sample(
    mean: Array, structure: Any, key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any
) -> Array:
    mean, structure = promote(mean, structure)

    def normal(shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, shape, dtype).astype(mean.dtype)

    draws = structure.draw(normal, shape + mean.shape[:-1])
    # A bad covariance spoils every coordinate, so the first one tells.
    bad = jnp.logical_or(*aligned(report_mean(mean), jnp.isnan(draws[..., :1]).any(-1)))
    return poison(jnp.add(*aligned(mean, draws)), bad, 1)


def _volume(structure: Structure, dtype: Any) -> Evidence:
    zeros = jnp.zeros(structure.shape[-1], dtype)
    return structure.evidence(zeros, zeros)


@checked
def _entropy(mean: Array, structure: Structure) -> Array:
    mean, structure = promote(mean, structure)
    log_determinant, rank, *_ = _volume(structure, mean.dtype)
    value = (log_determinant + (1 + LOG_2PI) * rank.astype(mean.dtype)) / 2
    return poison(value, report_mean(mean))


def _root_and_volume(structure: Structure) -> tuple[Array, Array, Array]:
    """Return a root, the log-determinant and the rank, from one factorisation at most."""
    if isinstance(structure, Cholesky):
        volume = _volume(structure, structure.matrix.dtype)
        return structure.root(), volume.log_determinant, volume.rank
    results = Dense(structure.as_matrix()).eliminated(["root", "log_determinant"])
    return results["root"], results["log_determinant"], results["rank"]


@checked
def _kl_divergence(p_mean: Array, p: Structure, q_mean: Array, q: Structure) -> Array:
    p_mean, p, q_mean, q = promote(p_mean, p, q_mean, q)
    p_mean, q_mean = aligned(p_mean, q_mean)
    bad = report_mean(p_mean) | report_mean(q_mean)
    root, *volume = _root_and_volume(p)
    # tr(Σ_q⁻¹ Σ_p) is the sum of the quadratic forms of the columns of a root of Σ_p.
    columns = jnp.moveaxis(with_batch_rank(root, 2, p_mean.ndim - 1), -1, 0)
    spread = q.evidence(columns, jnp.zeros_like(columns))
    offset = q.evidence(p_mean - q_mean, q_mean)
    trace, quadratic, q_log_determinant, q_rank, p_log_determinant, p_rank = aligned(
        spread.quadratic.sum(0), offset.quadratic, offset.log_determinant, offset.rank, *volume
    )
    value = trace + quadratic - q_rank.astype(root.dtype) + q_log_determinant - p_log_determinant
    apart = spread.contradictory.any(0) | offset.contradictory | (p_rank != q_rank)
    return poison(jnp.where(apart & ~jnp.isnan(value), jnp.inf, value / 2), bad)


@checked
def _mutual_information(mean: Array, structure: Structure, selections: list[Selection]) -> Array:
    mean, structure = promote(mean, structure)
    a, b, both = (_volume(structure.marginal(each.chosen), mean.dtype) for each in selections)
    value = (a.log_determinant + b.log_determinant - both.log_determinant) / 2
    value = jnp.where((a.rank + b.rank > both.rank) & ~jnp.isnan(value), jnp.inf, value)
    for selection in selections:
        value = selection.guard(value)
    return poison(value, report_mean(mean))
