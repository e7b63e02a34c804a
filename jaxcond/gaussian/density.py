"""Log-densities and measures of information, in nats."""

import math
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcond.boundary import Checked, check, public
from jaxcond.boundary.inputs import as_mask
from jaxcond.covariance import Covariance
from jaxcond.covariance.dense import Evidence
from jaxcond.covariance.faults import check_finite
from jaxcond.gaussian import naming
from jaxcond.gaussian.distribution import (
    Distribution,
    Vectors,
    as_vectors,
    broadcast_vectors,
)
from jaxcond.gaussian.selection import REPEATED, Coordinates
from jaxcond.linalg.batching import with_batch_rank
from jaxcond.linalg.indices import Indices

LOG_2PI = math.log(2 * math.pi)

Mask = Annotated[Any, lambda mask, name, _: None if mask is None else as_mask(mask, name), 1]


@public(match=naming.log_density)
def log_density(
    gaussian: Distribution, x: Vectors, observed: Mask = None
) -> Checked[Float[Array, "*batch"]]:
    """Return log N(x; μ, Σ).

    For a singular Σ this is the density on its support, with the pseudo-determinant, and −inf
    away from it.

    Args:
        gaussian: The distribution.
        x: Shape (..., D).
        observed: A boolean mask (..., D), which may be traced and differ between rows. The result
            is then the marginal density of those entries, and the others may be NaN.
    """
    x, mean = as_vectors(x, "x", gaussian.mean), gaussian.mean
    if observed is None:
        evidence, status = gaussian.structure.evidence(x - mean, mean)
    else:
        broadcast_vectors(observed, "observed", np.broadcast_shapes(x.shape, mean.shape))
        evidence, status = gaussian.structure.masked_evidence(observed, x, mean)
    status += check_finite(
        x if observed is None else jnp.where(observed, x, 0),
        "`x` holds NaN or infinity. For data with gaps, pass `observed=~jnp.isnan(x)`.",
    )
    value = -(evidence.quadratic + evidence.log_determinant + LOG_2PI * evidence.rank) / 2
    return jnp.where(evidence.contradictory, -jnp.inf, value), status


@public()
def entropy(gaussian: Distribution) -> Checked[Float[Array, "*batch"]]:
    """Return ½ log det(2πe Σ). For a singular Σ, this is the entropy on its support."""
    volume, status = _volume(gaussian.structure)
    value = (volume.log_determinant + (1 + LOG_2PI) * volume.rank) / 2
    return jnp.broadcast_to(value, gaussian.mean.shape[:-1]), status


@public(match=naming.kl_divergence)
def kl_divergence(p: Distribution, q: Distribution) -> Checked[Float[Array, "*batch"]]:
    """Return KL(p ‖ q), which is infinite if the two have different supports."""
    difference = p.mean - as_vectors(q.mean, "q.mean", p.mean)
    own, before = p.structure.root(volume=True)
    # tr(Σ_q⁻¹ Σ_p) is the sum of the quadratic forms of the columns of a root of Σ_p.
    columns = jnp.moveaxis(with_batch_rank(own["root"], 2, difference.ndim - 1), -1, 0)
    spread, _ = q.structure.evidence(columns, jnp.zeros_like(columns))
    offset, status = q.structure.evidence(difference, q.mean)
    value = spread.quadratic.sum(0) + offset.quadratic - offset.rank
    value += offset.log_determinant - own["log_determinant"]
    apart = spread.contradictory.any(0) | offset.contradictory | (own["rank"] != offset.rank)
    return jnp.where(apart, jnp.inf, value / 2), before + status


@public(match=naming.mutual_information)
def mutual_information(
    gaussian: Distribution, a: Coordinates, b: Coordinates
) -> Checked[Float[Array, "*batch"]]:
    """Return the information that the disjoint sets of coordinates `a` and `b` share.

    It is infinite if one set determines some combination of the other exactly.
    """
    union = jnp.concatenate([a.chosen.positions(), b.chosen.positions()])
    status, volumes = check(jnp.any(jnp.diff(jnp.sort(union)) == 0), REPEATED), []
    for indices in a.chosen, b.chosen, Indices.of(union):
        structure, before = gaussian.structure.marginal(indices)
        volume, after = _volume(structure)
        status += before + after
        volumes.append(volume)
    first, second, both = volumes
    value = (first.log_determinant + second.log_determinant - both.log_determinant) / 2
    value = jnp.where(first.rank + second.rank > both.rank, jnp.inf, value)
    return jnp.broadcast_to(value, gaussian.mean.shape[:-1]), status


def _volume(structure: Covariance) -> Checked[Evidence]:
    zeros = jnp.zeros(structure.shape[-1], structure.dtype)
    return structure.evidence(zeros, zeros)
