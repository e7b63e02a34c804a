"""The likelihood of noise-free data, whose covariance may be singular.

A repeated observation says nothing new, so it counts once. Points that are too close to tell apart
have a density that rounding decides, so `fit` takes each target to be known to the least variance
that a factorisation resolves. That variance must stay negligible beside the targets' own.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcond.boundary import is_traced
from jaxcond.gp.means import PerOutput
from jaxcond.gp.model import GP, Rows, noise_of
from jaxcond.gp.solvers.exact import MAX_MISFIT
from jaxcond.linalg.sweep import tiling
from jaxcond.linalg.tolerances import resolution
from jaxcond.linalg.tuning import CPU

# The noise is held this factor above the least that the factorisation resolves.
NOISE_MARGIN = 10
# The dense gradient's tiles lose more than one factorisation does. They fail up to about 15 times
# above that floor in float64. float32 has no digits to spare for this.
TILED_MARGIN = 30
# The share of the targets' variance that is negligible: a tenth of what a posterior may miss by.
NEGLIGIBLE_SHARE = MAX_MISFIT**2 / 10


def least_noise_share(gp: GP, rows: Rows) -> float:
    """Return the least noise that a fit works with, as a share of the kernel's variance."""
    size, dtype = len(rows.X), rows.X.dtype
    # A CPU has the smallest tiles, and a fit must not depend on the platform.
    tiled = dtype == np.float64 and not gp.solver.has_linear_cost and tiling(size, CPU)[0] > 1
    return NOISE_MARGIN * (TILED_MARGIN if tiled else 1) * resolution(size, dtype)


def interpolates(gp: GP, rows: Rows) -> bool:
    """Return whether some noise is known to be zero, and the solver is one that can take that."""
    noise = gp.noise if rows.noise is None else rows.noise
    noise = noise.values if isinstance(noise, PerOutput) else noise
    if callable(noise) or is_traced(noise) or (gp.solver and gp.solver.picks_points):
        return False
    return bool(np.any(jax.device_get(noise) == 0))


def with_rounding(gp: GP, rows: Rows, share: Array) -> Rows:
    """Return the rows with this share of the kernel's variance in place of a noise of zero."""
    noise, least = noise_of(gp, rows), share * gp.kernel.diagonal(rows.X)
    return rows._replace(noise=jnp.where(noise == 0, least, noise))


def log_excess(gp: GP, rows: Rows, share: Array, variance: Float[Array, " n"]) -> Array:
    """Return the logarithm of the factor by which that noise exceeds what is negligible."""
    exact = (noise_of(gp, rows) == 0) & ~jnp.isnan(rows.y)
    ratios = jnp.where(exact, gp.kernel.diagonal(rows.X) / jnp.where(exact, variance, 1), 0)
    # float32 resolves nothing negligible, so there the kernel's variance just keeps to their order.
    return jnp.log(jnp.maximum(share * ratios.max() / jnp.maximum(NEGLIGIBLE_SHARE, 10 * share), 1))


@jax.jit
def without_repeats(gp: GP, rows: Rows) -> tuple[Rows, Bool[Array, ""]]:
    """Turn repeats of a noise-free observation into gaps, and say if any of them disagrees."""
    exact = (noise_of(gp, rows) == 0) & ~jnp.isnan(rows.y)
    # Sorting by one column at a time compiles in a time that does not grow with their number.
    order = jax.lax.scan(
        lambda order, column: (order[jnp.argsort(column[order], stable=True)], None),
        jnp.arange(len(exact)),
        jnp.vstack([rows.X.T, exact[None].astype(rows.X.dtype)]),
    )[0]
    X, y, exact = rows.X[order], rows.y[order], exact[order]
    repeated = exact[1:] & exact[:-1] & (X[1:] == X[:-1]).all(1)
    slack = MAX_MISFIT * jnp.nanmax(abs(y - jnp.nanmean(y)))
    kept = jnp.asarray(rows.y).at[order[1:]].set(jnp.where(repeated, jnp.nan, y[1:]))
    return rows._replace(y=kept), jnp.any(repeated & (abs(jnp.diff(y)) > slack))
